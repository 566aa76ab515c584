"""Giving a job its files on each host: a folder of its own there, with the copies of --sync and --sync-source."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hvdctr.cluster import copies
from hvdctr.cluster.copies import Copy, Files
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.results.names import HOME_FOLDER
from hvdctr.cluster.staging import make_room
from hvdctr.cluster.transport.connection import Connection
from hvdctr.core import report
from hvdctr.remote.common import patterns
from hvdctr.remote.common.files import is_within
from hvdctr.remote.host import machine, mountpoints, results
from hvdctr.remote.host.jobfolder import CODE, HOME, WORK, Watched, is_cache

_WORTH_MAKING_ROOM = 1 << 20  # bytes; finding out what is in a cache takes time


@dataclass(frozen=True)
class OnHost:
    """A job's files on one host."""

    place: results.Place
    shares: bool  # it sees the user's very folder
    has_copy: bool
    watched: Watched | None  # it has a folder of its own at that path, in which the job runs

    def path(self, part: str) -> str:
        return f"{self.place.path}/{part}"


@dataclass(frozen=True)
class JobFiles:
    name: str
    folder: str
    collect: Sequence[str] = ()
    copy: Copy | None = None
    code: Copy | None = None
    cache_limit: int | None = None
    made: list[tuple[Host, Connection, results.Place]] = field(default_factory=list)  # its folders so far

    def put_on(self, host: Host, connection: Connection, has_folder: bool) -> OnHost:
        place = connection.call(results.create, self.name)
        self.made.append((host, connection, place))
        shares = has_folder and (not (self.copy or self.collect) or self._is_shared(host, connection))
        has_copy = bool(self.copy and not shares) or bool(self.code and not has_folder)
        elsewhere = [HOME_FOLDER, *([self.code.place] if self.code else [])]
        may_resume = has_copy or any(patterns.leads_to(each, self.collect) for each in elsewhere)
        resumed = copies.to_resume_from(Path(self.folder), self.collect) if may_resume else {}
        if self.copy and has_copy:
            if has_folder:
                fact = f"{host.label} has another folder at {self.folder}; the job gets a copy of yours in its place"
                report.note(f"{fact}, and --mount shows it any data in that one")
            own = {name: each for name, each in resumed.items() if not is_within(name, *elsewhere)}
            self._send(connection, WORK, self.copy.title, self.copy.files() | own)
        elif has_copy:
            connection.call(mountpoints.make, [f"{place.path}/{WORK}"])
        if self.code:
            self._send(connection, CODE, self.code.title, _below(self.code.place, resumed) | self.code.files())
        if home := {
            name: each for name, each in _below(HOME_FOLDER, resumed).items() if not is_cache(f"{HOME}/{name}")
        }:
            self._send(connection, HOME, f"{HOME_FOLDER} to ~", home)
        is_its_own = has_folder and not shares and not has_copy
        return OnHost(place, shares, has_copy, Watched(self.folder, list(self.collect)) if is_its_own else None)

    def _send(self, connection: Connection, part: str, title: str, files: Files) -> None:
        """Send the files that the host does not have from the last job in this folder."""
        key = copies.key_for(self.folder, part)
        entries = copies.with_digests(files, key)
        plain = [each._replace(ctime=0, inode=0) for each in entries]
        lacking = [entries[index] for index in connection.begin(results.reuse, part, key, plain).result()]
        size, whole = (sum(each.size or 0 for each in listed) for listed in (lacking, entries))
        amount = report.size_text(whole) if size == whole else f"{report.size_text(size)} of {report.size_text(whole)}"
        report.note(f"{connection.host}: copying {title} ({amount})")
        if size > _WORTH_MAKING_ROOM:
            make_room(connection, size, self.cache_limit)
        if lacking:
            upload = (chunk for each in lacking for chunk in copies.chunks(files[each.name][0], each))
            connection.begin(results.receive, part, key, lacking, self.cache_limit).result(upload)

    def _is_shared(self, host: Host, connection: Connection) -> bool:
        """Whether a host sees a file that is made here. Equal names, times and inodes would fit a clone too."""
        if host.is_local:
            return True
        mark = Path(self.folder, copies.MARK + secrets.token_hex(8))
        try:
            mark.touch(exist_ok=False)
        except OSError:
            return False
        try:
            return not connection.call(machine.missing, [str(mark)])
        finally:
            mark.unlink(missing_ok=True)


def _below(folder: str, files: Files) -> Files:
    return {name.removeprefix(f"{folder}/"): each for name, each in files.items() if name.startswith(f"{folder}/")}
