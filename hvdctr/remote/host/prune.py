"""Emptying this machine's cache of all that nothing is using."""

import contextlib
import os
from pathlib import Path
from typing import List, NamedTuple

from ..common import folders
from ..common.files import remove_tree, unless_locked
from ..common.session import Session
from . import jobfolder
from .images import DOCKER_REPOSITORY, docker, use_lock
from .jobfolder import JobFolder

BUILD_REPOSITORY = "hvdctr-cache"
_BUILD_FOLDERS = ("layers", "steps", "bases", "builds")


class Results(NamedTuple):
    """What a job has left here, and nobody has collected."""

    path: str
    files: int
    bytes: int


class Pruned(NamedTuple):
    removed: List[str]
    in_use: List[str]
    bytes: int
    results: List[Results]  # kept, or with `force` removed


def build_lock() -> Path:
    """The lock that keeps `prune` off the caches. Every build and import holds it, shared."""
    return folders.cache() / "building.lock"


def prune(session: Session, dry_run: bool, force: bool) -> Pruned:
    cache = folders.cache()
    removed: List[str] = []
    kept: List[str] = []
    freed = 0
    groups = {"the layer and build caches": (build_lock(), [cache / name for name in _BUILD_FOLDERS])}
    for leftover in cache.glob("*.partial-*"):  # of a prune that was interrupted
        groups["the layer and build caches"][1].append(leftover)
    for path in [*cache.glob("trees/*"), *cache.glob("staged/*")]:
        digest = path.name.partition(".")[0]
        if digest and path.suffix != ".lock":
            groups.setdefault(f"the staged image {digest[:12]}", (use_lock(digest), []))[1].append(path)
    for what, (lock, paths) in groups.items():
        paths = [path for path in paths if path.exists()]
        if paths:
            with unless_locked(lock) as free:
                (removed if free else kept).append(what)
                freed += sum(_remove(path, dry_run) for path in paths) if free else 0
    with unless_locked(build_lock()) as free:
        for name in _docker_images([DOCKER_REPOSITORY, BUILD_REPOSITORY] if free else [DOCKER_REPOSITORY]):
            # Docker itself refuses to remove an image that a container uses.
            gone = dry_run or docker("rmi", name) is not None
            (removed if gone else kept).append(f"the Docker image {name}")
    results = _results(dry_run, force)
    return Pruned(removed, kept, freed + sum(each.bytes for each in results if force), results)


def _results(dry_run: bool, force: bool) -> List[Results]:
    """List the results of ended jobs. Only `force` touches their folders: some file systems cannot show one in use."""
    found = []
    for folder in (JobFolder(path) for path in sorted(jobfolder.parent().glob("*")) if path.is_dir()):
        with contextlib.suppress(FileNotFoundError):  # another host with the same home was first
            if folder.is_in_use():
                continue
            changes = folder.changes()
            if changes:
                sizes = [each.size or 0 for each, _ in changes if not each.is_folder]
                found.append(Results(str(folder.path), len(sizes), sum(sizes)))
            if force and not dry_run:
                folder.remove()
    return found


def _remove(path: Path, dry_run: bool) -> int:
    inside = (os.path.join(parent, name) for parent, _, names in os.walk(str(path)) for name in names)
    size = sum(os.lstat(each).st_blocks * 512 for each in [str(path), *inside])
    if not dry_run and path.is_dir():
        # Under its own name a half-removed tree would pass for a whole one.
        doomed = path.with_name(f"{path.name}.partial-{os.urandom(4).hex()}")
        path.rename(doomed)
        remove_tree(doomed)
    elif not dry_run:
        path.unlink()
    return size


def _docker_images(repositories: List[str]) -> List[str]:
    listed = (docker("images", "--format", "{{.Repository}}:{{.Tag}}") or "").split()
    return [name for name in listed if name.partition(":")[0] in repositories]
