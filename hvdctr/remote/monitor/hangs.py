"""Noticing that every rank is still, and explaining that or a stall with the ranks' stacks."""

import contextlib
import math
import threading
import time
from pathlib import Path
from typing import Callable, Collection, Dict, List, Optional, Set

from ...workloads.reports.wording import message, numbered
from .. import messages
from ..common.errors import HvdctrError
from ..common.files import atomic_file
from ..inspection.messages import Look, Still, Views
from . import groups
from .groups import Group
from .switchboard import Switchboard

_WARNING_SECONDS = 60
_LOOK_AGAIN_SECONDS = 10
_STALL_LASTS_SECONDS = 150  # after the last sign of it. Horovod repeats its report each minute
_MOST_GROUPS, _MOST_NAMED = 8, 3
_FIX = "see what it waits for: `hvdctr stacks --threads` shows its other threads, and `hvdctr shell` enters its worker"
SAME_COLLECTIVES = "make every rank run the same collectives, in the same order and as often"


def warning_seconds(timeout: Optional[int]) -> float:
    """After how long a job whose ranks are all still is reported, given --progress-timeout."""
    return min(_WARNING_SECONDS, (timeout or math.inf) / 2)


class Hangs:
    def __init__(self, switchboard: Switchboard, timeout: Optional[int], file: Optional[Path]) -> None:
        """`file` is to hold the report for as long as the job hangs."""
        self._switchboard, self.timeout, self._file = switchboard, timeout, file
        self._hosts: Dict[str, Still] = {}
        self._views = Views({}, [])  # the last that were asked for here
        self._asking, self._asked_at = False, -math.inf
        self._is_still, self._stalled_at = False, -math.inf
        self._missing: Collection[int] = ()
        self._missed_at = -math.inf
        self._writing = threading.Lock()
        self._told: Set[str] = set()
        self._shown = ""
        self.report = ""
        self.fatal: Optional[HvdctrError] = None
        self.since = math.inf  # when the fatal one began

    def note(self, host: str, still: Still) -> None:
        self._hosts[host] = still

    def note_missing(self, ranks: Collection[int]) -> None:
        """Horovod has said that these ranks have not joined a collective. They may be at the same line as the rest."""
        self._missing, self._missed_at = ranks, time.monotonic()

    def _still_seconds(self) -> float:
        """For how long no rank has moved. Without a timeout, a job with no Python may be as quiet as it likes."""
        hosts = [self._hosts.get(each, Still(0, False)) for each in self._switchboard.workers]
        seconds = min((each.seconds for each in hosts), default=0)
        return seconds if seconds < math.inf and (self.timeout or any(each.has_python for each in hosts)) else 0

    def review(self) -> None:
        seconds = self._still_seconds()
        if seconds >= (self.timeout or math.inf) and not self.fatal:
            self._look(self._end)
        elif seconds >= warning_seconds(self.timeout):
            if not self._is_still:
                self._look(self._warn)
        elif self._is_still or (self.report and time.monotonic() > self._stalled_at + _STALL_LASTS_SECONDS):
            if self._is_still:
                messages.note("the job makes progress again")
            self._is_still, self._told, self._shown = False, set(), ""
            self._keep("")

    def _look(self, then: Callable[[], None]) -> None:
        def answered(views: Views) -> None:
            self._views, self._asking = views, False
            then()

        if not self._asking:
            self._asking, self._asked_at = True, time.monotonic()
            self._switchboard.look(Look("stacks"), answered)

    def _warn(self) -> None:
        self._is_still = True
        then = f"it is ended after {self.timeout} s" if self.timeout else "--progress-timeout SECONDS would end it"
        fact = f"every rank has been still for over {warning_seconds(self.timeout):g} s: {self._diagnosis()} ({then})"
        self._say(fact, self._fix())

    def _end(self) -> None:
        if self._still_seconds() >= (self.timeout or math.inf):
            fact = f"the job was ended, since every rank had been still for {self.timeout} s: {self._diagnosis()}"
            fix = f"{self._fix(ended=True)}; if it is only slow, raise --progress-timeout"
            self.fatal = HvdctrError(fact, fix, detail=self.stacks())
            self.since = time.monotonic() - self._still_seconds()

    def tell_of_stall(self, fact: str, suspects: Collection[int], then: str, fix: str) -> None:
        """Warn of a stall, with its suspects' lines. Call this for as long as it lasts."""
        self._stalled_at = time.monotonic()
        if time.monotonic() > self._asked_at + _LOOK_AGAIN_SECONDS or fact not in self._told:
            self._look(lambda: self._say(f"the job is waiting: {fact}{self.lines_of(suspects)} ({then})", fix, fact))

    def lines_of(self, ranks: Collection[int]) -> str:
        """Where these ranks were last seen, to follow a fact."""
        found = self._groups_of(ranks)
        return "; " + _located(found) if found else ""

    def stacks(self) -> str:
        found = groups.grouped(self._views)
        more = [f"… and {len(found) - _MOST_GROUPS} more groups, which `hvdctr stacks` shows"]
        shown = groups.lines(self._views, found[:_MOST_GROUPS], brief=True)
        return "\n".join(shown + more * (len(found) > _MOST_GROUPS))

    def _groups_of(self, ranks: Collection[int]) -> List[Group]:
        wanted = {
            host: view._replace(ranks=[each for each in view.ranks if each.rank in ranks])
            for host, view in self._views.by_host.items()
        }
        return groups.grouped(Views(wanted, []))

    def _suspects(self) -> List[Group]:
        is_current = time.monotonic() - self._missed_at < self._still_seconds()
        return groups.suspects(groups.grouped(self._views)) or self._groups_of(self._missing if is_current else ())

    def _diagnosis(self) -> str:
        found, suspects = groups.grouped(self._views), self._suspects()
        finished = list(map(int, self._views.ended))
        parts = [_located(suspects or found)] if found else []
        rest = {rank for each in found for rank in each.ranks} - {rank for each in suspects for rank in each.ranks}
        parts += [_located(self._groups_of(rest), "waits", "wait")] if suspects and rest else []
        exited = [f"{numbered(finished)} {'have' if finished[1:] else 'has'} exited"] if finished else []
        silent = [f"{', '.join(self._views.silent)} did not answer"] if self._views.silent else []
        return "; ".join(silent + (parts + exited if suspects else exited + parts)) or "no stack could be read"

    def _fix(self, ended: bool = False) -> str:
        found = self._suspects() or groups.grouped(self._views)
        if self._views.silent or not found:
            return "see to the hosts: a hung file system or driver can cause this"
        if any(each.is_stopped for each in found):
            return "see who has stopped it" + ("" if ended else ", and continue it with kill -CONT")
        if all(each.waits_for_others for each in found):
            return SAME_COLLECTIVES
        return "see what that line waits for" if ended else _FIX

    def _say(self, fact: str, fix: str, subject: str = "") -> None:
        """Each subject is warned of once in a hang, and stacks that have just been shown are not shown again."""
        stacks = self.stacks()
        self._keep(message("warning", fact, fix, stacks).partition(" ")[2])
        if (subject or fact) not in self._told:
            self._told.add(subject or fact)
            messages.note(message("warning", fact, fix, "" if stacks == self._shown else stacks))
            self._shown = stacks

    def _keep(self, report: str) -> None:
        """The file is written by a thread, since a hung home folder may be what stops the ranks."""

        def write(file: Path) -> None:
            with self._writing, contextlib.suppress(OSError), atomic_file(file, 0o600) as stream:
                stream.write(self.report.encode("utf-8", "replace"))

        is_new, self.report = report != self.report, report
        if self._file and is_new:
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=write, args=(self._file,), daemon=True).start()


def _located(found: List[Group], one: str = "is", several: str = "are") -> str:
    """Groups whose stacks differ may still be at the same line of the user's."""
    by_place: Dict[str, Group] = {}
    for each in found:
        place = ("stopped " if each.is_stopped else "") + groups.where(each)
        same = by_place.get(place, each._replace(ranks=[], hosts=[]))
        by_place[place] = same._replace(ranks=same.ranks + each.ranks, hosts=sorted({*same.hosts, *each.hosts}))
    said = [f"{each.name} {several if each.ranks[1:] else one} {place}" for place, each in by_place.items()]
    return "; ".join(said[:_MOST_NAMED]) + "; …" * (len(said) > _MOST_NAMED)
