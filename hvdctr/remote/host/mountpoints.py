"""Mount points in an unpacked tree, which all of a user's workers on a node share."""

import contextlib
import os
from pathlib import Path
from typing import List, Tuple

from ..common.files import is_within
from ..common.session import Session


def make(session: Session, paths: List[str]) -> None:
    """Make mount points. They are never removed, which would take the mount from another job that has it too."""
    for path in paths:
        os.makedirs(path, exist_ok=True)


def clear_the_way(tree: str, mounts: List[Tuple[str, str]]) -> None:
    """Undo what earlier workers left in the way of these mounts, each a source and a target.

    enroot makes its mount points with mode 0, so nothing below one could be reached. And a point that was made for a
    file cannot take a folder, nor the other way round.
    """
    for source, target in mounts:
        path = Path(tree)
        with contextlib.suppress(OSError):
            for name in Path(target).parts[1:]:
                path /= name
                if path.is_symlink():  # from out here, it may lead anywhere
                    break
                if path.is_dir() and not path.stat().st_mode & 0o700:
                    path.chmod(0o755)
            else:
                if path.is_dir() and os.path.isfile(source):
                    path.rmdir()
                elif path.is_file() and os.path.isdir(source) and not path.stat().st_size:
                    path.unlink()


def is_usable(folder: str, named: bool) -> bool:
    """Whether a job may run in a folder: one that the user named, or else the controller's current one.

    In a worker, a folder of that name may also be the container's private /tmp, or an earlier worker's mount point.
    """
    mounts = os.environ.get("HVDCTR_MOUNTS")
    if not os.path.isdir(folder):
        return False
    if mounts is None or is_within(folder, *filter(None, mounts.split("\n"))):
        return True
    return named and (os.access(folder, os.W_OK) or (os.access(folder, os.R_OK) and bool(os.listdir(folder))))
