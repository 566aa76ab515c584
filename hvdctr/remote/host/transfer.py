"""Describing and reading the files that travel between the controller and a host. Both ends use this."""

import hashlib
import os
import stat
from pathlib import Path
from typing import Any, BinaryIO, Callable, Iterator, NamedTuple, Optional, Sequence, Tuple

from ..common.files import is_within
from ..common.patterns import is_named, leads_to, matches

CHUNK = 1 << 20

Stamp = Tuple[int, int, int, int]


class Entry(NamedTuple):
    """A file if it has a size, a symbolic link if it has a target, and else a folder."""

    name: str
    size: Optional[int] = None
    mode: int = 0
    mtime: int = 0  # in nanoseconds
    ctime: int = 0
    inode: int = 0
    target: Optional[str] = None
    digest: str = ""  # of a file's content, once that has been read; for a link, its target
    problem: str = ""  # why it cannot be read

    @property
    def is_folder(self) -> bool:
        return self.size is None and self.target is None

    @property
    def stamp(self) -> Stamp:
        """What any change to the file alters, even one that puts its modification time back."""
        return self.size or 0, self.mtime, self.ctime, self.inode


def from_status(name: str, found: os.stat_result) -> Entry:
    size = found.st_size if stat.S_ISREG(found.st_mode) else None
    return Entry(name, size, found.st_mode & 0o777, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def describe(path: Path, name: str = "") -> Optional[Entry]:
    """The entry for a path. None if there is nothing, or only what holds no data, such as a socket."""
    try:
        found = path.lstat()
        if stat.S_ISLNK(found.st_mode):
            target = os.readlink(str(path))
            return from_status(name, found)._replace(target=target, digest=f"-> {target}")
    except (FileNotFoundError, NotADirectoryError):
        return None
    return from_status(name, found) if stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode) else None


def scan(root: Path, wanted: Callable[[str], bool] = bool, named: Sequence[str] = ()) -> Iterator[Entry]:
    """The wanted entries below a folder, each folder before its contents.

    A link is followed only on the way to one of the `named` paths, or if it is one and leads to a folder elsewhere.
    """
    pending = sorted(os.listdir(str(root)), reverse=True)
    while pending:
        name, entry = pending.pop(), None
        try:
            entry = describe(root / name, name) if wanted(name) else None
            if entry and entry.target and _is_followed(root, name, named):
                entry = from_status(name, (root / name).stat())
            if entry and entry.is_folder:
                pending += [f"{name}/{each}" for each in sorted(os.listdir(str(root / name)), reverse=True)]
        except FileNotFoundError:
            continue
        except OSError as error:
            entry = (entry or Entry(name))._replace(problem=error.strerror or str(error))
        if entry:
            yield entry


def _is_followed(root: Path, name: str, named: Sequence[str]) -> bool:
    if not is_named(name, named) or not (root / name).is_dir():
        return False
    return name not in named or not is_within(os.path.realpath(str(root / name)), os.path.realpath(str(root)))


def find(root: Path, patterns: Sequence[str]) -> Iterator[Entry]:
    """The entries that match, and the folders in which others could."""
    entries = scan(root, lambda name: leads_to(name, patterns), patterns)
    return (each for each in entries if each.is_folder or matches(each.name, patterns))


def chunks(stream: BinaryIO, size: int) -> Iterator[bytes]:
    """The next `size` bytes, or fewer if the file ends first."""
    while size > 0:
        chunk = stream.read(min(size, CHUNK))
        if not chunk:
            return
        size -= len(chunk)
        yield chunk


def hashed(stream: BinaryIO, size: int) -> Any:
    """A SHA-256 object that has taken in the next `size` bytes."""
    digest = hashlib.sha256()
    for chunk in chunks(stream, size):
        digest.update(chunk)
    return digest


def with_digest(path: Path, entry: Entry) -> Entry:
    """A file's entry with its digest filled in, or else its problem."""
    if entry.size is None or entry.digest:
        return entry
    try:
        with path.open("rb") as stream:
            return entry._replace(digest=hashed(stream, entry.size).hexdigest())
    except OSError as error:
        return entry._replace(problem=error.strerror or str(error))
