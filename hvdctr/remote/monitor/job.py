"""Taking in what happens to a job's ranks, showing their output, and naming the cause if the job fails."""

import math
import signal
import time
from pathlib import Path
from typing import List, Mapping, NamedTuple, Optional, Set, Union

from ...workloads import notes
from ...workloads.reports.audit import Audit
from ...workloads.reports.wording import numbered
from .. import messages
from ..common.errors import HvdctrError
from ..inspection.messages import Routed, Still, Views
from ..job.ranks import Exit, NoGpu, Output, Overdue, State
from . import causes
from .dedup import Dedup
from .gpu_use import GpuUse
from .hangs import Hangs
from .printer import Printer
from .ranks import End, Ranks
from .restarts import Symptom
from .stalls import Stalls
from .switchboard import Switchboard

RankEvent = Union[Output, Exit, State, NoGpu, Overdue]
_PROMPT = b"(Pdb) "
_LAST_WORDS_SECONDS = 1.0  # the rank that fails first is not always the one that was at fault


class Settings(NamedTuple):
    ranks: int
    launcher: str = "mpirun"
    verbose: bool = False
    elastic: bool = False
    audit: bool = False
    stall_timeout: Optional[int] = None
    on_gpus: bool = False  # it is expected to run on them
    progress_timeout: Optional[int] = None
    stdin: bool = False
    launcher_recovers: bool = False  # from a rank's failure


