"""Mount points in an unpacked tree, which all of a user's workers on a node share."""

import contextlib
import os
from pathlib import Path
from typing import List, Sequence, Tuple

from ..common.files import is_within
from ..common.session import Session

_MOST_LINKS = 40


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


def make_for(root: str, mounts: Sequence[Tuple[str, str]]) -> None:
    """Make the mount points that a runtime will not, in the tree or in an outer mount. Outer mounts come first."""
    places = {"/": root}  # by their paths in the container

    def on_host(path: str) -> str:
        outer = max((each for each in places if is_within(path, each)), key=len)
        return os.path.join(places[outer], os.path.relpath(path, outer))

    for source, target in mounts:
        path, names, links = "/", target.split("/"), 0
        while names and links < _MOST_LINKS:  # a link is followed as the container would see it
            step = os.path.normpath(os.path.join(path, names.pop(0)))
            if os.path.islink(on_host(step)):
                link = os.readlink(on_host(step))
                path, names, links = "/" if link.startswith("/") else path, link.split("/") + names, links + 1
            else:
                path = step
        point = Path(on_host(path))
        with contextlib.suppress(OSError):  # the runtime then says what it lacks
            if not point.exists():
                point.parent.mkdir(parents=True, exist_ok=True)
                point.mkdir() if os.path.isdir(source) else point.touch()
        places[path] = source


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
