"""The way back from squashfs: a tree for enroot and bwrap, or a tar stream for Docker."""

import contextlib
import os
import stat
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Callable, Dict, Iterator, List, Mapping, Optional, Tuple, Union

from ..common.files import require_space
from .listing import Entry
from .reader import Image, Inode
from .sqshformat import NONE

_Entries = List[Tuple[bytes, Inode]]
TAR_END = bytes(2 * tarfile.BLOCKSIZE)
_FILES_PER_TASK = 64
_MOST_THREADS = 8
_TAR_TYPES = {
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def sorted_entries(image: Image) -> Tuple[_Entries, _Entries, List[Tuple[bytes, Inode, bytes]]]:
    """Entries without content; files, in the order in which they are cheapest to read; and hard links.

    Devices and sockets are left out, since an ordinary user cannot make them.
    """
    bare: _Entries = []
    files: _Entries = []
    links = []
    first_names: Dict[int, bytes] = {}
    for path, node in image.walk():
        if stat.S_IFMT(node.mode) not in _TAR_TYPES:
            continue
        first = path if stat.S_ISDIR(node.mode) else first_names.setdefault(node.number, path)
        if first != path:
            links.append((path, node, first))
        else:
            (files if stat.S_ISREG(node.mode) else bare).append((path, node))
    files.sort(key=lambda entry: (entry[1].fragment, entry[1].start if entry[1].fragment == NONE else 0))
    return bare, files, links


def to_tree(image: Image, folder: Path, check: Callable[[], None] = lambda: None) -> None:
    """Unpack into an empty folder. Everything is the caller's, who can read it and remove it.

    `check` is called now and then, and may raise to end the work.
    """
    bare, files, links = sorted_entries(image)
    require_space(folder, sum(4096 + node.size for _, node in files), "the unpacked image")
    root = os.fsencode(str(folder)) + b"/"
    for path, node in bare:
        make_bare(root + path, node)

    def write(batch: _Entries) -> None:
        for path, node in batch:
            with open(root + path, "xb") as stream:
                stream.writelines(image.content(node))
            set_attributes(root + path, node, image.xattrs(node))

    batches = [files[at : at + _FILES_PER_TASK] for at in range(0, len(files), _FILES_PER_TASK)]
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
        for _ in pool.map(write, batches):  # leaving this loop early cancels the batches that have not begun
            check()
    for path, _, first in links:
        os.link(root + first, root + path, follow_symlinks=False)
    for path, node in [*bare, (b"", image.root)]:
        set_attributes(root + path, node, image.xattrs(node))


def make_bare(path: bytes, node: Union[Inode, Entry]) -> None:
    """Make an entry that has no content."""
    if stat.S_ISDIR(node.mode):
        os.mkdir(path, 0o700)
    elif stat.S_ISLNK(node.mode):
        os.symlink(node.target, path)
    else:
        os.mkfifo(path)


def owners_mode(mode: int) -> int:
    """A mode with which the owner can read an entry, and remove what a folder holds."""
    return mode | (0o700 if stat.S_ISDIR(mode) else 0o400)


def set_attributes(path: bytes, node: Union[Inode, Entry], xattrs: Mapping[bytes, bytes]) -> None:
    if not stat.S_ISLNK(node.mode):
        for name, value in xattrs.items():
            if name.startswith(b"user."):
                with contextlib.suppress(OSError):  # not every file system has them
                    os.setxattr(path, name, value)
        os.chmod(path, stat.S_IMODE(owners_mode(node.mode)))
    os.utime(path, (node.mtime, node.mtime), follow_symlinks=False)


def to_tar(image: Image, owner: Optional[int] = None) -> Iterator[bytes]:
    """With an owner, everything is theirs, and they can read it, as in a tree."""
    bare, files, links = sorted_entries(image)
    for path, node in bare:
        yield tar_header(path, node, image.xattrs(node), owner)
    for path, node in files:
        yield tar_header(path, node, image.xattrs(node), owner)
        yield from image.content(node)
        yield tar_padding(node.size)
    for path, node, first in links:
        yield tar_header(path, node, image.xattrs(node), owner, first)
    yield TAR_END


def tar_header(
    path: bytes, node: Union[Inode, Entry], xattrs: Mapping[bytes, bytes], owner: Optional[int], first: bytes = b""
) -> bytes:
    """With `first`, that of a hard link to an earlier member."""
    member = tarfile.TarInfo(_text(path))
    member.type = tarfile.LNKTYPE if first else _TAR_TYPES[stat.S_IFMT(node.mode)]
    member.linkname, member.size = _text(first or node.target), node.size if member.isfile() else 0
    member.mode, member.uid, member.gid, member.mtime = stat.S_IMODE(node.mode), node.uid, node.gid, node.mtime
    if owner is not None:
        member.uid, member.mode = owner, stat.S_IMODE(owners_mode(node.mode))
    member.pax_headers = {"SCHILY.xattr." + _text(key): _text(value) for key, value in xattrs.items()}
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def tar_padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
