"""One round of collecting: ask each host what the job has changed, bring what is wanted, and clear it there."""

import contextlib
import posixpath
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from hvdctr.cluster.fleet import FAN_OUT
from hvdctr.cluster.results import names, staging
from hvdctr.cluster.results.delivery import Delivery, Outcome
from hvdctr.cluster.results.destination import Destination, drop, is_intact
from hvdctr.cluster.results.records import HostResults, JobResults, Waiting
from hvdctr.cluster.transport.connection import Connection
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.core.parallel import run_all
from hvdctr.remote.common import patterns
from hvdctr.remote.common.files import locked, sync_to_disk
from hvdctr.remote.host import results
from hvdctr.remote.host.jobfolder import Change
from hvdctr.remote.host.results import Place

# Connects to an agent that can read a host's results, and says where that finds them.
Reach = Callable[[HostResults], tuple[Connection, Place]]
_NAMES_SHOWN = 5


def collect(
    job: JobResults,
    reach: Reach,
    wanted: Sequence[str],
    running: bool,
    folder: Path | None = None,
    wait: float = 0,
    progress: bool = True,
    paused: bool = False,
    without: Container[str] = (),
) -> list[Outcome]:
    """Bring the changes that match `wanted` to the job's folder, or to another. A host's failure is in its Outcome.

    Unless the job is `running`, what has arrived is then deleted from the hosts, which get `wait` seconds to end it.
    The hosts whose paths are in `without` are left alone.
    """
    with locked(job.lock):
        hosts = job.hosts()
        destination = Destination(folder or Path(job.folder), hosts, [*job.collect, *wanted])
        due = [each for each in hosts if not each.is_done and each.path not in without]
        due = [each for each in due if not (running and each.has_left)]  # its files could get into a later attempt
        rounds = [_HostRound(job, Outcome(each, running, paused), wanted, destination) for each in due]
        run_all(lambda each: each.look(reach, wait), rounds, FAN_OUT)
        is_shared = any(each.shares for each in hosts) and any(each.outcome.is_being_written for each in rounds)
        # Twice, since a later host may replace a file that an earlier one had found equal to its own.
        for each in rounds * (1 if running else 2):
            each.bring(not is_shared, progress)
        run_all(_HostRound.clear, rounds, FAN_OUT)
    return [each.outcome for each in rounds]


def _checked(changes: list[Change]) -> list[Change]:
    if strays := [each.name for each, _ in changes if not names.is_sound(each.name)]:
        raise HvdctrError(f"it offers {strays[0]!r}, which is outside the job's folder")
    return changes


def _folders_above(changes: Iterable[Change]) -> set[str]:
    parents = {posixpath.dirname(each.entry.name) for each in changes}
    return parents | {str(above) for each in parents for above in PurePosixPath(each).parents}


def _arrival_order(change: Change) -> tuple[int, int, str]:
    """Folders first, then files as they were written: one that names the newest checkpoint comes after that."""
    return (0, 0, change.entry.name) if change.entry.is_folder else (1, change.entry.mtime, change.entry.name)


