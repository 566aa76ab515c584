"""What is made of ranks' words and ends."""

import random
import re

import pytest

from hvdctr.core.errors import HvdctrError
from hvdctr.launch.spec import JobSpec
from hvdctr.remote.monitor import causes, tracebacks
from hvdctr.remote.monitor.dedup import Dedup
from hvdctr.remote.monitor.hangs import Hangs
from hvdctr.remote.monitor.ranks import End, Rank, Ranks
from hvdctr.remote.monitor.stalls import Stalls
from hvdctr.remote.monitor.switchboard import Switchboard
from hvdctr.workloads.reports.wording import numbered
from tests.harness.cluster import REPOSITORY

RAISED = b"""\
Traceback (most recent call last):
  File "/work/train.py", line 9, in <module>
    model.fit(data)
  File "/usr/lib/python3/dist-packages/keras/engine.py", line 70, in fit
    raise error
tensorflow.python.errors_impl.InvalidArgumentError: bad shape
"""
FOLLOWED = RAISED.replace(b"bad shape", b"Graph execution error:\n\nHorovod has been shut down.")


def test_a_traceback_is_cut_down_to_the_users_own_frames():
    found = tracebacks.last(b"noise\n" + RAISED.replace(b"bad", b"handled") + RAISED)

    assert found.exception == "InvalidArgumentError: bad shape"
    assert "model.fit(data)" in found.short
    assert "keras/engine.py" not in found.short


def test_any_words_are_read_and_no_byte_of_an_own_error_is_lost(capsys):
    chance = random.Random(5)
    pieces = [*RAISED.splitlines(keepends=True), b"\n", b"\xff", b"\r", b"Missing ranks:", b"\n1!: [a]", b"x" * 400]
    for _ in range(2000):
        words, shown = chance.choices(pieces, k=chance.randint(0, 12)), []
        folder, stalls = (
            Dedup(lambda _, data, shown=shown: shown.append(data), True),
            Stalls(Ranks({}), Hangs(Switchboard(), None, None), None, False),
        )
        for piece in words:
            folder.feed((0, "stderr"), piece)
        folder.finish(explained=True)
        stalls.read(b"".join(words))

        assert b"".join(shown) == b"".join(words)
        rank = ended(0, b"".join(words), chance.randint(1, 255), 1, raised_at=0)
        assert causes.first_cause([rank], None, 1).fact.startswith("rank 0 ")


def ended(number, words, status, at, told=False, raised_at=None):
    rank = Rank(number, f"h{number}")
    rank.words, rank.raised_at, rank.end = words, raised_at, End(status, told, False, at)
    return rank


@pytest.mark.parametrize(
    "said", [FOLLOWED, b"E coordination_service_agent.cc] Coordination agent is set to ERROR: UNAVAILABLE: failed\n"]
)
def test_an_error_that_follows_from_a_peers_death_is_folded_away(said):
    shown = []
    dedup = Dedup(lambda _, data: shown.append(data), True)

    dedup.feed((1, "stderr"), said)
    dedup.finish(explained=True)

    assert not any(shown)
    assert dedup.hidden(followers=True) == {1}


def test_the_rank_that_raised_is_the_cause_though_it_was_killed_before_it_could_exit():
    ranks = [ended(0, FOLLOWED, 1, 10, raised_at=9), ended(1, RAISED, 143, 11, told=True, raised_at=8)]

    assert str(causes.first_cause(ranks, None, 12)) == "h1: rank 1 raised InvalidArgumentError: bad shape"


def test_an_error_that_was_handled_long_ago_is_not_the_cause():
    ranks = [ended(0, RAISED, 143, 500, told=True, raised_at=1), ended(1, RAISED, 139, 499, raised_at=1)]

    assert str(causes.first_cause(ranks, None, 501)) == "h1: rank 1 was killed by SIGSEGV"


def test_a_lost_host_explains_the_ranks_that_died_of_it():
    lost = HvdctrError("the host was lost", host="h2")

    assert causes.first_cause([ended(0, FOLLOWED, 1, 3, raised_at=2), ended(1, b"", 134, 3)], lost, 4) is lost


def test_ranks_are_listed_in_spans():
    assert (numbered([4]), numbered({0, 2, 3, 4, 9})) == ("rank 4", "ranks 0, 2-4, 9")


@pytest.mark.parametrize(
    ("line", "script"),
    [
        ("python3.10 -u train.py data.py", "train.py"),
        ("./run.sh a", "./run.sh"),
        ("bash -ex run.sh", "run.sh"),
        ("python -m package", None),
        ("python -uc pass", None),
        ("python -X dev train.py", None),
        ("bash -c run.sh", None),
        ("hostname", None),
        ("python", None),
    ],
)
def test_which_word_is_the_script(line, script):
    assert JobSpec(tuple(line.split())).script == script


def test_each_documented_fault_has_a_test():
    rows = re.findall(r"(?m)^\| (\d+) \|", (REPOSITORY / "tests/faults.md").read_text())
    tests = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py"))

    assert set(rows) == set(", ".join(re.findall(r"(?m)^@pytest.mark.fault\((.*)\)", tests)).split(", "))


def test_a_killed_rank_that_mpirun_does_not_name_is_the_one_without_an_end():
    ranks, words = Ranks({0: "a", 1: "b"}), b"Primary job  terminated normally, but 1 process returned\n"
    assert causes.by_launchers_words(words, ranks, 137) is None

    ranks.all[0].end = End(143, told=True, memory=False, at=0)

    assert str(causes.by_launchers_words(words, ranks, 137)) == "b: rank 1 was killed by signal 9"
