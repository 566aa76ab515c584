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
