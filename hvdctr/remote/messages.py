"""Notes, warnings and errors, as the controller and the launcher's pod print them on stderr."""

import sys
import threading
from typing import Optional

from ..workloads.reports.wording import message
from .common.errors import HvdctrError

_lock = threading.RLock()


def note(text: str) -> None:
    with _lock:
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


def warn(text: str, fix: Optional[str] = None) -> None:
    note(message("warning", text, fix))


def show(error: HvdctrError) -> None:
    note(message("error", str(error), error.fix, error.detail))


def printable(text: str) -> str:
    """Text from an image or a job must not steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def size_text(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.{1 if size < 10 * scale else 0}f} {unit}"
    return f"{size:.0f} B"
