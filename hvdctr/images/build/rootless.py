"""Building without Docker: each step runs under enroot or bwrap in an unpacked tree, and its changes become a layer."""

import contextlib
import os
import posixpath
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import zstandard

from hvdctr import runtimes
from hvdctr.core import report
from hvdctr.images.build import hostsettings
from hvdctr.images.build.buildlog import BuildLog
from hvdctr.images.build.steps import WORK_FOLDER, PlannedStep
from hvdctr.images.config import ImageInfo
from hvdctr.images.source import Layer, Source, file_chunks
from hvdctr.images.sources import manifests
from hvdctr.images.squashfs.convert import convert
from hvdctr.remote.common import folders
from hvdctr.remote.common.containers import Node
from hvdctr.remote.common.files import atomic_file, remove_tree, write_private
from hvdctr.remote.host.images import digest_of
from hvdctr.remote.squashfs import unpack
from hvdctr.remote.squashfs.reader import Image
from hvdctr.runtimes.base import ContainerSpec, Mount

# What the runtimes make in the tree as mount points and locks.
_RUNTIME_PATHS = frozenset({WORK_FOLDER.lstrip("/"), ".lock", "etc/hosts", "etc/resolv.conf"})
_Snapshot = dict[str, tuple[int, int, int, int]]


def file_layer(path: Path) -> Layer:
    """The layer in a tar file of our own making, which needs no verifying."""
    key = "sha256:" + digest_of(str(path))
    return Layer(key, path.stat().st_size, partial(file_chunks, path), compressed=path.suffix != ".tar")


def build(base: Source, steps: Sequence[PlannedStep], name: str, node: Node, log: BuildLog, fresh: bool) -> Source:
    layers = list(base.layers)
    with workspace() as folder:
        tree: _Tree | None = None
        for number, step in enumerate(steps, 1):
            heading = f"step {number}/{len(steps)}: {step.title}"
            if not step.script:
                report.note(heading)
                continue
            path = folders.cache() / "steps" / f"{step.key(_identity(layers))}.tar.zst"
            if tree is None and path.exists() and not fresh:
                report.note(f"{heading} (cached)")
            else:
                with log.stage(heading):
                    tree = tree or _Tree(folder, layers)
                    log.check(tree.run(step, node, log), heading)
                    tree.save_changes(path)
            layers.append(file_layer(path))
    config = steps[-1].config if steps else base.info.config
    digest = manifests.digest_of((_identity(layers) + config.model_dump_json()).encode())
    return Source(ImageInfo(source=name, digest=digest, config=config), tuple(layers))


def _identity(layers: Sequence[Layer]) -> str:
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


class _Tree:
    def __init__(self, folder: Path, layers: Sequence[Layer]) -> None:
        self._folder, self._root = folder, folder / "root"
        self._root.mkdir()
        with merged(layers) as image:
            unpack.to_tree(image, self._root)
        self._state = _snapshot(self._root)

    def run(self, step: PlannedStep, node: Node, log: BuildLog) -> int:
        scratch = self._folder / "scratch"
        work = scratch / "work"
        remove_tree(scratch)
        write_private(work, {"step.sh": step.script, **hostsettings.files()})
        for path, member in step.copied_members():
            if member.isdir():
                (work / member.name).mkdir()
                (work / member.name).chmod(member.mode | 0o700)
            else:
                shutil.copy2(path, work / member.name, follow_symlinks=False)
        spec = ContainerSpec(
            name="build",
            root=str(self._root),
            command=("/bin/sh", f"{WORK_FOLDER}/step.sh"),
            scratch=str(scratch),
            mounts=(Mount(str(work), WORK_FOLDER),),
            building=True,
        )
        command = runtimes.RUNTIMES[node.runtime].command(spec, node)
        write_private(scratch, command.files)
        return log.run(command.argv, {**(os.environ if command.inherit_env else {}), **command.env})

    def save_changes(self, path: Path) -> None:
        before, self._state = self._state, _snapshot(self._root)
        path.parent.mkdir(parents=True, exist_ok=True)
        compressor = zstandard.ZstdCompressor(level=1, threads=-1, write_checksum=True)
        with atomic_file(path) as stream, compressor.stream_writer(stream, closefd=False) as packed:
            _write_layer(self._root, before, self._state, packed)


def _snapshot(tree: Path) -> _Snapshot:
    """Each path's mode, inode, size and change time. No program can set the last, so every change shows."""
    found: _Snapshot = {}
    pending = [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(f"{tree}/{prefix}") as entries:
            for entry in entries:
                path, state = prefix + entry.name, entry.stat(follow_symlinks=False)
                if path in _RUNTIME_PATHS:
                    continue
                needed = 0o700 if stat.S_ISDIR(state.st_mode) else 0o400
                if state.st_mode & needed != needed:  # make it readable, as it will be in the image
                    os.chmod(entry.path, state.st_mode | needed)
                    state = os.lstat(entry.path)
                found[path] = (state.st_mode, state.st_ino, state.st_size, state.st_ctime_ns)
                if stat.S_ISDIR(state.st_mode):
                    pending.append(path + "/")
    return found


def _write_layer(tree: Path, before: _Snapshot, after: _Snapshot, stream: IO[bytes]) -> None:
    """Write what changed in the tree, as a layer."""
    with tarfile.open(fileobj=stream, mode="w|", bufsize=1 << 20, copybufsize=1 << 20) as tar:  # type: ignore[call-overload]
        for path in sorted(before.keys() - after.keys()):
            parent, name = posixpath.split(path)
            if not parent or (parent in after and stat.S_ISDIR(after[parent][0])):
                tar.addfile(tarfile.TarInfo(posixpath.join(parent, ".wh." + name)))
        for path in sorted(path for path, state in after.items() if before.get(path) != state):
            whole = f"{tree}/{path}"
            member = tar.gettarinfo(whole, path)
            if member is None:  # a socket
                continue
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
