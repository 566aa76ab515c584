"""A job's folder, to and from a node: --sync and --collect. Both ends use this."""

import hashlib
import os
import stat
import tempfile
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional

from ..common import folders
from ..common.errors import HvdctrError
from ..common.files import remove_tree, require_space
from ..common.session import Session

CHUNK = 1 << 20


def describe(root: Path, name: str) -> Optional[Dict[str, Any]]:
    """A file, a folder or a symbolic link; None for anything else."""
    found = (root / name).lstat()
    if stat.S_ISLNK(found.st_mode):
        return {"name": name, "target": os.readlink(str(root / name))}
    if stat.S_ISREG(found.st_mode):
        return {"name": name, "mode": found.st_mode & 0o777, "size": found.st_size, "mtime": found.st_mtime}
    return {"name": name} if stat.S_ISDIR(found.st_mode) else None


def walk(root: Path, name: str) -> Iterator[str]:
    """A path and all below it. Links are not followed."""
    pending = [name]
    while pending:
        name = pending.pop()
        yield name
        if (root / name).is_dir() and not (root / name).is_symlink():
            pending += [os.path.normpath(f"{name}/{child}") for child in sorted(os.listdir(str(root / name)))[::-1]]


def chunks(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while size:
            chunk = stream.read(min(size, CHUNK))
            if not chunk:
                raise HvdctrError(f"{path} shrank while it was being copied", "try again once nothing writes to it")
            size -= len(chunk)
            yield chunk


def content_digest(path: Path) -> str:
    digest = hashlib.sha256()
    for chunk in chunks(path, path.stat().st_size):
        digest.update(chunk)
    return digest.hexdigest()


def receive_folder(session: Session, entries: List[Dict[str, Any]]) -> str:
    """Make a private copy that lasts as long as the connection. The files' chunks are uploaded in their order."""
    parent = folders.cache() / "jobs"
    parent.mkdir(parents=True, exist_ok=True)
    require_space(parent, sum(entry.get("size", 0) for entry in entries), "the copy of your folder")
    root = Path(tempfile.mkdtemp(dir=str(parent)))
    session.cleanup.callback(remove_tree, root)
    session.state.setdefault("copies", []).append(str(root))  # for the worker's reaper, should we be killed
    incoming = session.upload()
    for entry in entries:
        path = root / entry["name"]
        path.parent.mkdir(parents=True, exist_ok=True)
        if "target" in entry:
            path.symlink_to(entry["target"])
        elif "size" in entry:
            with path.open("xb") as stream:
                while stream.tell() < entry["size"]:
                    stream.write(next(incoming))
            path.chmod(entry["mode"])
            os.utime(str(path), (entry["mtime"], entry["mtime"]))
        else:
            path.mkdir(exist_ok=True)
    for _ in incoming:  # up to the mark of its end
        pass
    return str(root)


def list_files(session: Session, root: str, paths: List[str]) -> List[Dict[str, Any]]:
    """The plain files at and below these paths, each with its digest."""
    base = Path(root)
    names = dict.fromkeys(name for path in paths if (base / path).exists() for name in walk(base, path))
    entries = (describe(base, name) for name in names)
    return [dict(each, digest=content_digest(base / each["name"])) for each in entries if each and "size" in each]


def send_file(session: Session, path: str, size: int) -> None:
    for chunk in chunks(Path(path), size):
        session.emit("data", chunk)
