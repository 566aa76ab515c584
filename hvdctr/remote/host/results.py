"""The agent's operations on a job's own folder: making it, filling it, listing the job's changes and clearing them."""

import contextlib
import hashlib
import os
import shutil
import socket
import time
from pathlib import Path
from typing import Dict, Iterator, List, NamedTuple, Optional

from ..common import folders
from ..common.errors import HvdctrError
from ..common.files import locked, require_space
from ..common.session import Holdings, Session
from ..common.writers import Writers
from . import images, jobfolder, stock, transfer
from .jobfolder import HOME, Change, JobFolder, Watched
from .mirror import Mirror
from .transfer import Entry


class Place(NamedTuple):
    """Where a job's own folder is."""

    machine: str  # the host's own name for itself
    path: str


class Listing(NamedTuple):
    changes: List[Change]
    open_for_writing: List[str] = []  # noqa: RUF012
    in_use: bool = False  # its worker runs, and is not this connection's
    gone: bool = False
    clock: float = 0


class _Made:
    """The folder that this connection has made."""

    def __init__(self) -> None:
        self.folder: Optional[JobFolder] = None
        self.digests: Dict[str, str] = {}  # of the files that were received
        self.has_begun = False


def _new_folder(name: str) -> JobFolder:
    jobfolder.parent().mkdir(parents=True, exist_ok=True)
    return JobFolder(jobfolder.parent() / f"{name}.{os.urandom(6).hex()}")


def create(session: Session, name: str) -> Place:
    """Make a job's folder. When the connection ends, all goes that the job has not made or changed."""
    made, folder = session.kept(_Made), _new_folder(name)
    made.folder = folder
    session.cleanup.callback(_finish, folder, made)
    session.kept(Holdings).locks.append(session.cleanup.enter_context(locked(folder.lock)))
    folder.path.mkdir(mode=0o700)
    (folder.path / HOME).mkdir()
    for each in jobfolder.DOWNLOADS:
        (folder.path / HOME / each).symlink_to(f"../{jobfolder.DOWNLOADED}/{each}")
    return Place(socket.gethostname(), str(folder.path))


def downloads(session: Session, name: str) -> str:
    """Make a folder of downloads, which later jobs on this host see too."""
    images.hold(session, jobfolder.DOWNLOADED)
    jobfolder.downloads().mkdir(mode=0o700, parents=True, exist_ok=True)
    for each in jobfolder.DOWNLOADS:
        (jobfolder.downloads() / name / each).mkdir(parents=True, exist_ok=True)
    return str(jobfolder.downloads() / name)


def _finish(folder: JobFolder, made: _Made) -> None:
    with contextlib.suppress(OSError):
        if not made.has_begun:
            folder.remove()
        elif not folder.is_in_use():
            JobFolder(folder.path).tidy()


def reuse(session: Session, part: str, key: str, entries: List[Entry]) -> List[int]:
    """Fill a part of the folder with what the mirror of this key has. Returns the indexes of the other files."""
    made, mirror = session.kept(_Made), Mirror(key)
    assert made.folder
    root, lacking = made.folder.path / part, []
    images.hold(session, key)
    root.mkdir(exist_ok=True)
    require_space(root, sum(entry.size or 0 for entry in entries), "the copy of your folder")
    for index, entry in enumerate(entries):
        path = root / entry.name
        path.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(str(path)):
            continue
        if entry.size and not (entry.digest and mirror.copy_out(entry.digest, entry.size, path)):
            lacking.append(index)
        elif entry.size:
            _set_attributes(path, entry)
            made.digests[f"{part}/{entry.name}"] = entry.digest
        else:
            _make(path, entry, iter(()))
    mirror.keep_only({entry.digest for entry in entries})
    return lacking


