"""Emptying this machine's cache of all that nothing is using."""

import contextlib
import os
from pathlib import Path
from typing import List, NamedTuple

from ..common import folders
from ..common.files import unless_locked
from ..common.session import Session
from . import docker, images, jobfolder, stock
from .jobfolder import JobFolder

BUILD_REPOSITORY = "hvdctr-cache"
_BUILD_FOLDERS = ("layers", "steps", "bases", "builds", "listed", "packages", "pip")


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
    sizes: List[stock.Size] = []
    interrupted = cache.glob("*.partial-*")  # an earlier prune's
    builds = stock.Item(
        "the layer and build caches", build_lock(), [*map(cache.joinpath, _BUILD_FOLDERS), *interrupted]
    )
    downloads = stock.Item("what jobs have downloaded", images.use_lock(jobfolder.DOWNLOADED), [jobfolder.downloads()])
    for item in (builds, downloads, *stock.items(with_docker=True)):
        item.paths = [path for path in item.paths if path.exists()]
        if item.paths or item.docker_names:
            with unless_locked(item.lock) as free:
                size = [each for each in item.sizes() if os.path.isabs(each.family)] if free else []
                gone = free and (dry_run or item.remove())
            titles = [item.title] * bool(item.paths) + [f"the Docker image {name}" for name in item.docker_names]
            (removed if gone else kept).extend(titles)
            sizes += size if gone else []
    with unless_locked(build_lock()) as free:
        for name in docker.names(BUILD_REPOSITORY) if free else []:
            gone = dry_run or docker.docker("rmi", name) is not None
            (removed if gone else kept).append(f"the Docker image {name}")
    results = _results(dry_run, force)
    return Pruned(removed, kept, stock.total(sizes) + sum(each.bytes for each in results if force), results)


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
