"""Building without Docker: each step runs under enroot or bwrap in an unpacked tree, and its changes become a layer."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import zstandard

from hvdctr import runtimes
from hvdctr.core import report
from hvdctr.images.build import hostsettings
from hvdctr.images.build.buildlog import BuildLog
from hvdctr.images.build.steps import WORK_FOLDER, PlannedStep
from hvdctr.images.build.worktree import Worktree, identity, kept_for, workspace
from hvdctr.images.config import ImageInfo
from hvdctr.images.source import Layer, Source, file_chunks
from hvdctr.images.sources import manifests
from hvdctr.remote.common import folders
from hvdctr.remote.common.containers import Node
from hvdctr.remote.common.files import atomic_file, write_private
from hvdctr.remote.host.images import digest_of
from hvdctr.runtimes.base import ContainerSpec, Mount


def file_layer(path: Path) -> Layer:
    """The layer in a tar file of our own making, which needs no verifying."""
    key = "sha256:" + digest_of(str(path))
    return Layer(key, path.stat().st_size, partial(file_chunks, path), compressed=path.suffix != ".tar")


def build(base: Source, steps: Sequence[PlannedStep], name: str, node: Node, log: BuildLog, fresh: bool) -> Source:
    layers = list(base.layers)
    with contextlib.ExitStack() as stack:
        tree: Worktree | None = None
        for number, step in enumerate(steps, 1):
            heading = f"step {number}/{len(steps)}: {step.title}"
            if not step.script:
                report.note(heading)
                continue
            path = folders.cache() / "steps" / f"{step.key(identity(layers))}.tar.zst"
            if tree is None and path.exists() and not fresh:
                report.note(f"{heading} (cached)")
                log.pace.skip(step.takes)
            else:
                with log.stage(heading, step.takes), workspace() as scratch:
                    tree = tree or Worktree(stack.enter_context(kept_for(name)), layers, fresh)
                    log.check(_run(step, tree.root, scratch, node, log), heading)
                    _save_changes(tree, path)
            layers.append(file_layer(path))
            if tree:
                tree.remember(layers)
    config = steps[-1].config if steps else base.info.config
    digest = manifests.digest_of((identity(layers) + config.model_dump_json()).encode())
    return Source(ImageInfo(source=name, digest=digest, config=config), tuple(layers))


def _run(step: PlannedStep, root: Path, scratch: Path, node: Node, log: BuildLog) -> int:
    work = scratch / "work"
    write_private(work, {"step.sh": step.script, **hostsettings.files()})
    for path, member in step.copied_members():
        if member.isdir():
            (work / member.name).mkdir()
            (work / member.name).chmod(member.mode | 0o700)
        else:
            shutil.copy2(path, work / member.name, follow_symlinks=False)
    spec = ContainerSpec(
        name="build",
        root=str(root),
        command=("/bin/sh", f"{WORK_FOLDER}/step.sh"),
        scratch=str(scratch),
        mounts=(Mount(str(work), WORK_FOLDER),),
        building=True,
    )
    command = runtimes.RUNTIMES[node.runtime].command(spec, node)
    write_private(scratch, command.files)
    return log.run(command.argv, {**(os.environ if command.inherit_env else {}), **command.env})


def _save_changes(tree: Worktree, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    compressor = zstandard.ZstdCompressor(level=1, threads=-1, write_checksum=True)
    with atomic_file(path) as stream, compressor.stream_writer(stream, closefd=False) as packed:
        tree.write_changes(packed)
