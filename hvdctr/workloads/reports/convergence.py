"""The report of `bench convergence`. Comparisons are written so that a NaN fails them."""

import math
import statistics
from typing import Iterable, Iterator, List, Sequence

from ..notes import Note
from .allreduce import WRONG_SUMS_FIX
from .wording import Finding, Summary, finding, ranks_of, setting, table

TOLERANCE = 1e-4


def _worst(errors: Iterable[float]) -> float:
    return max(errors, key=lambda error: math.inf if math.isnan(error) else error)


def _gap(one: Sequence[float], other: Sequence[float]) -> float:
    return _worst(abs(a - b) for a, b in zip(one, other))


def _bad_devices(job: Sequence[Note], tolerance: float) -> Iterator[Finding]:
    sound = [note for note in job if math.isfinite(note["travelled"])] or job
    usual = sorted(sound, key=lambda note: note["lone_path"])[len(sound) // 2]
    allowed = 3 * tolerance * usual["travelled"]
    odd = [note for note in job if not _gap(note["lone_path"], usual["lone_path"]) <= allowed]
    if odd:
        odd = list(job) if 2 * len(odd) >= len(job) and sound == job else odd  # no majority says who is right
        fact = f"the same training, without any communication, gives different weights on {ranks_of(odd)}"
        fix = "a device computes wrongly: see `nvidia-smi -q -d ECC` and dmesg there, and run again without it"
        yield finding("error", "wrong-device", fact, fix, odd)


def _bad_exchange(job: Sequence[Note], tolerance: float) -> Iterator[Finding]:
    """The first step at which what a rank received is not the mean of what all sent. Later ones only follow."""
    for step, exchanges in enumerate(zip(*(note["exchanges"] for note in job)), 1):
        sent, received, lengths = zip(*exchanges)
        if not math.isfinite(sum(lengths)):
            return
        mean, allowed = [sum(each) / len(job) for each in zip(*sent)], tolerance * statistics.mean(lengths)
        wrong = [note for note, own in zip(job, received) if not _gap(own, mean) <= allowed]
        if wrong:
            fact = f"at step {step}, the allreduce gave {ranks_of(wrong)} a wrong average: the cluster is at fault"
            yield finding("error", "wrong-allreduce", fact, WRONG_SUMS_FIX, wrong)
            return


def _causes(job: Sequence[Note], tolerance: float) -> Iterator[Finding]:
    missed = [note for note in job if not note["broadcast_arrived"]]
    if missed:
        fact = f"the broadcast did not give {ranks_of(missed)} the weights of rank 0: the cluster is at fault"
        yield finding("error", "wrong-broadcast", fact, WRONG_SUMS_FIX, missed)
    yield from _bad_devices(job, tolerance)
    yield from _bad_exchange(job, tolerance)


def summarize(job: Sequence[Note], tolerance: float = TOLERANCE) -> Summary:
    weights_error = _worst(note["weights_error"] for note in job)
    loss_error = _worst(abs(note["loss"] - note["lone_loss"]) / note["first_loss"] for note in job)
    # Below this, rounding alone would be blamed on the cluster.
    findings = list(_causes(job, max(tolerance, TOLERANCE / 10)))
    if not findings and not (weights_error <= tolerance and loss_error <= tolerance):
        fact = f"the two runs differ by more than {tolerance:g}, though every allreduce was right"
        fix = "rounding grows with --steps: use fewer, or raise --tolerance. If the defaults fail, suspect the devices"
        findings.append(finding("error", "beyond-tolerance", fact, fix))
    summary = dict(job[0]["about"], tolerance=tolerance, weights_error=weights_error, loss_error=loss_error)
    losses = {"first_loss": job[0]["first_loss"], "loss": job[0]["loss"], "loss_on_one_rank": job[0]["lone_loss"]}
    return dict(summary, findings=findings, **losses)


def lines(summary: Summary) -> List[str]:
    batch = summary["batch_size"] * summary["ranks"]
    rows = [(what, f"{summary[f'{what}_error']:.1e}", f"{summary['tolerance']:g}") for what in ("weights", "loss")]
    found = [
        f"{summary['steps']} steps with a global batch of {batch}, {setting(summary)}",
        f"The loss went from {summary['first_loss']:.6f} to {summary['loss']:.6f}; on one rank, to "
        f"{summary['loss_on_one_rank']:.6f}.",
        "",
        *table(("", "DIFFERENCE", "TOLERANCE"), rows),
    ]
    if summary["ok"]:
        found += ["", "This cluster trains correctly. If your job converges on one rank only, look at its script:"]
        found.append("`hvdctr launch --audit` names the usual faults. `hvdctr bench allreduce` checks large messages.")
    return found
