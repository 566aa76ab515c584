"""The images and copies that jobs have left in this node's cache: their sizes, and keeping them under a limit."""

import contextlib
import json
import os
import shutil
import socket
import time
from collections import Counter
from pathlib import Path
from typing import Dict, Iterable, List, NamedTuple, Optional

from ..common import folders
from ..common.containers import DOCKER_IMAGE
from ..common.files import has_locks, remove_tree, unless_locked, write_file
from ..common.session import Session
from . import docker, images
from .images import Form

MOST_BYTES = 100 * 10**9  # by default, and at most this share of the disk:
MOST_SHARE = 0.25
MOST_VERSIONS = 12  # of one image. They take few bytes, but a quota on files would run out
_FRESH_SECONDS = 3600  # a worker renews its marks every few minutes, but not while its image is staged


class Size(NamedTuple):
    """Versions that were made from one another share most of their files, which count once for the family."""

    family: str
    shared: int
    own: int = 0


class Item:
    """What is kept or removed as one: an image in all its forms, or the copy of a folder."""

    def __init__(self, title: str, lock: Path, paths: Iterable[Path] = ()) -> None:
        self.title, self.lock, self.paths = title, lock, list(paths)
        self.docker_names: List[str] = []

    def last_used(self) -> float:
        return images.last_used(self.lock.name)

    def may_be_used_unseen(self) -> bool:
        """Whether it was used lately on a host whose lock would not show here."""
        seen = [socket.gethostname()] if has_locks(folders.cache()) else []
        marks = (each for each in images.use_marks(self.lock.name).glob("*") if each.name not in seen)
        with contextlib.suppress(FileNotFoundError):  # another host is removing it
            return any(time.time() < each.stat().st_mtime + _FRESH_SECONDS for each in marks)
        return True

    def is_ours(self) -> bool:
        """A Docker daemon also has other users' images. We know only the start of their digests, from their tags."""
        return len(self.lock.name) == 64

    def sizes(self) -> List[Size]:
        others = [Size(str(path), disk_usage(path)) for path in self.paths if path not in self._trees()]
        return [*map(_size_of, [*self.docker_names, *map(str, self._trees())]), *others]

    def _trees(self) -> List[Path]:
        return [path for path in self.paths if path.parent.name == "trees" and ".partial-" not in path.name]

    def remove(self) -> bool:
        """Call this with the lock held. Docker itself refuses to remove an image that a container uses."""
        refused = [name for name in self.docker_names if docker.docker("rmi", name) is None]
        if refused:
            return False
        notes = map(_note, [*self.docker_names, *map(str, self._trees())])
        for path in [*self.paths, *notes, images.use_marks(self.lock.name)]:
            _remove(path)
        return True


def copies() -> Path:
    return folders.cache() / "copies"


def items(with_docker: bool) -> List[Item]:
    cache = folders.cache()
    found: Dict[str, Item] = {}

    def image(digest: str) -> Item:
        return found.setdefault(digest[:32], Item(f"the staged image {digest[:12]}", images.use_lock(digest)))

    for folder in ("trees", "staged", "listings"):
        for path in cache.glob(f"{folder}/[!.]*"):
            if path.suffix != ".lock":
                image(path.name.partition(".")[0]).paths.append(path)
    for name in docker.names(images.DOCKER_REPOSITORY) if with_docker else []:
        start = name.partition(":")[2][:32]
        digest = next((lock.name for lock in images.use_lock(start).parent.glob(f"{start}*")), start)
        image(digest).docker_names.append(name)
    for path in copies().glob("*"):
        key = path.name.partition(".")[0]
        found.setdefault(key, Item(f"the copy of a folder, {key[:12]}", images.use_lock(key))).paths.append(path)
    return list(found.values())


def limit_or_default(limit: Optional[int]) -> int:
    folders.cache().mkdir(parents=True, exist_ok=True)
    default = min(MOST_BYTES, int(shutil.disk_usage(str(folders.cache())).total * MOST_SHARE))
    return default if limit is None else limit


def make_room(session: Session, coming: int, limit: Optional[int]) -> List[str]:
    """Remove what was used least recently, until this much more fits. Returns what went. What is in use stays."""
    with_docker = images.docker_mark().exists()  # a daemon that we have never used may be slow, or hang
    sizes = {item: item.sizes() for item in sorted(filter(Item.is_ours, items(with_docker)), key=Item.last_used)}
    room, removed = limit_or_default(limit) - coming, []
    for item in list(sizes):
        everything = [size for each in sizes.values() for size in each]
        versions = Counter(size.family for size in everything)
        if total(everything) > room or any(versions[size.family] >= MOST_VERSIONS for size in sizes[item]):
            with unless_locked(item.lock) as free:
                if free and not item.may_be_used_unseen() and item.remove():
                    removed.append(item.title)
                    del sizes[item]
    return removed


def total(sizes: List[Size]) -> int:
    return sum({each.family: each.shared for each in sizes}.values()) + sum(each.own for each in sizes)


def note_made_from(form: Form, digest: str, base: str, own: int) -> None:
    def root(digest: str) -> str:
        return images.docker_name(form, digest) if form.kind == DOCKER_IMAGE else str(images.tree_of(digest))

    write_file(_note(root(digest)), json.dumps(_size_of(root(base))._replace(own=own)).encode())


def _note(root: str) -> Path:
    """Where the size of a tree or a Docker image is noted. The name has the version of the format."""
    name = os.path.basename(root) if os.path.isabs(root) else root.partition(":")[2].replace("-", ".") + ".docker"
    return folders.cache() / "sizes" / f"{name}.v1"


def _size_of(root: str) -> Size:
    with contextlib.suppress(OSError, ValueError):
        return Size(*json.loads(_note(root).read_text()))
    size = Size(root, disk_usage(Path(root)) if os.path.isabs(root) else (docker.inspect(root) or {}).get("Size", 0))
    write_file(_note(root), json.dumps(size).encode())
    return size


def disk_usage(path: Path) -> int:
    inside = (os.path.join(parent, name) for parent, _, names in os.walk(str(path)) for name in names)
    size = 0
    for each in [str(path), *inside]:
        with contextlib.suppress(OSError):  # another job may be at work there
            size += os.lstat(each).st_blocks * 512
    return size


def _remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another host with the same home was first
        if path.is_dir():
            # Under its own name a half-removed tree would pass for a whole one.
            doomed = path.with_name(f"{path.name}.partial-{os.urandom(4).hex()}")
            path.rename(doomed)
            remove_tree(doomed)
        else:
            path.unlink()