def receive(session: Session, part: str, key: str, entries: List[Entry], limit: Optional[int]) -> None:
    """Add files to a part of the folder, and to the mirror if there is room. Their chunks are uploaded in order."""
    made, mirror = session.kept(_Made), Mirror(key)
    assert made.folder
    root, size = made.folder.path / part, sum(entry.size or 0 for entry in entries)
    digests = _receive(session, root, entries)
    made.digests.update({f"{part}/{name}": digest for name, digest in digests.items()})
    with contextlib.suppress(OSError):  # the job needs no mirror
        if size <= min(stock.limit_or_default(limit), shutil.disk_usage(str(folders.cache())).free // 2):
            for name, digest in digests.items():
                mirror.copy_in(digest, root / name)


def fill(session: Session, folder: str, entries: List[Entry]) -> None:
    """Fill any folder with entries, whose chunks are uploaded in order. What is there already stays."""
    _receive(session, Path(folder), entries)


def _receive(session: Session, root: Path, entries: List[Entry]) -> Dict[str, str]:
    root.mkdir(parents=True, exist_ok=True)
    require_space(root, sum(entry.size or 0 for entry in entries), "the copy of your folder")
    incoming, digests = session.upload(), {}
    for entry in entries:
        path = root / entry.name
        path.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(str(path)):
            left = entry.size or 0
            while left > 0:
                left -= len(next(incoming))
        else:
            digests[entry.name] = _make(path, entry, incoming)
    for _ in incoming:  # up to the mark of its end
        pass
    return digests


def _make(path: Path, entry: Entry, incoming: Iterator[bytes]) -> str:
    """Returns the entry's digest."""
    if entry.target:
        path.symlink_to(entry.target)
        return entry.digest
    if entry.is_folder:
        path.mkdir()
        return ""
    digest = hashlib.sha256()
    with path.open("xb") as stream:
        while stream.tell() < (entry.size or 0):
            chunk = next(incoming)
            digest.update(chunk)
            stream.write(chunk)
    _set_attributes(path, entry)
    return digest.hexdigest()


def _set_attributes(path: Path, entry: Entry) -> None:
    path.chmod(entry.mode)
    os.utime(str(path), ns=(entry.mtime, entry.mtime))


def begin(session: Session, watched: Optional[Watched]) -> None:
    """Record what the job is given. This comes once its worker is up, so that mount points are part of that."""
    made = session.kept(_Made)
    assert made.folder
    folder = made.folder
    folder.watched = watched
    for entry in folder.entries():
        known = entry._replace(digest=made.digests.get(entry.name, entry.digest))
        folder.given[entry.name] = transfer.with_digest(folder.locate(entry.name), known)
    folder.save()
    made.has_begun = True


def _is_ours(session: Session, folder: JobFolder) -> bool:
    ours = session.kept(_Made).folder
    return bool(ours and ours.path == folder.path)


def look(session: Session, place: Place, also: List[str], wait: float) -> Listing:
    """List the job's changes, after waiting this long for its worker to end."""
    folder, deadline = JobFolder(Path(place.path)), time.monotonic() + wait
    is_ours = _is_ours(session, folder)
    while not is_ours and folder.is_in_use() and time.monotonic() < deadline:
        session.check(0.1)
    in_use = not is_ours and folder.is_in_use()
    try:
        changes = folder.changes(set(also))
    except FileNotFoundError:
        if socket.gethostname() == place.machine and folder.path.parent.is_dir():
            return Listing([], gone=True)
        fix = f"see that this is still the machine {place.machine}, and that its disks are mounted"
        raise HvdctrError(f"there is no {place.path}", fix) from None
    writers = Writers() if changes else None  # after the scan: a file that is closed now, and unchanged, is whole
    opened = [each.name for each, _ in changes if writers and writers.have_open(each.inode, each.name)]
    return Listing(changes, opened, in_use, clock=time.time())


def clear(session: Session, place: Place, collected: List[Entry]) -> List[Change]:
    """Delete what the controller has brought back, and unless a worker runs, what it sent. Returns what is left."""
    folder = JobFolder(Path(place.path))
    folder.forget(collected)
    return folder.changes() if folder.is_in_use() else folder.tidy()


def discard(session: Session, place: Place) -> None:
    """Delete a job's folder with the results in it."""
    folder = JobFolder(Path(place.path))
    if folder.is_in_use():
        raise HvdctrError(f"a worker still uses {place.path}", "end it with `hvdctr stop-worker --all` there")
    folder.remove()


def rescue(home: Path, name: str, started: int) -> Optional[Place]:
    """Copy a worker's ~ to a job's folder of its own, unless it holds nothing but caches and what the image gave it.

    `started` is when the worker's set-up ended, in nanoseconds.
    """
    found = transfer.scan(home, lambda each: not jobfolder.is_cache(f"{HOME}/{each}")) if home.is_dir() else []
    entries = {str(home / each.name): each for each in found if each.is_folder or each.ctime > started}
    if all(each.is_folder and not each.problem for each in entries.values()):
        return None

    def left_out(parent: str, names: List[str]) -> List[str]:
        return [each for each in names if os.path.join(parent, each) not in entries]

    folder = _new_folder(name)
    with locked(folder.lock):
        folder.path.mkdir(mode=0o700)
        try:
            shutil.copytree(str(home), str(folder.path / HOME), symlinks=True, ignore=left_out)
        except OSError as error:
            folder.remove()
            fact = f"the files in {home}, the worker's ~, cannot be copied to {folder.path.parent}"
            raise HvdctrError(fact, "move them away or remove them, and try again", detail=str(error)[:500]) from None
    return Place(socket.gethostname(), str(folder.path))
