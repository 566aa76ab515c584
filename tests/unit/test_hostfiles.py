import codecs
import random

import pytest

from hvdctr.cluster import hostfiles
from hvdctr.cluster.hosts import Host
from hvdctr.core.errors import HvdctrError

PLAIN = "a slots=2\nb slots=4\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "hosts").write_bytes(content.encode() if isinstance(content, str) else content)
        return hostfiles.read(tmp_path / "hosts")

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        "a:2\nb:4",
        "a\na\nb\nb\nb\nb\n",
        "a 2\nb 4\n",
        "a:2,b:4\n",
        "a slots=2 max_slots=8\nb max-slots=4\n",
        "# ours\r\n\r\n  a\tSLOTS = 2  # the first\r\nb\N{NO-BREAK SPACE}cpu=4\r\n\r\n",
        codecs.BOM_UTF8 + PLAIN.encode(),
        PLAIN.encode("utf-16"),
    ],
    ids=["open mpi", "mpich", "pbs", "lsf", "one line", "max_slots", "as saved", "bom", "utf-16"],
)
def test_styles(read, content):
    assert read(content) == [Host("a", 2), Host("b", 4)]


def test_users_ranges_and_hosts_without_slots(read):
    assert read("me@gpu[1-2] slots=8\nc\n") == [Host("gpu1", 8, "me"), Host("gpu2", 8, "me"), Host("c")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a\nb slots=two", "line 2: 'slots=two' is not a number of slots"),
        ("a b", "line 1: 'b' is not a number"),
        ("a:2 slots=4", "line 1: the slots are given twice"),
        ("\n\na:22:4", "line 3: 'a:22:4' has two numbers"),
        ("# none\n", "names no host"),
        ("".join(f"h{n}\n" for n in range(5000)), "more than 4096 hosts"),
    ],
    ids=range(6),
)
def test_refusals(read, content, words):
    with pytest.raises(HvdctrError, match=words):
        read(content)


def test_any_file_is_read_or_refused():
    chance, outcomes = random.Random(14), set()
    pieces = ["a", "b", " ", "\t", "\n", "\r\n", "#", ":", "=", "slots", "max_slots", "0", "2", "²", ",", "[1-2]", "\0"]
    for _ in range(10_000):
        try:
            found = hostfiles.parse("".join(chance.choices(pieces, k=chance.randint(1, 8))).split("\n"), "hosts")
            outcomes.add(all(host.slots is None or host.slots > 0 for host in found))
        except HvdctrError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_slurm_allocation():
    given = {"SLURM_JOB_NODELIST": "lx[08-09],big", "SLURM_TASKS_PER_NODE": "2(x2),1"}

    def read(**more):
        return [(host.name, host.slots, host.slots_without_gpus) for host in hostfiles.slurm_allocation(given | more)]

    assert read(SLURM_NTASKS="5") == [("lx08", None, 2), ("lx09", None, 2), ("big", None, 1)]
    assert read() == read(SLURM_NTASKS="1", SLURM_TASKS_PER_NODE="1") == [(n, None, 1) for n in ("lx08", "lx09", "big")]
    assert read(SLURM_NTASKS="1", SLURM_TASKS_PER_NODE="2(x9999)," * 14_000 + "1") == read()
    assert hostfiles.slurm_allocation({}) == []
