"""What is known of a job's ranks: where each runs, its last words, and how it ended."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from hvdctr.remote.monitor import tracebacks

_LAST_WORDS = 1 << 15
_TRACEBACK_SECONDS = 1.5
_MARKS_OF_STDERR = (tracebacks.HEADER, b"Horovod has been shut down", b"Missing ranks:")


@dataclass(frozen=True)
class End:
    status: int  # as a shell gives it: 128 and the number of a signal
    told: bool  # it was asked to end, as mpirun asks the rest once one has failed
    memory: bool  # its host's kernel has killed for memory during the job
    at: float


@dataclass
class Rank:
    number: int
    host: str
    words: bytes = b""  # the end of its stderr
    raised_at: float | None = None  # when it last began a traceback
    went_on: bytes = b""  # what it wrote well after that, as it would once it had handled the error
    merged: bool = False  # its stderr goes to its stdout
    end: End | None = None


class Ranks:
    def __init__(self, planned: Mapping[int, str]) -> None:
        self.all = {number: Rank(number, host) for number, host in planned.items()}

    def seen(self, number: int, host: str) -> Rank:
        rank = self.all.get(number)
        if not rank or rank.host != host:
            rank = self.all[number] = Rank(number, host)
        return rank

    def host(self, number: int) -> str:
        return self.all[number].host if number in self.all else "an unknown host"

    def hear(self, number: int, host: str, stream: str, data: bytes) -> bool:
        """Says whether this is the rank's stderr, wherever that goes."""
        rank, now = self.seen(number, host), time.monotonic()
        if stream == "stdout" and not rank.merged:
            rank.merged = any(mark in data for mark in _MARKS_OF_STDERR)
            if not rank.merged:
                return False
        rank.words = (rank.words + data)[-_LAST_WORDS:]
        if (tracebacks.HEADER in data or b'  File "' in data) and tracebacks.START.search(data):
            rank.raised_at, rank.went_on = now, b""
        elif rank.raised_at and now > rank.raised_at + _TRACEBACK_SECONDS:
            rank.went_on = (rank.went_on + data)[-_LAST_WORDS // 8 :]
        return True
