"""What is known of a job's ranks: where each runs, its last words, and how it ended."""

import time
from typing import Mapping, NamedTuple, Optional

from . import tracebacks

_LAST_WORDS = 1 << 15
_TRACEBACK_SECONDS = 1.5
_MARKS_OF_STDERR = (tracebacks.HEADER, b"Horovod has been shut down", b"Missing ranks:")


class End(NamedTuple):
    """See hvdctr.remote.job.ranks.Exit."""

    status: int
    told: bool
    memory: bool
    at: float


class Rank:
    def __init__(self, number: int, host: str) -> None:
        self.number, self.host = number, host
        self.words = b""  # the end of its stderr
        self.raised_at: Optional[float] = None  # when it last began a traceback
        self.went_on = b""  # what it wrote well after that, as it would once it had handled the error
        self.merged = False  # its stderr goes to its stdout
        self.end: Optional[End] = None


class Ranks:
    def __init__(self, planned: Mapping[int, str]) -> None:
        self.all = {number: Rank(number, host) for number, host in planned.items()}

    def seen(self, number: int, host: str) -> Rank:
        rank = self.all.get(number)
        if not rank or rank.host != host:
            rank = self.all[number] = Rank(number, host)
        return rank

    def forget(self, number: int, host: str) -> None:
        """What a rank said and did before it was started again."""
        self.all[number] = Rank(number, host)

    def host(self, number: int) -> str:
        return self.all[number].host if number in self.all else "an unknown host"

    def hear(self, number: int, host: str, stream: str, data: bytes) -> bool:
        """Take in a rank's output. Returns whether it is its stderr, which a script may have joined to its stdout."""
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
