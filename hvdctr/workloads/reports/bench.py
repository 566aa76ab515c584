"""A benchmark's report, from the notes of all its jobs."""

import importlib
import json
import math
from pathlib import Path
from typing import Any, List, Mapping, Optional, Sequence, Tuple

from ..notes import Note
from . import plot
from .wording import Finding, finding, numbered


def rank_counts(most: int) -> List[int]:
    """The job sizes of --scaling: `most`, then the powers of two below it. The largest is the likeliest to fail."""
    return [most, *(1 << power for power in reversed(range((most - 1).bit_length())))]


def report(
    name: str,
    notes: Sequence[Note],
    counts: Sequence[int],
    limits: Mapping[str, float],
    as_json: bool = False,
    save: Optional[str] = None,
    picture: Optional[str] = None,
) -> Tuple[str, List[Finding]]:
    """What to print, and the findings. `counts` has the number of ranks of each job. The files are written here."""
    jobs = [
        sorted((each for each in notes if each["about"]["ranks"] == count), key=lambda each: each["rank"])
        for count in counts
    ]
    for count, job in zip(counts, jobs):
        silent = set(range(count)) - {each["rank"] for each in job}
        if silent:
            fix = "see the output above; with Horovod, check that it was built against the image's Open MPI"
            return "", [finding("error", "no-result", f"{numbered(silent)} of {count} gave no result", fix)]
    module = importlib.import_module(f".{name}", __package__)
    summary = dict(benchmark=name, **module.summarize(*jobs, **limits))
    summary["ok"] = all(each["level"] != "error" for each in summary["findings"])
    document, findings = json.dumps(_finite(summary), indent=2), list(summary["findings"])
    files = [(save, document + "\n")] if save else []
    if picture:
        files.append((picture, plot.scaling(summary)))
    for path, content in files:
        try:
            Path(path).write_bytes(content.encode())
        except OSError as error:  # the figures are still printed
            findings.append(finding("error", "unsaved", f"cannot write {path}: {error.strerror}", "name another file"))
    return document if as_json else "\n".join(module.lines(summary)), findings


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
