"""The unpacked tree in which rootless steps run. It is kept, so that the next build need only undo the last steps."""

import contextlib
import hashlib
import marshal
import os
import posixpath
import stat
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from hvdctr.images.build.steps import WORK_FOLDER
from hvdctr.images.config import ImageInfo
from hvdctr.images.source import Layer, Source
from hvdctr.images.squashfs.convert import convert
from hvdctr.remote.common import folders
from hvdctr.remote.common.files import remove_tree, unless_locked, write_file
from hvdctr.remote.squashfs import unpack
from hvdctr.remote.squashfs.reader import Image, Inode

# What the runtimes make in the tree as mount points and locks.
_RUNTIME_PATHS = frozenset({WORK_FOLDER.lstrip("/"), ".lock", "etc/hosts", "etc/resolv.conf"})
_KEPT_TREES = 2
_MODE, _INODE, _MTIME = 0, 1, 4  # in a path's state, which is a plain tuple so that marshal can store it
Snapshot = dict[str, tuple[int, int, int, int, int]]


def identity(layers: Sequence[Layer]) -> str:
    return " ".join(layer.key for layer in layers)


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    parent = folders.cache() / "builds"
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=parent))
    try:
        yield folder
    finally:
        remove_tree(folder)


@contextlib.contextmanager
def merged(layers: Sequence[Layer]) -> Iterator[Image]:
    """The layers' own tree, as a temporary image."""
    with workspace() as folder:
        convert(Source(ImageInfo(), tuple(layers), as_is=True), folder / "base.sqsh")
        with Image(f"{folder}/base.sqsh") as image:
            yield image


@contextlib.contextmanager
def kept_for(name: str) -> Iterator[Path]:
    """The folder that is kept for a recipe's builds; or a temporary one, while another build has that."""
    parent = folders.cache() / "builds" / "kept"
    folder = parent / hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
    with unless_locked(folder.with_suffix(".lock")) as free:
        if not free:
            with workspace() as temporary:
                yield temporary
            return
        folder.mkdir(mode=0o700, exist_ok=True)
        folder.touch()
        for old in sorted((each for each in parent.iterdir() if each.is_dir()), key=os.path.getmtime)[:-_KEPT_TREES]:
            with unless_locked(old.with_suffix(".lock")) as unused:
                if unused:
                    remove_tree(old / "snapshots")
                    remove_tree(old)
        yield folder


class Worktree:
    def __init__(self, folder: Path, layers: Sequence[Layer], fresh: bool) -> None:
        """Bring the folder's tree to the state of these layers."""
        self.root, self._snapshots = folder / "root", folder / "snapshots"
        earlier = None if fresh else self._load(layers)
        if earlier is None:
            remove_tree(self._snapshots)
            remove_tree(self.root)
            self.root.mkdir()
            with merged(layers) as image:
                unpack.to_tree(image, self.root)
        self._state = _snapshot(self.root)
        if earlier is not None:
            self._go_back(earlier, layers)
        self.remember(layers)

    def _path(self, layers: Sequence[Layer]) -> Path:
        return self._snapshots / f"{len(layers)}.v1-{marshal.version}"

    def _load(self, layers: Sequence[Layer]) -> Snapshot | None:
        with contextlib.suppress(OSError, ValueError, EOFError, TypeError):
            of, snapshot = marshal.loads(self._path(layers).read_bytes())
            return snapshot if of == identity(layers) and self.root.is_dir() else None
        return None

    def remember(self, layers: Sequence[Layer]) -> None:
        """Note that the tree is now that of these layers."""
        write_file(self._path(layers), marshal.dumps((identity(layers), self._state)))

    def _go_back(self, earlier: Snapshot, layers: Sequence[Layer]) -> None:
        """Undo every change since a snapshot. This goes by what is there, so a step may have broken off anywhere."""
        now, root = self._state, os.fsencode(self.root) + b"/"
        differing = {path for path in now.keys() | earlier.keys() if now.get(path) != earlier.get(path)}
        inodes = {earlier[path][_INODE] for path in differing if path in earlier}
        differing |= {path for path, state in earlier.items() if state[_INODE] in inodes}  # their other names
        changed = sorted((differing | set(map(posixpath.dirname, differing))) - {""})
        folders_that_stay = {path for path in changed if _is_folder(now, path) and _is_folder(earlier, path)}
        for path in reversed(changed):
            if path in now and path not in folders_that_stay:
                (remove_tree if _is_folder(now, path) else Path.unlink)(self.root / path)
        lost = [path for path in changed if path in earlier and path not in folders_that_stay]
        if lost:
            with merged(layers) as image:
                _extract(image, lost, root)
        for path in changed:
            if _is_folder(earlier, path):
                os.chmod(self.root / path, stat.S_IMODE(earlier[path][_MODE]))
                os.utime(self.root / path, ns=(earlier[path][_MTIME],) * 2)
        self._state = earlier | {path: _state(os.lstat(self.root / path)) for path in changed if path in earlier}

    def write_changes(self, stream: IO[bytes]) -> None:
        """Write what has changed since the last call, as a layer."""
        before, self._state = self._state, _snapshot(self.root)
        _write_layer(self.root, before, self._state, stream)