class _HostRound:
    def __init__(self, job: JobResults, outcome: Outcome, wanted: Sequence[str], destination: Destination) -> None:
        self._job, self._host, self.outcome = job, outcome.host, outcome
        self._patterns, self._destination = wanted, destination
        self._arrivals = destination.arrivals(self._host)
        self._listing: results.Listing | None = None
        self._wanted: list[Change] = []
        self._is_cleared = False

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        """Note a failure of the host, and save how things stand, even after Ctrl-C."""
        try:
            yield
        except HvdctrError as error:
            self.outcome.error = error
        finally:
            self._save()

    def _save(self) -> None:
        if self._listing and not self.outcome.running:
            waiting = self._waiting(self._listing.changes)
            self._host.waiting = waiting if waiting.files or self._is_cleared else None
        with contextlib.suppress(OSError):  # with an older record, files are only compared again
            self._job.save_host(self._host)

    def _local(self, change: Change) -> str:
        return names.local(change.entry.name, self._job)

    def _has_arrived(self, change: Change) -> bool:
        """While the job runs, a file is not brought again because the user has removed or edited it."""
        if change.entry.is_folder:
            name = self._local(change)
            is_here = name in self.outcome.folders or (self._destination.folder / name).is_dir()
            return is_here and not change.entry.problem
        arrival = self._arrivals.get(change.entry.name)
        if not arrival or arrival.there != list(change.entry.stamp):
            return False
        if self.outcome.is_being_written or is_intact(arrival.here):
            return True
        return self._destination.is_succeeded(arrival, self._host)

    def _waiting(self, changes: Sequence[Change]) -> Waiting:
        above = _folders_above(changes)
        left = [each for each in changes if each.entry.name not in above and not self._has_arrived(each)]
        left.sort(key=lambda each: -(each.entry.size or 0))
        parts = sorted({each.entry.name.partition("/")[0] for each in left})
        return Waiting(
            files=len(left),
            bytes=sum(each.entry.size or 0 for each in left),
            names=[self._local(each) for each in left[:_NAMES_SHOWN]],
            folders=[names.on_host(part, self._job, self._host) for part in parts],
        )

    def look(self, reach: Reach, wait: float) -> None:
        with self._step():
            self._connection, self._place = reach(self._host)
            also = [name for name, each in self._arrivals.items() if not each.cleared]
            listing = self._connection.begin(results.look, self._place, also, wait).result()
            if listing.gone and self._host.waiting:
                fix = f"if you removed it, `hvdctr delete --force {self._job.name}` forgets it; else put it back"
                raise HvdctrError(f"{self._host.path} is no longer there", fix)
            _checked(listing.changes)
            self._listing, self.outcome.clock_ahead = listing, listing.clock - time.time()
            self._wanted = [each for each in listing.changes if patterns.matches(self._local(each), self._patterns)]
            self.outcome.wanted = [self._local(each) for each in self._wanted]
            self.outcome.running |= listing.in_use

    def bring(self, may_replace: bool, progress: bool) -> None:
        listing, outcome = self._listing, self.outcome
        if not listing or outcome.error:
            return
        above = _folders_above(self._wanted)
        listed = {self._local(each) for each in listing.changes if not each.entry.is_folder}
        due = {each.entry.name: each for each in listing.changes if each.entry.name in above}
        due |= {each.entry.name: each for each in self._wanted}
        tried, opened = outcome.unfinished | outcome.failed.keys(), set(listing.open_for_writing)
        changes = [each for each in due.values() if self._local(each) not in tried and not self._has_arrived(each)]
        total = sum(each.entry.size or 0 for each in changes)
        bar = report.progress(f"collecting from {self._host.host}", total) if progress and total else None
        delivery = Delivery(self._job, self._destination, self._connection, outcome, may_replace)
        with self._step(), bar or contextlib.nullcontext(lambda _: None) as advance:
            staging.keep_only(listed, self._destination.folder, self._host)
            try:
                for change in sorted(changes, key=_arrival_order):
                    delivery.bring(change, change.entry.name in opened, advance)
            finally:
                staging.keep_only(listed, self._destination.folder, self._host)

    def clear(self) -> None:
        """Account for all that was wanted, and have the host delete what is verifiably here."""
        if not self._listing:
            return
        for change in self._wanted:
            name, arrival = self._local(change), self._arrivals.get(change.entry.name)
            if arrival and not arrival.here.path.endswith(f"/{name}"):
                self.outcome.renamed[name] = arrival.here.path
            if arrival and arrival.earlier and self._job.exit_status == 0 and self._has_arrived(change):
                drop(arrival.earlier)
            elif arrival and arrival.earlier:
                self.outcome.set_aside[name] = arrival.earlier.path
            if not (self.outcome.running or self.outcome.error or self._has_arrived(change)):
                self.outcome.failed.setdefault(name, "it is still being written")
        if self.outcome.running or self.outcome.error:
            return
        with self._step():
            arrived = [each.entry for each in self._listing.changes if self._has_arrived(each)]
            arrivals = [self._arrivals[each.name] for each in arrived if not each.is_folder]
            sync_to_disk(*{Path(each.here.path).parent for each in arrivals})
            for arrival in arrivals:
                arrival.cleared = True
            self._save()
            if not self._listing.gone:
                left = self._connection.begin(results.clear, self._place, arrived).result()
                self._listing = self._listing._replace(changes=_checked(left))
            self._is_cleared = True
