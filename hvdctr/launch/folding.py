"""Keeping the first cause in sight, by folding away the errors of ranks that only followed."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from hvdctr.launch import tracebacks
from hvdctr.launch.output import Writer

# What a rank says when another has gone.
FOLLOWING = re.compile(
    rb"Horovod has been shut down|gloo/transport/[^\n]*(?:closed by peer|reset by peer|Read error)"
    rb"|mca_btl_tcp[^\n]*reset by peer|ncclRemoteError|remote process exited"
)
_START = re.compile(re.escape(tracebacks.HEADER) + b"|" + FOLLOWING.pattern)
_QUIET_SECONDS = 1.0  # after which an error is taken to be complete
_LONGEST_SECONDS = 5.0
_MOST_HELD = 1 << 18


@dataclass
class _Held:
    text: bytes
    since: float
    last: float


class Folder:
    """Holds a rank's stderr back from the start of an error, until it is clear whose that is.

    mpirun's own words are held too, since they only repeat a cause that is known, and at length.
    """

    def __init__(self, show: Callable[[Writer, bytes], None], enabled: bool) -> None:
        self._show, self._enabled = show, enabled
        self._held: dict[int | None, _Held] = {}
        self._latest: tuple[bytes, int, float] = (b"", 0, -math.inf)  # the last error shown, its rank, and when
        self.followers: set[int] = set()
        self.echoes: set[int] = set()  # those whose error was another's, word for word

    def feed(self, writer: Writer, data: bytes) -> None:
        rank, now = writer[0], time.monotonic()
        if not self._enabled or writer[1] != "stderr":
            return self._show(writer, data)
        if rank not in self._held:
            if not (start := re.match(b"", data) if rank is None else _START.search(data)):
                return self._show(writer, data)
            line = data.rfind(b"\n", 0, start.start()) + 1
            self._show(writer, data[:line])
            self._held[rank], data = _Held(b"", now, now), data[line:]
        held = self._held[rank]
        held.text, held.last = held.text + data, now
        return self.settle(rank) if len(held.text) > _MOST_HELD else None

    def release(self, failing: bool) -> None:
        now = time.monotonic()
        for rank, held in list(self._held.items()):
            due = now > held.last + _QUIET_SECONDS or now > held.since + _LONGEST_SECONDS
            if due and not (failing and rank is None):
                self.settle(rank)

    def settle(self, rank: int | None) -> None:
        if not (held := self._held.pop(rank, None)):
            return None
        if rank is not None:
            text, whose, when = self._latest
            if FOLLOWING.search(held.text):
                return self.followers.add(rank)
            if held.text == text and rank != whose and held.since < when + _LONGEST_SECONDS:
                return self.echoes.add(rank)
            self._latest = (held.text, rank, held.last)
        self._show((rank, "stderr"), held.text)
        return None

    def finish(self, explained: bool) -> None:
        if explained:
            self._held.pop(None, None)
        for rank in list(self._held):
            self.settle(rank)
