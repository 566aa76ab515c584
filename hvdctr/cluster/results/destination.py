"""Choosing where an arriving file goes, so that it overwrites nothing that its job has not seen."""

import itertools
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from hvdctr.cluster.results.records import Arrival, HostResults, Local
from hvdctr.remote.common import patterns
from hvdctr.remote.common.files import rename_new
from hvdctr.remote.common.writers import Writers
from hvdctr.remote.host import transfer
from hvdctr.remote.host.jobfolder import Change
from hvdctr.remote.host.transfer import Entry

_WRITERS_SECONDS = 0.5  # for which a look at /proc is believed


def _numbered(path: Path, suffix: str) -> Iterator[Path]:
    """PATH.SUFFIX, PATH.SUFFIX.2 and so on. A name that would be too long is cut short."""
    for number in itertools.count(1):
        ending = os.fsencode(f".{suffix}" if number == 1 else f".{suffix}.{number}")
        yield path.with_name(os.fsdecode(os.fsencode(path.name)[: 255 - len(ending)] + ending))


def _candidates(path: Path, host: HostResults) -> Iterator[Path]:
    return itertools.chain([path], _numbered(path, host.host))


class Destination:
    """The local folder. A file or folder whose name is taken by something else gets its host's name appended."""

    def __init__(self, folder: Path, hosts: Sequence[HostResults], named: Sequence[str]) -> None:
        self.folder, self._named, self._hosts = folder, named, hosts
        arrivals = [each for host in hosts for some in host.arrivals.values() for each in some.values()]
        self._digests = {(each.here.path, *each.here.stamp): each.digest for each in arrivals}
        self._only_copies = {(each.here.path, each.digest) for each in arrivals if each.cleared}
        self._brought = {each.here.path for each in arrivals if each.written}
        self._writers: tuple[float, Writers] | None = None

    def arrivals(self, host: HostResults) -> dict[str, Arrival]:
        return host.arrivals.setdefault(str(self.folder), {})

    def is_succeeded(self, arrival: Arrival, host: HostResults) -> bool:
        """Whether a later attempt has written over this file of a host that has left, as it would on a shared disk."""
        others = (each for other in self._hosts if other is not host for each in self.arrivals(other).values())
        return host.has_left and any(each.written and each.here.path == arrival.here.path for each in others)

    def make_folder(self, name: str, host: HostResults, mode: int | None = None) -> Path:
        path, so_far = self.folder, Path()
        path.mkdir(parents=True, exist_ok=True)
        for part in Path(name).parts:
            so_far /= part
            path = next(each for each in _candidates(path / part, host) if self._can_be_folder(each, str(so_far)))
            if not path.exists():
                path.mkdir(exist_ok=True)
                if mode is not None and so_far == Path(name):
                    path.chmod(mode | 0o700)  # or the rest could not arrive
        return path

    def _can_be_folder(self, path: Path, name: str) -> bool:
        """Of links, only the user's own on the way to a named path are followed. A job's could lead anywhere."""
        if path.is_symlink():
            return path.is_dir() and patterns.is_named(name, self._named) and str(path) not in self._brought
        return path.is_dir() or not path.exists()

    def _read(self, path: Path) -> Entry | None:
        if not os.path.lexists(path):
            return None
        entry = transfer.describe(path, path.name) or Entry(path.name)
        key = (str(path), *entry.stamp)
        if key not in self._digests:
            self._digests[key] = transfer.with_digest(path, entry).digest
        return entry._replace(digest=self._digests[key])

    def versions(self, path: Path, host: HostResults, size: int) -> dict[str, Path]:
        """By their digests, the files of this size that are here under any of a path's names."""
        taken = [each for each in itertools.takewhile(os.path.lexists, _candidates(path, host)) if each.is_file()]
        alike = {each: self._read(each) for each in reversed(taken) if each.lstat().st_size == size}
        return {entry.digest: each for each, entry in alike.items() if entry and entry.digest}

    def choose(self, path: Path, host: HostResults, change: Change) -> tuple[Path, Entry | None]:
        """Where a change goes, and what is there now: its equal, a version that it may replace, or nothing."""
        entry, before = change
        if entry.size is not None and (equal := self.versions(path, host, entry.size).get(entry.digest)):
            return equal, self._read(equal)
        last = self.arrivals(host).get(entry.name)
        replaceable = {(last.here.path, last.digest)} if last and last.written else set()
        replaceable |= {(str(path), before.digest)} if before and before.digest else set()
        for candidate in _candidates(path, host):
            here = self._read(candidate)
            if not here or here.digest == entry.digest:
                break
            if (str(candidate), here.digest) in replaceable and self._is_dispensable(candidate, here):
                break
        return candidate, here

    def _is_dispensable(self, path: Path, here: Entry) -> bool:
        if not self._writers or time.monotonic() > self._writers[0] + _WRITERS_SECONDS:
            self._writers = time.monotonic(), Writers()
        now = transfer.describe(path)
        is_in_use = self._writers[1].have_open(here.inode, here.name) or not now or now.stamp != here.stamp
        return not is_in_use and (str(path), here.digest) not in self._only_copies

    def record(self, path: Path, host: HostResults, entry: Entry, written: bool, earlier: Local | None) -> None:
        """Note that an entry is here. An older version of it that was brought as FILE.HOST is then removed."""
        last = self.arrivals(host).get(entry.name)
        if last and last.written and last.here.path == str(path):
            written = written or last.digest == entry.digest
        elif last and last.written and os.path.basename(last.here.path) != os.path.basename(entry.name):
            old = self._read(Path(last.here.path))
            if old and old.digest == last.digest and self._is_dispensable(Path(last.here.path), old):
                os.unlink(last.here.path)
        here = _local(path)
        self.arrivals(host)[entry.name] = Arrival(entry.digest, list(entry.stamp), here, written, earlier)
        self._digests[(here.path, *here.stamp)] = entry.digest
        self._brought.update([here.path] if written else [])


def _local(path: Path) -> Local:
    return Local(str(path), list(transfer.from_status(path.name, path.lstat()).stamp))


def is_intact(local: Local) -> bool:
    try:
        return _local(Path(local.path)) == local
    except OSError:
        return False


def set_aside(path: Path) -> Local:
    """Rename a file to FILE.earlier."""
    aside = next(each for each in _numbered(path, "earlier") if not os.path.lexists(each))
    rename_new(path, aside)
    return _local(aside)


def keep_copy(path: Path, suffix: str) -> None:
    shutil.copy2(path, next(each for each in _numbered(path, suffix) if not os.path.lexists(each)))


def drop(earlier: Local) -> None:
    """Remove a file that was set aside, unless the user has touched it."""
    if is_intact(earlier):
        os.unlink(earlier.path)