class Monitor:
    def __init__(
        self,
        settings: Settings,
        printer: Printer,
        planned: Mapping[int, str],
        switchboard: Optional[Switchboard] = None,
        hang_file: Optional[Path] = None,
    ) -> None:
        """`planned` has the host of each rank, as far as that is known before it starts."""
        self.switchboard = switchboard or Switchboard()
        self.switchboard.complete = self._completed
        self._hangs = Hangs(self.switchboard, settings.progress_timeout, hang_file)
        self._has_prompted = False
        self._settings, self._printer = settings, printer
        self._launchers_words = b""
        self._ranks = Ranks(planned)
        self._stalls = Stalls(self._ranks, self._hangs, settings.stall_timeout, settings.elastic)
        # An elastic job's ranks recover from errors, so none of those only follows another.
        self._dedup = Dedup(printer.feed, enabled=not settings.verbose and not settings.elastic)
        self._gpu_use = GpuUse(settings.on_gpus)
        self._failing = False
        self._must_end_at = math.inf
        self._overdue: Set[int] = set()
        self._failed_at = math.inf
        self._reader, self._audit = notes.Reader(), Audit(settings.ranks) if settings.audit else None
        self.notes: List[notes.Note] = []  # of one of our workloads
        self.has_begun = False  # whether any rank has

    @property
    def must_end(self) -> bool:
        """Whether the job is to be ended, for a rank's failure, a stall or a hang."""
        return bool(self._stalls.fatal or self._hangs.fatal) or time.monotonic() >= self._must_end_at

    def _note_failure(self, event: Exit) -> None:
        self._failed_at = min(self._failed_at, time.monotonic())
        ends = [rank.end for rank in self._ranks.all.values() if rank.end]
        is_explained = event.status == 128 + signal.SIGKILL or len(ends) == self._settings.ranks
        self._must_end_at = min(self._must_end_at, time.monotonic() + (0 if is_explained else _LAST_WORDS_SECONDS))

    @property
    def troubled_at(self) -> float:
        """When a rank first failed, or the job last made progress before it was ended. Else, infinity."""
        return min(self._failed_at, self._hangs.since, self._stalls.since)

    def symptom(self, cause: HvdctrError) -> Optional[Symptom]:
        """How the job has failed, if that was a rank's own error."""
        errors = {
            rank.number: causes.error_of(rank)
            for rank in self._ranks.all.values()
            if rank.end and rank.end.status and not rank.end.told
        }
        own = {number: error for number, error in errors.items() if error}
        first = next((error for number, error in own.items() if cause.fact.startswith(f"rank {number} ")), None)
        hosts = {self._ranks.host(number) for number, error in own.items() if error == first}
        return Symptom(first, sorted(hosts)) if first else None

    def _completed(self, views: Views) -> Views:
        ended = {str(number): rank.end.status for number, rank in sorted(self._ranks.all.items()) if rank.end}
        size = 0 if self._settings.elastic else self._settings.ranks
        return views._replace(ended=ended, size=size, hang=self._hangs.report)

    def take(self, host: str, event: Union[Routed, Still, RankEvent], data: bytes) -> None:
        if isinstance(event, Routed):
            self.switchboard.take(host, event, data)
            self.switchboard.serve()
        elif isinstance(event, Still):
            self._hangs.note(host, event)
        else:
            self._take_of_rank(host, event, data)

    def _take_of_rank(self, host: str, event: RankEvent, data: bytes) -> None:
        self.has_begun = self.has_begun or event.rank is not None
        if isinstance(event, Exit):
            self._ranks.seen(event.rank, host).end = End(event.status, event.told, event.memory, time.monotonic())
            self._failing = self._failing or (bool(event.status) and not self._settings.elastic)
            is_held = event.status and not event.told  # else the launcher learns of it, and ends the job
            if (is_held or self._failed_at < math.inf) and not self._settings.launcher_recovers:
                self._note_failure(event)
            self._stalls.note_end(event.rank)
            self._dedup.settle(event.rank)
        elif isinstance(event, State) and event.state == "restarted":
            self._ranks.forget(event.rank, host)
            self._failing = self._failing and any(rank.end and rank.end.status for rank in self._ranks.all.values())
            self._stalls.note(event.rank, event.state)
        elif isinstance(event, State):
            self._ranks.seen(event.rank, host)
            self._stalls.note(event.rank, event.state)
        elif isinstance(event, Overdue):
            self._overdue.add(event.rank)
        elif isinstance(event, NoGpu):
            self._gpu_use.note_unused(host)
        elif event.stream == "notes":
            for note in self._reader.feed(host, data):
                if self._audit:
                    self._printer.feed((None, "stderr"), self._audit.hear(note).encode())
                else:
                    self.notes.append(note)
        else:
            self._printer.save(event, data)
            self._has_prompted = self._has_prompted or _PROMPT in data
            if event.rank == 0 and self._settings.stdin:
                self.switchboard.repeat(1 if event.stream == "stdout" else 2, data)
            if event.rank is None:
                self._launchers_words = (self._launchers_words + data)[-8192:]
                self._dedup.feed(event, data)
            elif self._ranks.hear(event.rank, host, event.stream, data):
                self._stalls.read(data)
                self._dedup.feed(event, data)
                self._gpu_use.read(host, event.rank, data)
            else:
                self._printer.feed(event, data)

    def tick(self, ending: bool) -> None:
        """Call this several times a second: it looks for stalls, and shows output that was held back."""
        if not ending and not self._failing:
            self._stalls.review()
            self._hangs.review()
        self.switchboard.serve()
        self._dedup.release(self._failing or ending)
        self._printer.release()

    def finish(self, explained: bool = True, succeeded: bool = False) -> None:
        """Show the last of the output. Errors that were held back are left out if the job's end is explained."""
        self._dedup.finish(explained)
        self._printer.finish()
        if self._overdue:
            fact = f"{numbered(self._overdue)} did not end after SIGTERM, and had to be killed"
            messages.note(f"{fact}; --grace SECONDS sets how long a rank has for that")
        if self._audit and self.has_begun:
            self._printer.feed((None, "stderr"), self._audit.conclude(succeeded).encode())

    def conclude(self, status: int, lost: Optional[HvdctrError], primary: str) -> Optional[HvdctrError]:
        """Show the last output. Returns the first cause of a failure, with the job's exit status, or None."""
        outside, ranks = self._stalls.fatal or self._hangs.fatal or lost, self._ranks.all.values()
        failed = bool(status or outside)
        cause = causes.first_cause(ranks, outside, time.monotonic()) if failed else None
        if status and not cause:
            cause = causes.by_launchers_words(self._printer.reword(self._launchers_words), self._ranks, status)
        if cause and cause is not outside and causes.mpi_failed_to_start(self._launchers_words, ranks):
            cause.fix = "see Open MPI's words above; if you gave -mca settings, try without them"
            self._dedup.show_launchers_words()
        self.finish(explained=cause is not None and self.has_begun, succeeded=not failed)
        for hidden, why in (
            (self._dedup.hidden(followers=True), "only followed another rank's end"),
            (self._dedup.hidden(followers=False), "had the same error"),
        ):
            if hidden:
                messages.note(f"{numbered(hidden)} {why}; --verbose shows what is folded away")
        if self._has_prompted and not self._settings.stdin and not (cause and cause.fix == causes.STDIN_FIX):
            messages.warn("a rank has stopped in the debugger, which got no input", causes.STDIN_FIX)
        if failed and not cause:
            fix = "see its words above, and what `hvdctr doctor --deep` finds"
            cause = HvdctrError(f"{self._settings.launcher} exited with status {status}", fix, primary)
        if cause and cause is not outside:
            # horovodrun does not pass a rank's status on.
            ends = sorted((rank.end for rank in ranks if rank.end and not rank.end.told), key=lambda end: end.at)
            cause.exit_status = next((end.status for end in ends if end.status), status or 1)
        self.switchboard.exit_status = cause.exit_status if cause else 0
        return cause