def _is_folder(snapshot: Snapshot, path: str) -> bool:
    return path in snapshot and stat.S_ISDIR(snapshot[path][_MODE])


def _extract(image: Image, paths: list[str], root: bytes) -> None:
    """Make these entries of an image. Each folder comes before what it holds."""
    first_names: dict[int, bytes] = {}
    nodes: list[tuple[bytes, Inode]] = []
    for path in paths:
        above, name = posixpath.split(path)
        node, whole = (
            image.inode(image.listing(image.find(above) or image.root)[os.fsencode(name)]),
            root + os.fsencode(path),
        )
        if first_names.setdefault(node.number, whole) != whole:
            os.link(first_names[node.number], whole, follow_symlinks=False)
        elif stat.S_ISREG(node.mode):
            with open(whole, "xb") as stream:
                stream.writelines(image.content(node))
        else:
            unpack.make_bare(whole, node)
        nodes.append((whole, node))
    for whole, node in nodes:
        unpack.set_attributes(whole, node, image.xattrs(node))


def _state(found: os.stat_result) -> tuple[int, int, int, int, int]:
    """No program can set the change time, so every change shows."""
    return found.st_mode, found.st_ino, found.st_size, found.st_ctime_ns, found.st_mtime_ns


def _snapshot(tree: Path) -> Snapshot:
    found: Snapshot = {}
    pending = [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(f"{tree}/{prefix}") as entries:
            for entry in entries:
                path, state = prefix + entry.name, entry.stat(follow_symlinks=False)
                if path in _RUNTIME_PATHS:
                    continue
                if stat.S_ISSOCK(state.st_mode):  # which no layer can hold
                    os.unlink(entry.path)
                    continue
                needed = 0o700 if stat.S_ISDIR(state.st_mode) else 0o400
                if state.st_mode & needed != needed:  # make it readable, as it will be in the image
                    os.chmod(entry.path, state.st_mode | needed)
                    state = os.lstat(entry.path)
                found[path] = _state(state)
                if stat.S_ISDIR(state.st_mode):
                    pending.append(path + "/")
    return found


def _write_layer(tree: Path, before: Snapshot, after: Snapshot, stream: IO[bytes]) -> None:
    """Write what changed in the tree, as a layer."""
    with tarfile.open(fileobj=stream, mode="w|", bufsize=1 << 20, copybufsize=1 << 20) as tar:  # type: ignore[call-overload]
        for path in sorted(before.keys() - after.keys()):
            parent, name = posixpath.split(path)
            if not parent or _is_folder(after, parent):
                tar.addfile(tarfile.TarInfo(posixpath.join(parent, ".wh." + name)))
        for path in sorted(path for path, state in after.items() if before.get(path) != state):
            whole = f"{tree}/{path}"
            member = tar.gettarinfo(whole, path)
            member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", int(member.mtime)
            if member.isreg():
                member.pax_headers = _xattrs(whole)
                with open(whole, "rb") as content:
                    tar.addfile(member, content)
            else:
                tar.addfile(member)


def _xattrs(path: str) -> dict[str, str]:
    try:
        names = [name for name in os.listxattr(path) if name.startswith("user.")]
    except OSError:
        return {}
    return {f"SCHILY.xattr.{name}": os.fsdecode(os.getxattr(path, name)) for name in names}
