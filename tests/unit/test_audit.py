"""The audit's sampling and verdict, on the steps of a simulated SGD."""

import json
import math
import multiprocessing
import random
import time

import pytest

from hvdctr.workloads import notes
from hvdctr.workloads.audit.samples import STEPS, Samples, Update
from hvdctr.workloads.reports.audit import Audit

SIZE = 16


def values(*seed):
    chance = random.Random(str(seed))
    return [chance.gauss(0, 1) for _ in range(24)]


def train(
    samples, rank, rate=0.01, divisor=SIZE, averaging=True, shard=lambda rank: rank, start=0, label=lambda _: "w"
):
    samples.take_init()
    weights = values(start)
    for step in range(STEPS):
        everyones = [values(shard(each), step) for each in range(SIZE)]
        applied = [sum(each) / divisor for each in zip(*everyones, strict=True)] if averaging else everyones[rank]
        samples.take_gradients([1], [everyones[rank]])
        about = {"key": 1, "label": label(step), "name": "w"}
        samples.take_step(0, Update("horovod", "SGD", rate), [about], [weights], [applied])
        weights = [weight - rate * each for weight, each in zip(weights, applied, strict=True)]


@pytest.fixture
def verdict(tmp_path, monkeypatch):
    """Of ranks that each call `script`."""

    def verdict(script):
        audit, said, path = Audit(SIZE), "", tmp_path / "notes"
        monkeypatch.setenv(notes.VARIABLE, str(path))
        monkeypatch.setattr(notes, "open", lambda fd, _: open(fd, "ab"), raising=False)  # noqa: SIM115
        path.touch()
        for rank in range(SIZE):
            monkeypatch.setenv("OMPI_COMM_WORLD_RANK", str(rank))
            samples = Samples()
            samples.has_framework = True
            script(samples, rank)
            samples.at_exit()
        for line in path.read_text().split("\n"):
            said += audit.hear(json.loads(line)) if line else ""
        said += audit.conclude(succeeded=True)
        return [each["name"] for each in audit.findings], said

    return verdict


@pytest.mark.parametrize(
    ("how", "faults", "words"),
    [
        (lambda rank: {}, [], "16 ranks; the batch size could not be read; SGD with learning rate 0.01, on the mean"),
        (lambda rank: {"start": rank == 9}, ["no-broadcast"], "w on rank 9 is not rank 0's"),
        (lambda rank: {"averaging": False, "rate": 1e-7}, ["drift"], "the ranks apply different gradients"),
        (lambda rank: {"rate": 0.02 if rank else 0.01}, ["drift"], "they have 0.02 and 0.01"),
        (lambda rank: {"shard": lambda rank: rank % 8}, ["unsharded"], "ranks 0-15 compute the same"),
        (lambda rank: {"divisor": 1}, ["summed"], "16 times as large"),
        (lambda rank: {"divisor": 1}, ["summed"], "0.01, which is in effect 0.16 on the mean gradient"),
        (lambda rank: {"rate": 0.0 if rank else 0.1}, ["drift"], "they have 0 and 0.1"),
        (lambda rank: {"rate": 4e-9 if rank else 1e-9}, ["drift"], "the learning rate on ranks 1-15 is not rank 0's"),
        (lambda rank: {"rate": 0.0}, [], "cannot tell whether the weights stay together, since they have not moved"),
        (lambda rank: {"rate": math.nan}, [], "cannot tell anything from step 2 on"),
        (lambda rank: {"divisor": 100}, [], "cannot tell whether gradients are summed"),
    ],
)
def test_verdicts(verdict, how, faults, words):
    found, said = verdict(lambda samples, rank: train(samples, rank, **how(rank)))

    assert (found, words in said) == (faults, True), said


def test_no_clean_bill_where_nothing_could_be_judged(verdict):
    _, said = verdict(lambda samples, rank: train(samples, rank, label=lambda step: f"w{step % 2}"))

    assert ("cannot tell anything" in said, "no fault found" in said) == (True, False)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_training_in_a_forked_child(verdict):
    def script(samples, rank):
        child = multiprocessing.get_context("fork").Process(target=train, args=(samples, rank))
        child.start()
        child.join()

    found, said = verdict(script)

    assert (found, "no fault found" in said) == ([], True)


def test_a_large_jobs_checkpoints_are_judged_in_little_time():
    ranks, audit = 200, Audit(200)
    for rank in range(ranks):
        audit.hear(
            {"rank": rank, "optimizers": [], "initialised": True, "unseen": "why", "raised": None, "ended": False}
        )

    def save(rank, path):
        return audit.hear({"event": "saved", "rank": rank, "path": path, "file": path})

    started = time.process_time()
    said = [save(rank, f"{rank}/{step}") for step in range(100) for rank in range(ranks)]

    assert time.process_time() - started < 10  # looking at all earlier ones for each would take minutes
    assert not any(said)
    assert "ranks 3, 7 saved '3/5'" in save(7, "3/5")
    assert not save(8, "3/5")
    assert "epoch is never set" in audit.hear({"event": "epoch", "rank": 0, "repeats": True})
