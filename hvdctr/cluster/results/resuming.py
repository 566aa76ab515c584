"""Between two attempts: giving every host the newest whole version of each result, whichever host wrote it."""

import math
import os
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdctr.cluster import copies
from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.results import names
from hvdctr.cluster.results.delivery import Outcome
from hvdctr.cluster.results.destination import is_intact, keep_copy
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
_LEAST_SHARE = 0.9  # of its earlier size, that a whole file has: a compressed one varies
_SLACK_SECONDS = 5

Versions = dict[str, Path | None]  # the file here for each name on a host; None if there is no whole one


@dataclass(frozen=True)
class Receiver:
    """A host of the next attempt."""

    connection: Connection
    place: Place
    parts: Collection[str]  # of its job's folder, those that the ranks see
    predecessor: str | None  # the job's folder in which its ranks ran in the last attempt


class Resumer:
    def __init__(self, job: JobResults) -> None:
        self._job = job
        self._deleted: dict[str, set[str]] = {}  # what the job has removed again, by its folder on each host
        self._successors: dict[str, str] = {}  # the digest that first replaced each file that is set aside
        self._ancestors: dict[str, list[str]] = {}  # of each folder, the oldest first
        self._clocks: dict[str, float] = {}  # of the hosts that were asked after the attempt's end

    def _arrivals(self, host: HostResults) -> dict[str, Arrival]:
        return host.arrivals.get(self._job.folder, {})

    def note(self, outcomes: Sequence[Outcome]) -> None:
        """Call this after each round of collecting. An old checkpoint counts until its successor has come."""
        for outcome in outcomes:
            arrivals, listed = self._arrivals(outcome.host), set(outcome.wanted)
            if not outcome.error and (outcome.paused or not outcome.unfinished):
                self._deleted[outcome.host.path] = {x for x in arrivals if names.local(x, self._job) not in listed}
            if not outcome.error and outcome.paused:
                self._clocks[outcome.host.path] = outcome.clock_ahead
            for each in arrivals.values():
                if each.earlier:
                    self._successors.setdefault(str(each.earlier), each.digest)

    def _has_just_shrunk(self, arrival: Arrival, since: float) -> bool:
        (size, written, *_), earlier = arrival.there, arrival.earlier
        if not earlier or written / 1e9 < since or self._successors.pop(str(earlier), "") != arrival.digest:
            return False
        return not size or size <= min(earlier.stamp[0] - _BUFFER_BYTES, earlier.stamp[0] * _LEAST_SHARE)

    def _whole(self, arrival: Arrival, since: float) -> Path | None:
        """The file, unless a rank was ended as it wrote that. A zip file, as PyTorch's are, shows it for sure."""
        path, earlier = Path(arrival.here.path), arrival.earlier
        if path.is_symlink():
            return path
        if zipfile.is_zipfile(path) if _begins_as_zip(path) else not self._has_just_shrunk(arrival, since):
            return path
        if not _begins_as_zip(path):  # in case it is whole after all
            keep_copy(path, "torn")
        if not earlier or not is_intact(earlier):
            return None
        path = Path(earlier.path)
        return None if _begins_as_zip(path) and not zipfile.is_zipfile(path) else path

    def _versions(self, host: HostResults, troubled: float) -> Versions:
        since, found = troubled + self._clocks.pop(host.path, math.inf) - _SLACK_SECONDS, Versions()
        for name, each in self._arrivals(host).items():
            shown = f"{host.host}: {names.shown(names.local(name, self._job))}"
            if name in self._deleted.get(host.path, ()):
                continue
            if is_intact(each.here) or (not host.has_left and _has_same_content(each)):
                found[name] = self._whole(each, since)
                if str(found[name]) != each.here.path and not host.has_left:
                    instead = "its earlier version" if found[name] else "no such file"
                    report.warn(f"{shown} was cut off as it was written, so the next attempt finds {instead}")
            elif not host.has_left and not os.path.lexists(each.here.path):
                report.warn(f"{shown} is no longer where it was collected, so the other hosts do not get it")
        return found

    def _written_in_place(self) -> Versions:
        """What ranks that see the user's very folder may have written."""
        folder, began = Path(self._job.folder), self._job.created * 1e9
        found = (each for each in transfer.find(folder, self._job.collect) if each.ctime > began and not each.is_folder)
        named = ((f"{WORK}/{each.name}", folder / each.name) for each in found if copies.is_users(each.name))
        return {name: path for name, path in named if not is_cache(name) and os.access(path, os.R_OK)}

    def send(self, receivers: Sequence[Receiver], troubled: float) -> None:
        """Where hosts differ on a name, each keeps its own, or gets that of the host whose ranks it has taken over.

        `troubled` is the time at which the last attempt's failure began.
        """
        hosts, staying = {each.path: each for each in self._job.hosts()}, {each.place.path for each in receivers}
        versions = {path: self._versions(host, troubled) for path, host in hosts.items()}
        common = self._written_in_place() if any(host.shares for host in hosts.values()) else {}
        for path in sorted(hosts, key=lambda each: each in staying):
            common |= {name: file for name, file in versions[path].items() if file or name not in common}

        def one(receiver: Receiver) -> None:
            path, wanted = receiver.place.path, dict(common)
            if receiver.predecessor and receiver.predecessor not in staying:
                self._ancestors[path] = [*self._ancestors.get(receiver.predecessor, []), receiver.predecessor]
            for each in (*self._ancestors.get(path, []), path):
                wanted |= versions.get(each, {})
            arrivals = self._arrivals(hosts[path]) if path in hosts else {}
            own = {name for name, file in versions.get(path, {}).items() if str(file) == arrivals[name].here.path}
            torn = [_as_seen(name, arrivals[name]) for name in versions.get(path, {}).keys() - own]
            torn += [Entry(name) for name, file in wanted.items() if not file]
            self._send(receiver, {name: file for name, file in wanted.items() if name not in own}, torn)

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


def _begins_as_zip(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"PK\3\4"


def _as_seen(name: str, arrival: Arrival) -> Entry:
    size, mtime, ctime, inode = arrival.there
    return Entry(name, size, 0, mtime, ctime, inode)


def _has_same_content(arrival: Arrival) -> bool:
    """As it has if the user has only changed its mode, or linked it."""
    path = Path(arrival.here.path)
    found = transfer.describe(path)
    return bool(found and transfer.with_digest(path, found).digest == arrival.digest)
