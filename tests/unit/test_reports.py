"""The benchmarks' verdicts, on notes of clusters that the test hosts cannot be: fast, large, or with a bad device."""

import json
import math
import random

import pytest

from hvdctr.workloads import allreduce, notes
from hvdctr.workloads.reports import bench

ABOUT = {"device": "GPU", "tensorflow": "2.15.1", "horovod": "0.28.1"}


def job(fields, **about):
    """Two ranks to a host."""
    about = ABOUT | about | {"ranks": len(fields)}
    return [each | {"rank": rank, "host": f"h{rank // 2}", "about": about} for rank, each in enumerate(fields)]


def result(name, found):
    text, findings = bench.report(name, found, [len(found)], {}, as_json=True)
    return json.loads(text, parse_constant=pytest.fail), [(each["name"], each["ranks"]) for each in findings]


def test_notes_may_be_cut_anywhere():
    chance = random.Random(1)
    sent = [{"rank": number, "text": "é\n" * number} for number in range(20)]
    data = b"".join(b"\n" + json.dumps(each).encode() + b"\n" + b'\n{"killed' for each in sent)
    for _ in range(100):
        reader, cuts = notes.Reader(), sorted(chance.sample(range(len(data)), 30))
        pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

        assert [note for piece in pieces for note in reader.feed("a", piece)] == [each | {"host": "a"} for each in sent]


@pytest.mark.parametrize(("most", "counts"), [(1, [1]), (2, [2, 1]), (6, [6, 4, 2, 1]), (8, [8, 4, 2, 1])])
def test_the_rank_counts_of_scaling(most, counts):
    assert bench.rank_counts(most) == counts


@pytest.mark.parametrize(
    ("alone", "findings"), [([70, 72, 71], [("slow-rank", [3])]), ([40, 99, 100], []), ([90, 91, 92], [])]
)
def test_a_slow_rank_is_not_one_bad_round(alone, findings):
    rates = [{"together": [60, 62, 64], "alone": each} for each in [*[[99, 100, 101]] * 3, alone]]

    summary, found = result("synthetic", job(rates, model="resnet50", batch_size=32, fp16=False, xla=False))

    assert (found, summary["ok"], "scaling" in summary) == (findings, True, False)
    assert summary["images_per_second"] == {"mean": 248, "deviation": 8, "min": 240, "max": 256}


def test_a_silent_rank_is_an_error():
    text, (finding,) = bench.report("synthetic", job([{}] * 4)[:2], [4], {})

    assert (text, finding["level"], finding["fact"]) == ("", "error", "ranks 2-3 of 4 gave no result")


def test_bus_bandwidth_and_the_host_of_the_slow_links():
    def measured(rank):
        ends = [source for source, target in allreduce.pairs([0, 1] * 4) if target == rank]
        links = [{"source": each, "bytes": 10**9, "seconds": 1 if 4 in (each, rank) else 0.1} for each in ends]
        sizes = [{"bytes": 10**9, "seconds": 0.25, "checked": 5, "wrong": 0}]
        return {"sizes": sizes, "links": links, "links_lacking": False}

    summary, _ = result("allreduce", job([measured(rank) for rank in range(8)]))

    assert (summary["sizes"][0]["bus_bytes_per_second"], len(summary["links"])) == (7e9, 12)
    assert [(each["name"], each["hosts"]) for each in summary["findings"]] == [("slow-link", ["h2"])]


def test_many_hosts_time_only_their_neighbours():
    assert sorted(allreduce.pairs([0] * 64))[:4] == [(0, 1), (0, 63), (1, 0), (1, 2)]
    assert len(allreduce.pairs([0] * 64)) == 128


@pytest.mark.parametrize(
    ("changes", "findings"),
    [
        ({}, []),
        ({"lone_path": [1.1, 2]}, [("wrong-device", [2])]),
        ({"lone_path": [math.nan, 2], "travelled": math.nan, "weights_error": math.nan}, [("wrong-device", [2])]),
        ({"broadcast_arrived": False}, [("wrong-broadcast", [2])]),
        ({"exchanges": [[[1, 2], [1, math.nan], 3]]}, [("wrong-allreduce", [2])]),
        ({"weights_error": 1e-3}, [("beyond-tolerance", [])]),
    ],
)
def test_convergence_names_what_is_broken(changes, findings):
    sound = {"broadcast_arrived": True, "first_loss": 2, "loss": 1, "lone_loss": 1, "weights_error": 1e-7}
    sound |= {"lone_path": [1, 2], "travelled": 3, "exchanges": [[[1, 2], [1, 2], 3]]}

    summary, found = result("convergence", job([sound, sound, sound | changes], steps=1, batch_size=32))

    assert (found, summary["ok"]) == (findings, not findings)
