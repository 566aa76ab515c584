"""A pod's own end: the SIGTERM that announces it, and the message that it leaves in its status."""

import base64
import contextlib
import signal
import sys
import zlib
from pathlib import Path
from typing import Any, Iterator, List, NamedTuple, Tuple

from ..monitor import restarts
from ..monitor.restarts import Attempt
from . import ATTEMPTS

_MARK = "\nhvdctr-attempts:"
_MOST_BYTES = 2000  # of each part: Kubernetes keeps 4096


class Leaving(NamedTuple):
    """A worker's message: its pod is being deleted or evicted."""


class Stopped(NamedTuple):
    """A worker's message: its ranks have ended, and are held."""


class Sigterm:
    """Ends the process with this status. While ranks run it is only noted, so that they get their grace."""

    def __init__(self, status: int) -> None:
        self.status, self.has_come, self._is_deferred = status, False, False
        signal.signal(signal.SIGTERM, self._handle)  # a first process has no default

    def _handle(self, *_: Any) -> None:
        self.has_come = True
        self.defer(self._is_deferred)

    def defer(self, is_deferred: bool) -> None:
        self._is_deferred = is_deferred
        if self.has_come and not is_deferred:
            sys.exit(self.status)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self.defer(True)
        yield
        self.defer(False)


def leave_message(summary: str) -> None:
    """`hvdctr get` shows this, with the job's last attempts if it has had several."""
    attempts, packed = restarts.load(ATTEMPTS), b""
    while len(attempts) > 1:
        packed = _MARK.encode() + base64.b64encode(zlib.compress(restarts.dump(attempts)))
        if len(packed) < _MOST_BYTES:
            break
        attempts, packed = attempts[1:], b""
    with contextlib.suppress(OSError):
        Path("/dev/termination-log").write_bytes(summary.encode(errors="replace")[:_MOST_BYTES] + packed)


def read_message(message: str) -> Tuple[str, List[Attempt]]:
    summary, _, packed = message.partition(_MARK)
    with contextlib.suppress(ValueError, zlib.error):
        return summary, restarts.parse(zlib.decompress(base64.b64decode(packed)))
    return summary, []
