"""The report of `bench synthetic`."""

import statistics
from typing import Dict, Iterator, List, Sequence

from ..notes import Note
from .wording import Finding, Summary, finding, ranks_of, setting, table

_SLOW = 0.85  # of the usual rank's speed
_SLOW_FIX = "all ranks wait for the slowest: look there for other work (top, nvidia-smi), and for heat or power limits"
_BAR = 30


def _spread(rates: Sequence[float]) -> Dict[str, float]:
    deviation = statistics.stdev(rates) if len(rates) > 1 else 0.0
    return {"mean": statistics.mean(rates), "deviation": deviation, "min": min(rates), "max": max(rates)}


def _total(job: Sequence[Note], how: str) -> Dict[str, float]:
    return _spread([sum(each) for each in zip(*(note[how] for note in job))])


def _slow_ranks(job: Sequence[Note]) -> Iterator[Finding]:
    """One bad round is noise. A slow rank is well below the usual one, and never reaches it."""
    usual = statistics.median_high(statistics.median(note["alone"]) for note in job)
    slow = [note for note in job if statistics.median(note["alone"]) < _SLOW * usual and max(note["alone"]) < usual]
    for host in sorted({note["host"] for note in slow}):
        there = [note for note in slow if note["host"] == host]
        share = min(statistics.median(note["alone"]) for note in there) / usual
        verb = "are" if len(there) > 1 else "is"
        fact = f"{ranks_of(there)} {verb} slow, at {share:.0%} of the usual rank's speed alone"
        yield finding("warning", "slow-rank", fact, _SLOW_FIX, there)


def summarize(job: Sequence[Note], *smaller: Sequence[Note]) -> Summary:
    by_rank = [
        {"rank": each["rank"], "host": each["host"], **{how: _spread(each[how]) for how in ("together", "alone")}}
        for each in job
    ]
    summary = dict(job[0]["about"], images_per_second=_total(job, "together"), by_rank=by_rank)
    summary.update(images_per_second_alone=_total(job, "alone"), findings=list(_slow_ranks(job)))
    jobs = [*reversed(smaller), job]
    if len(jobs[0]) == 1:
        one = _total(jobs[0], "together")["mean"]
        summary["scaling"] = [
            {
                "ranks": len(each),
                "hosts": len({note["host"] for note in each}),
                "images_per_second": _total(each, "together"),
                "efficiency": _total(each, "together")["mean"] / (one * len(each)),
            }
            for each in jobs
        ]
    return summary


def title(summary: Summary) -> str:
    extras = [name for name, key in (("fp16", "fp16"), ("XLA", "xla")) if summary[key]]
    return ", ".join([summary["model"], f"batch {summary['batch_size']} a rank", *extras, setting(summary)])


def _rate(spread: Dict[str, float]) -> str:
    return f"{spread['mean']:.1f} +- {spread['deviation']:.1f}"


def _bar(efficiency: float) -> str:
    return f"{efficiency:4.0%} {'#' * round(_BAR * min(efficiency, 1))}"


def lines(summary: Summary) -> List[str]:
    rows = [
        (str(each["rank"]), each["host"], _rate(each["together"]), _rate(each["alone"])) for each in summary["by_rank"]
    ]
    rows.append(("total", "", _rate(summary["images_per_second"]), _rate(summary["images_per_second_alone"])))
    found = [title(summary), "", *table(("RANK", "HOST", "IMAGES/S", "ALONE"), rows)]
    if len(summary.get("scaling", ())) > 1:
        steps = [
            (str(each["ranks"]), str(each["hosts"]), _rate(each["images_per_second"]), _bar(each["efficiency"]))
            for each in summary["scaling"]
        ]
        found += ["", *table(("RANKS", "HOSTS", "IMAGES/S", "EFFICIENCY"), steps)]
    return found
