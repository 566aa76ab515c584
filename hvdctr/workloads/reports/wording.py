"""Findings, tables and numbers, as the reports give them."""

import itertools
from typing import Any, Collection, Dict, Iterable, List, Optional, Sequence

from ..notes import Note

Summary = Dict[str, Any]  # what --json prints
Finding = Dict[str, Any]


def finding(level: str, name: str, fact: str, fix: str, of: Iterable[Note] = ()) -> Finding:
    """`of` has the notes of the ranks that are at fault. The level is `warning` or `error`."""
    blamed = list(of)
    hosts, ranks = sorted({each["host"] for each in blamed}), sorted({each["rank"] for each in blamed})
    return {"level": level, "name": name, "hosts": hosts, "ranks": ranks, "fact": fact, "fix": fix}


def stated(found: Finding) -> str:
    return f"{', '.join(found['hosts'])}: {found['fact']}" if found["hosts"] else str(found["fact"])


def message(level: str, fact: str, fix: Optional[str], detail: str = "") -> str:
    """A warning or an error, as hvdctr prints them all. `detail` is another program's own words."""
    quoted = "".join(f"\n  | {line}" for line in detail.splitlines())
    return f"{level}: {fact}{quoted}" + (f"\n  fix: {fix}" if fix else "")


def worded(found: Finding) -> str:
    return message(found["level"], stated(found), found["fix"])


def numbered(ranks: Collection[int]) -> str:
    """As in `ranks 0, 2-7`."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(sorted(ranks)), lambda at: at[1] - at[0])]
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(spans)}"


def ranks_of(notes: Iterable[Note]) -> str:
    return numbered({each["rank"] for each in notes})


def counted(count: int, thing: str) -> str:
    return f"{count} {thing}s" if count > 1 else f"{count or 'no'} {thing}"


def setting(about: Dict[str, Any]) -> str:
    ranks = counted(about["ranks"], f"{about['device']} rank")
    names = {"tensorflow": "TensorFlow", "horovod": "Horovod", "pytorch": "PyTorch"}
    return ", ".join([ranks, *(f"{name} {about[key]}" for key, name in names.items() if key in about)])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> List[str]:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip() for line in lines]
