"""Bringing one of a job's changes from its host into the local folder."""

import posixpath
from dataclasses import dataclass, field
from pathlib import Path

from hvdctr.cluster.results import names, staging
from hvdctr.cluster.results.destination import Destination, drop, set_aside
from hvdctr.cluster.results.records import HostResults, JobResults
from hvdctr.cluster.transport.connection import Connection
from hvdctr.core.errors import HvdctrError
from hvdctr.core.report import Advance
from hvdctr.remote.common.files import rename_new
from hvdctr.remote.host import sending
from hvdctr.remote.host.jobfolder import Change
from hvdctr.remote.host.transfer import Entry


@dataclass
class Outcome:
    """What a round of collecting has done with one host. Names are relative to the job's folder."""

    host: HostResults
    running: bool  # the job is, so nothing is deleted there
    paused: bool = False  # it is between two attempts, so no file is being written
    clock_ahead: float = 0  # the host's, in seconds
    wanted: list[str] = field(default_factory=list)
    collected: dict[str, int] = field(default_factory=dict)  # the size of each
    folders: set[str] = field(default_factory=set)
    unfinished: set[str] = field(default_factory=set)  # the job is still writing these
    renamed: dict[str, str] = field(default_factory=dict)  # where each went, since its name was taken
    set_aside: dict[str, str] = field(default_factory=dict)  # where the file went that each, perhaps torn, has replaced
    failed: dict[str, str] = field(default_factory=dict)  # why each could not be brought
    error: HvdctrError | None = None  # the host was not reached, or was lost

    @property
    def is_being_written(self) -> bool:
        return self.running and not self.paused


@dataclass(frozen=True)
class Delivery:
    job: JobResults
    destination: Destination
    connection: Connection
    outcome: Outcome
    may_replace: bool  # False while ranks write straight into the folder, since one may be using the file

    def bring(self, change: Change, is_open: bool, advance: Advance) -> None:
        """A fault of this one file goes into the outcome. Only the loss of the host is raised."""
        name, host, entry = names.local(change.entry.name, self.job), self.outcome.host, change.entry
        try:
            if entry.problem:
                self.outcome.failed[name] = f"{entry.problem}, on the host"
            elif entry.is_folder:
                self.destination.make_folder(name, host, entry.mode)
                self.outcome.folders.add(name)
            else:
                self._bring_file(name, change, is_open, advance)
        except OSError as error:
            self.outcome.failed[name] = f"{error.strerror}, in {self.destination.folder}"

    def _bring_file(self, name: str, change: Change, is_open: bool, advance: Advance) -> None:
        host, entry, whole = self.outcome.host, change.entry, True
        path = self.destination.make_folder(posixpath.dirname(name), host) / posixpath.basename(name)
        staged = staging.path_for(name, path.parent, self.destination.folder, host)
        was_unfinished = staged.exists()
        if entry.size is not None:
            there, known = names.on_host(entry.name, self.job, host), self.destination.versions(path, host, entry.size)
            request = sending.Request(there, entry, is_open, self.outcome.is_being_written, list(known))
            entry, whole, _ = staging.download(self.connection, request, staged, advance)
        if entry.problem:
            self.outcome.failed[name] = f"{entry.problem}, on the host"
        elif not whole or not self._put(name, change._replace(entry=entry), staged, path, was_unfinished):
            self.outcome.unfinished.add(name)

    def _put(self, name: str, change: Change, staged: Path, path: Path, was_unfinished: bool) -> bool:
        """Give a whole file its name. Returns False if that has to wait for the job's end."""
        (entry, before), host = change, self.outcome.host
        path, here = self.destination.choose(path, host, change)
        last = self.destination.arrivals(host).get(entry.name)
        earlier = last.earlier if last else None
        if here and here.digest == entry.digest:
            staged.unlink(missing_ok=True)
            if before and (before.digest, before.mode) == (here.digest, here.mode) and entry.mode != here.mode:
                path.chmod(entry.mode)
            self.destination.record(path, host, entry, False, earlier)
            return True
        if here and not self.may_replace:
            return False
        staging.finish(staged, entry)
        if earlier and not self._may_be_torn(entry, earlier.stamp[0], was_unfinished):
            drop(earlier)
            earlier = None
        elif here and not earlier and self._may_be_torn(entry, here.size or 0, was_unfinished):
            earlier, here = set_aside(path), None
        if here:
            staged.replace(path)
        else:
            rename_new(staged, path)
        self.destination.record(path, host, entry, True, earlier)
        self.outcome.collected[name] = entry.size or 0
        return True

    def _may_be_torn(self, entry: Entry, size_before: int, was_unfinished: bool) -> bool:
        """A rank that is killed as it rewrites a file leaves it closed: shorter, or as long if it wrote in place."""
        if entry.size is None or self.job.exit_status == 0:
            return False
        return entry.size < size_before or (entry.size == size_before and was_unfinished and not self.outcome.running)
