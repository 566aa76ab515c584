"""Getting an image onto this node, in the form that its runtime needs. Everything is named by the file's digest."""

import contextlib
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Callable, NamedTuple, Optional

from ..common import folders
from ..common.containers import DOCKER_IMAGE
from ..common.errors import HvdctrError
from ..common.facts import find_program
from ..common.files import locked, remove_tree, write_file
from ..common.session import Holdings, Session
from ..squashfs import unpack
from ..squashfs.decompress import decompressor
from ..squashfs.reader import Image
from .sharing import copy_path

DOCKER_REPOSITORY = "hvdctr-staged"


class Form(NamedTuple):
    kind: str  # TREE or DOCKER_IMAGE
    owned: bool = False  # a Docker image's files are to be the user's


class Staged(NamedTuple):
    root: Optional[str]  # what the runtime starts from, if the host has that
    file: Optional[str]  # the squashfs file, if it has that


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
    """The lock that keeps `prune` off an image. Staging and running workers hold it, shared."""
    return folders.cache() / "users" / digest


def look(
    session: Session, form: Form, digest: str, path: str, size: int, compression: str, docker_id: Optional[str]
) -> Staged:
    """What this host has of an image. `path` is the controller's file, which a shared file system would show here."""
    session.kept(Holdings).locks.append(session.cleanup.enter_context(locked(use_lock(digest), shared=True)))
    if form.kind == DOCKER_IMAGE:
        names = (_docker_name(form, digest), None if form.owned else docker_id)
        root = next((name for name in names if name and _docker_has(name)), None)
    else:
        root = str(_tree(digest)) if _tree(digest).is_dir() else None
    if not root:
        decompressor(compression)  # refuse now, and not after the file has come
    if copy_path(digest).exists():
        return Staged(root, str(copy_path(digest)))
    shared = not root and os.access(path, os.R_OK) and os.path.getsize(path) == size and digest_of(path) == digest
    return Staged(root, path if shared else None)


def _docker_name(form: Form, digest: str) -> str:
    return f"{DOCKER_REPOSITORY}:{digest[:32]}" + (f"-{os.getuid()}" if form.owned else "")


def _tree(digest: str) -> Path:
    """Where an image is unpacked. Each NVIDIA driver has its own tree, since enroot's hook links libcuda in it."""
    with contextlib.suppress(OSError):
        digest += "." + Path("/sys/module/nvidia/version").read_text().strip()
    return folders.cache() / "trees" / digest


def install(session: Session, form: Form, digest: str, path: str) -> str:
    """Load the image into Docker or unpack it, unless that is done. Returns its name there, or its folder."""
    if form.kind == DOCKER_IMAGE:
        name = _docker_name(form, digest)
        with locked(folders.run() / "locks" / digest), Image(path) as image:
            if not _docker_has(name):
                session.send(None, b"loading the image into Docker")
                docker_import(image, name, session.check, os.getuid() if form.owned else None)
        return name
    tree = _tree(digest)
    with locked(tree.with_name(f"{tree.name}.lock")), Image(path) as image:
        if not tree.is_dir():
            session.send(None, b"unpacking the image")
            _unpack(session, image, tree)
    return str(tree)


def _unpack(session: Session, image: Image, tree: Path) -> None:
    for leftover in tree.parent.glob(f"{tree.name}.partial-*"):
        remove_tree(leftover)
    partial = Path(tempfile.mkdtemp(prefix=f"{tree.name}.partial-", dir=str(tree.parent)))
    tree.parent.chmod(0o700)  # the trees hold set-user-id programs that are now this user's
    try:
        unpack.to_tree(image, partial, session.check)
        partial.rename(tree)
    finally:
        remove_tree(partial)


def docker(*arguments: str) -> Optional[str]:
    """The output of a docker command; None if it fails, or if there is no Docker."""
    program = find_program("docker")
    done = program and subprocess.run([program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    return done.stdout.decode() if done and done.returncode == 0 else None


def _docker_has(name: str) -> bool:
    return docker("image", "inspect", "--format", "{{.Id}}", name) is not None


def docker_import(
    image: Image, name: str, check: Callable[[], None] = lambda: None, owner: Optional[int] = None
) -> None:
    with tempfile.TemporaryFile() as said:
        command = [find_program("docker") or "docker", "import", "-", name]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=said, stderr=said, bufsize=1 << 20)
        assert process.stdin
        try:
            for count, piece in enumerate(unpack.to_tar(image, owner)):
                process.stdin.write(piece)
                if count % 256 == 0:
                    check()
        except BrokenPipeError:
            pass
        except BaseException:
            process.kill()  # before its input ends, or it would take half an image for a whole one
            raise
        finally:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
            process.wait()
        if process.returncode:
            said.seek(0)
            raise HvdctrError(
                "Docker could not load the image",
                "see that its data folder has room (`docker system df`)",
                detail=os.fsdecode(said.read()).strip(),
            )
