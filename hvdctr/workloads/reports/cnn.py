"""The report of `bench cnn`."""

import shlex
from typing import List, Sequence

from ..notes import Note
from .wording import Summary, counted, finding


def summarize(job: Sequence[Note]) -> Summary:
    """Each rank's total is its own speed times the number of ranks, so their mean is the sum of the speeds."""
    totals = [note["total"] for note in job]
    if None in totals:
        fix = "see its output above; with --eval or --help it trains nothing"
        lack = finding("error", "no-total", "tf_cnn_benchmarks printed no total", fix)
        return dict(job[0]["about"], images_per_second=None, findings=[lack])
    return dict(job[0]["about"], images_per_second=sum(totals) / len(totals), findings=[])


def lines(summary: Summary) -> List[str]:
    total = summary["images_per_second"]
    return [
        " ".join(map(shlex.quote, [summary["script"], *summary["parameters"]])),
        f"{counted(summary['ranks'], 'rank')}, TensorFlow {summary['tensorflow']}",
        *([] if total is None else [f"total images/sec: {total:.2f}"]),
    ]
