"""A job's folder, to and from a node: --sync and --collect. Both ends use this."""

import hashlib
import os
import stat
import tempfile
from pathlib import Path
from typing import Iterator, List, NamedTuple, Optional

from ..common import folders
from ..common.errors import HvdctrError
from ..common.files import remove_tree, require_space
from ..common.session import Session
from .workers import Holdings

CHUNK = 1 << 20


class Entry(NamedTuple):
    """A file if it has a size, a symbolic link if it has a target, and else a folder."""

    name: str
    size: Optional[int] = None
    mode: int = 0
    mtime: float = 0
    target: Optional[str] = None
    digest: str = ""


def describe(root: Path, name: str) -> Optional[Entry]:
    """The entry for a path; None for what cannot be copied, such as a socket."""
    found = (root / name).lstat()
    if stat.S_ISLNK(found.st_mode):
        return Entry(name, target=os.readlink(str(root / name)))
    if stat.S_ISREG(found.st_mode):
        return Entry(name, found.st_size, found.st_mode & 0o777, found.st_mtime)
    return Entry(name) if stat.S_ISDIR(found.st_mode) else None


def walk(root: Path, name: str) -> Iterator[str]:
    """A path and all below it. Links are not followed."""
    pending = [name]
    while pending:
        name = pending.pop()
        yield name
        if (root / name).is_dir() and not (root / name).is_symlink():
            pending += [os.path.normpath(f"{name}/{child}") for child in sorted(os.listdir(str(root / name)))[::-1]]


def chunks(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while size:
            chunk = stream.read(min(size, CHUNK))
            if not chunk:
                raise HvdctrError(f"{path} shrank while it was being copied", "try again once nothing writes to it")
            size -= len(chunk)
            yield chunk


def content_digest(path: Path) -> str:
    digest = hashlib.sha256()
    for chunk in chunks(path, path.stat().st_size):
        digest.update(chunk)
    return digest.hexdigest()


def receive_folder(session: Session, entries: List[Entry]) -> str:
    """Make a private copy that lasts as long as the connection. The files' chunks are uploaded in their order."""
    parent = folders.cache() / "jobs"
    parent.mkdir(parents=True, exist_ok=True)
    require_space(parent, sum(entry.size or 0 for entry in entries), "the copy of your folder")
    root = Path(tempfile.mkdtemp(dir=str(parent)))
    session.cleanup.callback(remove_tree, root)
    session.kept(Holdings).copies.append(str(root))
    incoming = session.upload()
    for entry in entries:
        path = root / entry.name
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry.target:
            path.symlink_to(entry.target)
        elif entry.size is not None:
            with path.open("xb") as stream:
                while stream.tell() < entry.size:
                    stream.write(next(incoming))
            path.chmod(entry.mode)
            os.utime(str(path), (entry.mtime, entry.mtime))
        else:
            path.mkdir(exist_ok=True)
    for _ in incoming:  # up to the mark of its end
        pass
    return str(root)


def list_files(session: Session, root: str, paths: List[str]) -> List[Entry]:
    """The plain files at and below these paths, each with its digest."""
    base = Path(root)
    names = dict.fromkeys(name for path in paths if (base / path).exists() for name in walk(base, path))
    entries = (describe(base, name) for name in names)
    files = (each for each in entries if each and each.size is not None)
    return [each._replace(digest=content_digest(base / each.name)) for each in files]


def send_file(session: Session, path: str, size: int) -> None:
    for chunk in chunks(Path(path), size):
        session.send(None, chunk)
