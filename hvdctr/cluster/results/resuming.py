"""Between two attempts: giving every host the newest whole version of each result, whichever host wrote it."""

import os
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdctr.cluster import copies
from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.results import names
from hvdctr.cluster.results.delivery import Outcome
from hvdctr.cluster.results.destination import is_intact
from hvdctr.cluster.results.records import Arrival, HostResults, JobResults
from hvdctr.cluster.results.summary import amount
from hvdctr.cluster.transport.connection import Connection
from hvdctr.core import report
from hvdctr.remote.common.files import is_within
from hvdctr.remote.host import resuming, transfer
from hvdctr.remote.host.jobfolder import WORK, is_cache
from hvdctr.remote.host.results import Place
from hvdctr.remote.host.transfer import Entry

_BUFFER_BYTES = 4096  # a smaller file is written at once, so it is empty or whole
_LAST_WRITES_NANOSECONDS = 5 * 10**9

Versions = dict[str, Path | None]  # the file here for each name on a host; None if there is no whole one


@dataclass(frozen=True)
class Receiver:
    """A host of the next attempt."""

    connection: Connection
    place: Place
    parts: Collection[str]  # of its job's folder, those that the ranks see


class Resumer:
    def __init__(self, job: JobResults) -> None:
        self._job = job
        self._deleted: dict[str, set[str]] = {}  # what the job has removed again, by its folder on each host
        self._successors: dict[tuple[str, int], str] = {}  # the digest that first replaced each file that was set aside

    def _arrivals(self, host: HostResults) -> dict[str, Arrival]:
        return host.arrivals.get(self._job.folder, {})

    def note(self, outcomes: Sequence[Outcome]) -> None:
        """Call this after each round of collecting. An old checkpoint counts until its successor has come."""
        for outcome in outcomes:
            arrivals, listed = self._arrivals(outcome.host), set(outcome.wanted)
            if not outcome.error and (outcome.paused or not outcome.unfinished):
                self._deleted[outcome.host.path] = {x for x in arrivals if names.local(x, self._job) not in listed}
            for each in arrivals.values():
                if each.earlier:
                    self._successors.setdefault((each.earlier.path, each.earlier.stamp[1]), each.digest)

    def _is_torn(self, arrival: Arrival, last_write: int) -> bool:
        """Whether a rank was ended as it wrote this. PyTorch's, Keras's and NumPy's zip files show that for sure."""
        path, (size, written, *_), earlier = Path(arrival.here.path), arrival.there, arrival.earlier
        if path.is_symlink() or written < last_write - _LAST_WRITES_NANOSECONDS:
            return False
        with path.open("rb") as stream:
            if stream.read(4) == b"PK\3\4":
                return not zipfile.is_zipfile(stream)
        if not earlier or self._successors.get((earlier.path, earlier.stamp[1])) != arrival.digest:
            return False
        return not size or size <= earlier.stamp[0] - _BUFFER_BYTES

    def _versions(self, host: HostResults) -> Versions:
        deleted = self._deleted.get(host.path, ())
        kept = {name: x for name, x in self._arrivals(host).items() if name not in deleted and is_intact(x.here)}
        last_write, found = max((each.there[1] for each in kept.values()), default=0), Versions()
        for name, each in kept.items():
            found[name] = Path(each.here.path)
            if self._is_torn(each, last_write):
                found[name] = Path(each.earlier.path) if each.earlier and is_intact(each.earlier) else None
                instead = "its earlier version" if found[name] else "no such file"
                fact = f"{names.shown(names.local(name, self._job))} was cut off as it was written"
                report.warn(f"{host.host}: {fact}, so the next attempt finds {instead}")
        return found

    def _written_in_place(self) -> Versions:
        """What ranks that see the user's very folder may have written."""
        folder, began = Path(self._job.folder), self._job.created * 1e9
        found = (each for each in transfer.find(folder, self._job.collect) if each.ctime > began and not each.is_folder)
        named = ((f"{WORK}/{each.name}", folder / each.name) for each in found if copies.is_users(each.name))
        return {name: path for name, path in named if not is_cache(name) and os.access(path, os.R_OK)}

    def send(self, receivers: Sequence[Receiver]) -> None:
        """Where hosts differ on a name, each keeps its own, and a new one gets that of the host which has just left."""
        hosts, staying = self._job.hosts(), {each.place.path for each in receivers}
        versions = {host.path: self._versions(host) for host in hosts}
        common = self._written_in_place() if any(host.shares for host in hosts) else {}
        for host in sorted(hosts, key=lambda host: (host.path in staying, host.added)):
            common |= {name: path for name, path in versions[host.path].items() if path or name not in common}
        gone = [versions[host.path] for host in hosts if host.path not in staying and not host.has_left]
        by_path = {host.path: host for host in hosts}

        def one(receiver: Receiver) -> None:
            host = by_path.get(receiver.place.path)
            own = versions[host.path] if host else {}
            inherited = {} if host or not gone else {name: path for name, path in gone[-1].items() if path}
            arrivals = self._arrivals(host) if host else {}
            torn = [
                _as_seen(name, arrivals[name]) for name, path in own.items() if str(path) != arrivals[name].here.path
            ]
            others = {name: path for name, path in (common | inherited).items() if name not in own}
            self._send(receiver, others | {each.name: own[each.name] for each in torn}, torn)

        on_each(receivers, one)

    def _send(self, receiver: Receiver, versions: Versions, torn: list[Entry]) -> None:
        link, place = receiver.connection, receiver.place
        paths = {name: path for name, path in versions.items() if path and is_within(name, *receiver.parts)}
        files = {name: (path, entry) for name, path in paths.items() if (entry := transfer.describe(path, name))}
        entries = copies.with_digests(files, copies.key_for(self._job.folder, "results"))
        torn = [each for each in torn if is_within(each.name, *receiver.parts)]
        wanted = link.begin(resuming.lacking, place, entries, torn).result() if entries or torn else []
        if lacking := [entries[index] for index in wanted if not entries[index].problem]:
            report.note(f"{link.host}: copying {amount(len(lacking), sum(x.size or 0 for x in lacking))} to go on from")
            upload = (chunk for each in lacking if each.size for chunk in copies.chunks(paths[each.name], each))
            link.begin(resuming.receive, place, lacking).result(upload)


def _as_seen(name: str, arrival: Arrival) -> Entry:
    size, mtime, ctime, inode = arrival.there
    return Entry(name, size, 0, mtime, ctime, inode)
