"""Getting an image onto this node, in the form that its runtime needs. Everything is named by the file's digest."""

import contextlib
import hashlib
import os
import socket
import tempfile
from pathlib import Path
from typing import Callable, NamedTuple, Optional

from ..common import folders
from ..common.containers import DOCKER_IMAGE
from ..common.files import locked, remove_tree, write_file
from ..common.session import Holdings, Session
from ..squashfs import listing, unpack
from ..squashfs.decompress import decompressor
from ..squashfs.reader import Image
from . import docker, sharing

DOCKER_REPOSITORY = "hvdctr-staged"


class Form(NamedTuple):
    kind: str  # TREE or DOCKER_IMAGE
    owned: bool = False  # a Docker image's files are to be the user's

    @property
    def owner(self) -> Optional[int]:
        return os.getuid() if self.owned else None


class Staged(NamedTuple):
    root: Optional[str]  # what the runtime starts from, if the host has that
    file: Optional[str]  # the squashfs file, if it has that
    is_listed: bool  # it has the image's listing, or no use for one


def digest_of(path: str) -> str:
    """A file's SHA-256, remembered for as long as the file is unchanged."""
    with open(path, "rb") as stream:
        found = os.fstat(stream.fileno())
        key = repr((os.path.realpath(path), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
        memo = folders.cache() / "digests" / hashlib.sha256(os.fsencode(key)).hexdigest()
        with contextlib.suppress(FileNotFoundError):
            known = memo.read_text()
            if len(known) == 64:
                return known
        digest = hashlib.sha256()
        for chunk in iter(lambda: stream.read(1 << 20), b""):
            digest.update(chunk)
    write_file(memo, digest.hexdigest().encode())
    return digest.hexdigest()


def use_lock(digest: str) -> Path:
    """The lock that keeps an image or a copy in the cache. Staging and running workers hold it, shared."""
    return folders.cache() / "users" / digest


def hold(session: Session, digest: str) -> None:
    """Keep an image or a copy in the cache for as long as this connection or its worker lasts."""
    session.kept(Holdings).locks.append(session.cleanup.enter_context(locked(use_lock(digest), shared=True)))
    for path in (use_lock(digest), use_marks(digest) / socket.gethostname()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        session.kept(Holdings).marks.append(str(path))


def use_marks(digest: str) -> Path:
    """A folder with a file for each host that uses it, kept fresh. Locks do not always reach across hosts."""
    return folders.cache() / "used-on" / digest


def last_used(digest: str) -> float:
    with contextlib.suppress(OSError):
        return use_lock(digest).stat().st_mtime
    return 0


def listings() -> Path:
    return folders.cache() / "listings"


def look(session: Session, form: Form, digest: str, compression: str, docker_id: Optional[str]) -> Staged:
    """What this host has of an image."""
    hold(session, digest)
    if form.kind == DOCKER_IMAGE:
        names = (docker_name(form, digest), None if form.owned else docker_id)
        root = next((name for name in names if name and docker.inspect(name)), None)
    else:
        root = str(tree_of(digest)) if tree_of(digest).is_dir() else None
    if not root:
        decompressor(compression)  # refuse now, and not after the file has come
    copy = sharing.copy_path(file_name(digest))
    is_listed = listing.path_in(listings(), digest).exists() or bool(root and root == docker_id)
    return Staged(root, str(copy) if copy.exists() else None, is_listed)


def sees(session: Session, path: str, size: int, digest: str) -> Optional[str]:
    """If a shared file system shows the controller's file here, a path to it that a later build cannot replace."""
    if not os.access(path, os.R_OK):
        return None
    fd = os.open(path, os.O_RDONLY)
    session.cleanup.callback(os.close, fd)
    held = f"/proc/self/fd/{fd}"
    return held if os.path.getsize(held) == size and digest_of(held) == digest else None


def file_name(digest: str) -> str:
    return f"{digest}.sqsh"


def docker_name(form: Form, digest: str) -> str:
    return f"{DOCKER_REPOSITORY}:{digest[:32]}" + (f"-{os.getuid()}" if form.owned else "")


def tree_of(digest: str) -> Path:
    """Where an image is unpacked. Each NVIDIA driver has its own tree, since enroot's hook links libcuda in it."""
    with contextlib.suppress(OSError):
        digest += "." + Path("/sys/module/nvidia/version").read_text().strip()
    return folders.cache() / "trees" / digest


def install(session: Session, form: Form, digest: str, path: str, called: str = "the image") -> str:
    """Load the image into Docker or unpack it, unless that is done. Returns its name there, or its folder."""

    def load(name: str) -> None:
        session.send(None, f"loading {called} into Docker".encode())
        docker.import_image(image, name, session.check, form.owner)

    def fill(folder: Path) -> None:
        session.send(None, f"unpacking {called}".encode())
        unpack.to_tree(image, folder, session.check)

    with Image(path) as image:
        return make_in_docker(form, digest, load) if form.kind == DOCKER_IMAGE else make_tree(digest, fill)


def docker_mark() -> Path:
    """A file that shows that images have been loaded into Docker."""
    return folders.cache() / "in-docker"


def make_in_docker(form: Form, digest: str, load: Callable[[str], None]) -> str:
    docker_mark().touch()
    name = docker_name(form, digest)
    with locked(folders.run() / "locks" / digest):
        if not docker.inspect(name):
            load(name)
    return name


def make_tree(digest: str, fill: Callable[[Path], None]) -> str:
    """Have an empty folder filled, which then becomes the image's tree; unless there is that."""
    tree = tree_of(digest)
    with locked(tree.with_name(f"{tree.name}.lock")):
        if not tree.is_dir():
            for leftover in tree.parent.glob(f"{tree.name}.partial-*"):
                remove_tree(leftover)
            partial = Path(tempfile.mkdtemp(prefix=f"{tree.name}.partial-", dir=str(tree.parent)))
            tree.parent.chmod(0o700)  # the trees hold set-user-id programs that are now this user's
            try:
                fill(partial)
                partial.rename(tree)
            finally:
                remove_tree(partial)
    return str(tree)
