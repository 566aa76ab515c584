"""Noticing that ranks wait for one that does not come.

Silence proves nothing, so a stall needs evidence: Horovod's own report of a collective that some ranks have not joined,
a rank that a signal has stopped, or one that has not called hvd.init() while others have.
"""

import math
import re
import time
from typing import Collection, Dict, List, Optional, Set, Tuple

from ..common.errors import HvdctrError
from . import groups, tracebacks
from .hangs import SAME_COLLECTIVES, Hangs
from .ranks import Ranks

_REPORT = re.compile(rb"(?:Missing|Stalled) ranks:((?:\n\d{1,9}!?: \[.*\])+)")
_MISSING = re.compile(rb"(\d+)(!?): \[(.*)\]")
_FIXES = {
    "collective": f"{SAME_COLLECTIVES}: look for code under `if hvd.rank() == 0`, and for shards of unequal length",
    "stopped": "continue it with kill -CONT, and see who stopped it",
    "before": "see what it does before hvd.init(): a download, a lock or a hung mount",
    "left": "let every rank call hvd.init(), before any can decide to exit",
}
_STATES = {
    "stopped": "got a stop signal",
    "before": "did not call hvd.init(), as others did",
    "left": "finished without calling hvd.init(), as others did",
}
_LEFT_SECONDS = 15  # more than it takes to learn that the others have left MPI too


def warning_seconds(timeout: Optional[int]) -> int:
    """After how long a stall is named, given --stall-timeout."""
    return min(60, max(1, (timeout or 240) // 4))


def look_seconds(timeout: Optional[int], progress_timeout: Optional[int]) -> float:
    """How often the ranks must be looked at."""
    return max(min(5.0, warning_seconds(timeout) / 2, (progress_timeout or math.inf) / 10), 0.5)


def _is_hurried(timeout: Optional[int], progress_timeout: Optional[int]) -> bool:
    """Whether Horovod must report sooner than a stall is worth a warning, so that a hang's report can use that."""
    return not timeout and (progress_timeout or math.inf) / 4 < warning_seconds(None)


def variables(timeout: Optional[int], progress_timeout: Optional[int], users: Collection[str]) -> Dict[str, str]:
    """The variables for Horovod's own stall check, which looks only as often as it warns. `users` are the job's."""
    if _is_hurried(timeout, progress_timeout) and "HOROVOD_STALL_CHECK_TIME_SECONDS" not in users:
        return {"HOROVOD_STALL_CHECK_TIME_SECONDS": str(warning_seconds(progress_timeout))}
    settings = {"CHECK_DISABLE": 0, "CHECK_TIME_SECONDS": warning_seconds(timeout), "SHUTDOWN_TIME_SECONDS": timeout}
    return {f"HOROVOD_STALL_{name}": str(value) for name, value in settings.items()} if timeout else {}


class Stalls:
    def __init__(self, ranks: Ranks, hangs: Hangs, timeout: Optional[int], elastic: bool) -> None:
        self._ranks, self._hangs, self._timeout, self._elastic = ranks, hangs, timeout, elastic
        self._states: Dict[int, Tuple[str, float]] = {}
        self._begun: Set[int] = set()
        self._repeated = "", 0.0, 0.0
        self.fatal: Optional[HvdctrError] = None
        self.since = math.inf  # when the fatal one began, at the latest

    def read(self, data: bytes) -> None:
        """Look in a rank's stderr for Horovod's report of a stall."""
        found = _REPORT.search(data) if b" ranks:\n" in data else None
        if not found:
            return
        rows = _MISSING.findall(found[1])
        missing: Dict[bytes, List[int]] = {}
        for rank, _, tensors in rows:
            missing.setdefault(tensors, []).append(int(rank))
        # A rank that has skipped one collective waits in the next, so the others are missing too. The fewer are ahead.
        fewest = min(map(len, missing.values()))
        suspects = [(tensors, ranks) for tensors, ranks in missing.items() if len(ranks) == fewest][:4]
        fact = "; ".join(
            f"{self._named(ranks)} did not join {tensors.decode(errors='replace')[:200]}" for tensors, ranks in suspects
        )
        overdue = any(mark for _, mark, _ in rows) and not self._elastic
        late = [rank for _, ranks in suspects for rank in ranks]
        self._hangs.note_missing(late)
        if overdue or not _is_hurried(self._timeout, self._hangs.timeout) or self._has_lasted(fact):
            self._tell("collective", fact, late, overdue)

    def _has_lasted(self, fact: str) -> bool:
        """Whether Horovod has kept on reporting this for as long as it would have waited by itself."""
        now, (earlier, since, last) = time.monotonic(), self._repeated
        is_unbroken = fact == earlier and now < last + 1.5 * warning_seconds(self._hangs.timeout) + 1
        self._repeated = fact, since if is_unbroken else now, now
        return is_unbroken and now > since + warning_seconds(None)

    def note(self, rank: int, state: str) -> None:
        self._states[rank] = (state, time.monotonic())
        if state in ("inside", "after"):
            self._begun.add(rank)

    def note_end(self, rank: int) -> None:
        """Note a rank's exit. Open MPI can miss one before MPI_Init, and then the others wait for ever."""
        self.note(rank, "ended" if rank in self._begun else "left")

    def review(self) -> None:
        now, warning = time.monotonic(), warning_seconds(self._timeout)
        waiting_since = min((since for state, since in self._states.values() if state == "inside"), default=now)
        for kind, text in _STATES.items():
            waits = {
                rank: now - (since if kind == "stopped" else max(since, waiting_since))
                for rank, (state, since) in self._states.items()
                if state == kind
            }
            patience = min(warning * 3, _LEFT_SECONDS) if kind == "left" else warning
            late = [rank for rank, seconds in waits.items() if seconds > patience]
            if late:
                self._tell(kind, f"{self._named(late)} {text}", late, max(waits.values()) > (self._timeout or math.inf))

    def _named(self, ranks: Collection[int]) -> str:
        return groups.named(ranks, list(dict.fromkeys(self._ranks.host(rank) for rank in sorted(ranks))))

    def _tell(self, kind: str, fact: str, suspects: Collection[int], overdue: bool) -> None:
        limit, fix, detail = self._timeout, _FIXES[kind], ""
        for rank in filter(None, map(self._ranks.all.get, suspects)):
            raised = tracebacks.last(rank.words)
            if raised and kind != "stopped" and not rank.went_on and not rank.end:
                fact, detail = f"{fact}, after rank {rank.number} raised {raised.exception}", raised.short
                fix = f"if that error was not handled, mend it: a thread keeps its process alive; else {fix}"
                break
        if overdue and not self.fatal:
            fix = f"{fix}; if it is only slow, raise --stall-timeout"
            fact = f"the job was ended, since it had stalled: {fact}{self._hangs.lines_of(suspects)}"
            self.fatal = HvdctrError(fact, fix, detail=detail)
            self.since = time.monotonic() - (limit or 0)
        elif not overdue:
            then = f"it is ended after {limit} s of this" if limit else "--stall-timeout SECONDS would end it"
            self._hangs.tell_of_stall(fact, suspects, then, fix)
