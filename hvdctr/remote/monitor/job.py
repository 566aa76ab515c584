"""Taking in what the agents report of a job's ranks, and giving the verdict when it has ended."""

import time
from collections.abc import Callable, Mapping

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch.spec import JobSpec
from hvdctr.remote.common import wire
from hvdctr.remote.monitor import causes
from hvdctr.remote.monitor.dedup import Dedup
from hvdctr.remote.monitor.printer import Printer
from hvdctr.remote.monitor.ranks import End, Ranks
from hvdctr.remote.monitor.stalls import Stalls
from hvdctr.workloads import notes
from hvdctr.workloads.reports.audit import Audit
from hvdctr.workloads.reports.wording import numbered


class Monitor:
    def __init__(
        self, job: JobSpec, printer: Printer, reword: Callable[[bytes], bytes], planned: Mapping[int, str]
    ) -> None:
        """`planned` has each rank's host."""
        self._job, self._printer, self._reword = job, printer, reword
        self._launchers_words = b""
        self._ranks = Ranks(planned)
        self._stalls = Stalls(job, self._ranks)
        self._folder = Dedup(printer.feed, enabled=not job.verbose and not job.elastic)  # whose ranks recover
        self._failing = False
        self._reader, self._audit = notes.Reader(), Audit(len(planned)) if job.audit else None
        self.notes: list[notes.Note] = []  # of one of our workloads
        self.has_begun = False  # whether any rank has

    @property
    def stalled(self) -> bool:
        return self._stalls.fatal is not None

    def take(self, host: str, event: wire.Message, data: bytes) -> None:
        number = event["rank"]
        self.has_begun = self.has_begun or number is not None
        if event.get("stream") == "notes":
            for note in self._reader.feed(host, data):
                if self._audit:
                    self._printer.feed((None, "stderr"), self._audit.hear(note).encode())
                else:
                    self.notes.append(note)
        elif event["event"] == "output":
            writer = (number, event["stream"])
            self._printer.save(writer, data)
            if number is None:
                self._launchers_words = (self._launchers_words + data)[-8192:]
            elif self._ranks.hear(number, host, event["stream"], data):
                self._stalls.read(data)
            else:
                return self._printer.feed(writer, data)
            self._folder.feed(writer, data)
        elif event["event"] == "exit":
            end = End(event["status"], event["told"], event["memory"], time.monotonic())
            self._ranks.seen(number, host).end = end
            self._failing = self._failing or (bool(end.status) and not self._job.elastic)
            self._stalls.note_end(number)
            self._folder.settle(number)
        else:
            self._ranks.seen(number, host)
            self._stalls.note(number, event["state"])
        return None

    def tick(self, ending: bool) -> None:
        if not ending and not self._failing:
            self._stalls.review()
        self._folder.release(self._failing or ending)
        self._printer.release()

    def close(self) -> None:
        """For a job that the user has ended."""
        self._finish(explained=True, succeeded=False)

    def _finish(self, explained: bool, succeeded: bool) -> None:
        self._folder.finish(explained)
        self._printer.finish()
        if self._audit and self.has_begun:
            self._printer.feed((None, "stderr"), self._audit.conclude(succeeded).encode())

    def conclude(self, status: int, lost: HvdctrError | None, primary: str) -> None:
        """Raises the first cause, with the job's status, unless the job succeeded."""
        outside, ranks = self._stalls.fatal or lost, self._ranks.all.values()
        cause = causes.first_cause(ranks, outside, time.monotonic()) if status or outside else None
        if status and not cause:
            cause = causes.by_mpiruns_words(self._reword(self._launchers_words), self._ranks, status)
        self._finish(explained=cause is not None and self.has_begun, succeeded=not status and not outside)
        for folded, why in (
            (self._folder.folded(followers=True), "only followed another rank's end"),
            (self._folder.folded(followers=False), "had the same error"),
        ):
            if folded:
                report.note(f"{numbered(folded)} {why}; --verbose shows what is folded away")
        if not status and not outside:
            return
        if not cause:
            fix = "see its words above, and what `hvdctr doctor --deep` finds"
            cause = HvdctrError(f"{self._job.launcher} exited with status {status}", fix, primary)
        if cause is not outside:
            # horovodrun does not pass a rank's status on.
            ends = sorted((rank.end for rank in ranks if rank.end and not rank.end.told), key=lambda end: end.at)
            cause.exit_status = next((end.status for end in ends if end.status), status or 1)
        raise cause
