"""Building without Docker: each step runs under enroot or bwrap in an unpacked tree, and its changes become a layer."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import zstandard

from hvdctr import runtimes
from hvdctr.core import report
from hvdctr.images.build import hostsettings, treediff
from hvdctr.images.build.buildlog import BuildLog
from hvdctr.images.build.steps import WORK_FOLDER, PlannedStep
from hvdctr.images.config import ImageInfo
from hvdctr.images.source import Layer, Source, file_chunks
from hvdctr.images.sources import manifests
from hvdctr.images.squashfs.convert import convert
from hvdctr.remote.common import folders
from hvdctr.remote.common.files import atomic_file, remove_tree, write_private
from hvdctr.remote.host.images import digest_of
from hvdctr.remote.host.machine import Node
from hvdctr.remote.squashfs import unpack
from hvdctr.remote.squashfs.reader import Image
from hvdctr.runtimes.base import ContainerSpec, Mount

# What the runtimes make in the tree as mount points and locks.
_RUNTIME_PATHS = frozenset({WORK_FOLDER.lstrip("/"), ".lock", "etc/hosts", "etc/resolv.conf"})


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
        self._state = treediff.snapshot(str(self._root), _RUNTIME_PATHS)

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
        before, self._state = self._state, treediff.snapshot(str(self._root), _RUNTIME_PATHS)
        path.parent.mkdir(parents=True, exist_ok=True)
        compressor = zstandard.ZstdCompressor(level=1, threads=-1, write_checksum=True)
        with atomic_file(path) as stream, compressor.stream_writer(stream, closefd=False) as packed:
            treediff.write_layer(str(self._root), before, self._state, packed)
