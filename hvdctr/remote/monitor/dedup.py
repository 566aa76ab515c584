"""Hiding the errors that only follow or repeat another rank's, so that the first cause stays in sight."""

import math
import re
import time
from typing import Callable, Dict, List, NamedTuple, Set, Tuple

from . import tracebacks
from .printer import Writer

# What a rank says when another is silent, and when another has gone.
TIMED_OUT = re.compile(rb"gloo/[^\n]*(?:Wait timeout|Timed out waiting)|Wait timeout after \d+ seconds for key")
FOLLOWING = re.compile(
    rb"Horovod has been shut down|gloo/transport/[^\n]*(?:closed by peer|reset by peer|Read error)"
    rb"|mca_btl_tcp[^\n]*reset by peer|remote process exited or there was a network error"
    rb"|Did the remote server shutdown or crash|\[c10d\] (?:recvValue|sendBytes) failed"
    rb"|JAX distributed service detected fatal errors|Polled an error from coordination service"
    rb"|Shutdown barrier in coordination service has failed|coordination service: UNAVAILABLE"
    rb"|Coordination agent is set to ERROR: UNAVAILABLE"
    rb"|Collective ops is aborted by|(?:Aborting Ring\w+ with|StartAbort) UNAVAILABLE|" + TIMED_OUT.pattern
)
_START = re.compile(tracebacks.START.pattern + b"|" + FOLLOWING.pattern)
_LAUNCHER: Writer = (None, "stderr")
_QUIET_SECONDS = 1.0  # after which an error is taken to be complete
_LONGEST_SECONDS = 5.0
_REVEAL_SECONDS = 15.0  # a job that still runs has survived the error
_MOST_HELD = 1 << 18


class _Held(NamedTuple):
    text: bytes
    since: float
    last: float


class Dedup:
    """Holds a rank's words back from the start of an error, until it is clear whose that is.

    mpirun's own words are held too, since they only repeat a cause that is known, and at length. Nothing is dropped
    unless the job fails for a cause that can be named.
    """

    def __init__(self, show: Callable[[Writer, bytes], None], enabled: bool) -> None:
        self._show, self._enabled = show, enabled
        self._held: Dict[Writer, _Held] = {}
        self._hidden: List[Tuple[Writer, _Held, bool]] = []  # True: it followed; False: it repeated another's error
        self._latest: Tuple[bytes, Writer, float] = (b"", _LAUNCHER, -math.inf)  # the last error that was shown

    def feed(self, writer: Writer, data: bytes) -> None:
        now = time.monotonic()
        if writer not in self._held:
            start = re.match(b"", data) if writer == _LAUNCHER else _START.search(data)  # all of mpirun's is held
            if not start or not self._enabled:
                self._show(writer, data)
                return
            line = data.rfind(b"\n", 0, start.start()) + 1
            self._show(writer, data[:line])
            self._held[writer], data = _Held(b"", now, now), data[line:]
        held = self._held[writer]
        self._held[writer] = _Held(held.text + data, held.since, now)
        if len(held.text) + len(data) > _MOST_HELD:
            self._settle(writer)

    def release(self, failing: bool) -> None:
        now = time.monotonic()
        for writer, held in list(self._held.items()):
            due = now > held.last + _QUIET_SECONDS or now > held.since + _LONGEST_SECONDS
            if due and not (failing and writer == _LAUNCHER):
                self._settle(writer)
        if self._hidden and not failing and now > self._hidden[0][1].last + _REVEAL_SECONDS:
            self._reveal()

    def settle(self, rank: int) -> None:
        for stream in ("stdout", "stderr"):
            self._settle((rank, stream))

    def show_launchers_words(self) -> None:
        self._settle(_LAUNCHER)

    def _settle(self, writer: Writer) -> None:
        held = self._held.pop(writer, None)
        if not held:
            return
        text, whose, when = self._latest
        followed = bool(FOLLOWING.search(held.text))
        repeated = tracebacks.untagged(held.text) == tracebacks.untagged(text) and writer != whose
        repeated = repeated and held.since < when + _LONGEST_SECONDS
        if writer != _LAUNCHER and (followed or repeated) and len(held.text) <= _MOST_HELD:
            self._hidden.append((writer, held, followed))
        else:
            self._latest = self._latest if writer == _LAUNCHER else (held.text, writer, held.last)
            self._show(writer, held.text)

    def _reveal(self) -> None:
        while self._hidden:
            writer, held, _ = self._hidden.pop(0)
            self._show(writer, held.text)

    def finish(self, explained: bool) -> None:
        if explained:
            self._held.pop(_LAUNCHER, None)
        for writer in list(self._held):
            self._settle(writer)
        if not explained:
            self._reveal()

    def hidden(self, followers: bool) -> Set[int]:
        return {rank for (rank, _), _, followed in self._hidden if rank is not None and followed == followers}
