"""Progress, notes and warnings. They go to stderr; stdout is for results."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from hvdctr.remote.messages import note, printable, show, size_text, warn

if TYPE_CHECKING:
    from rich.progress import Progress

__all__ = ["Advance", "at_the_end", "holding_last_words", "note", "printable", "progress", "show", "size_text", "warn"]

Advance = Callable[[int], None]

_lock = threading.RLock()
_bars: "Progress | None" = None
_last_words: list[str] | None = None


@contextlib.contextmanager
def holding_last_words() -> Iterator[None]:
    """Print what `at_the_end` is given only after the block, and so after any error that it shows."""
    global _last_words
    _last_words = []
    try:
        yield
    finally:
        for text in _last_words:
            note(text)


def at_the_end(text: str) -> None:
    if _last_words is None:
        note(text)
    else:
        _last_words.append(text)


@contextlib.contextmanager
def progress(label: str, total: int | None) -> Iterator[Advance]:
    """A bar that counts bytes, if stderr is a terminal. Several threads may each show one."""
    global _bars
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with _lock:
        bars = _bars = _bars or _start_bars()
        task = bars.add_task(label, total=total)
    try:
        yield lambda count: bars.advance(task, count)
    finally:
        with _lock:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()
                _bars = None


def _start_bars() -> "Progress":
    from rich import progress as columns
    from rich.console import Console

    bars = columns.Progress(
        columns.TextColumn("{task.description}", markup=False),
        columns.BarColumn(),
        columns.DownloadColumn(),
        columns.TransferSpeedColumn(),
        columns.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=5,
    )
    bars.start()
    return bars
