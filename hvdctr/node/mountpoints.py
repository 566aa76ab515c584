"""Mount points in an unpacked tree, which all of a user's workers on a node share."""

import contextlib
import os
from pathlib import Path
from typing import List


def clear_the_way(tree: str, mounts: List[List[str]]) -> None:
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


def is_mounted(folder: str) -> bool:
    """Whether a folder lies on a mount of its own, and so is no mere leftover in the tree."""

    def mount_of(path: str) -> str:
        fd = os.open(path, os.O_PATH)
        try:
            with open(f"/proc/self/fdinfo/{fd}") as stream:
                return next((line for line in stream if line.startswith("mnt_id")), path)
        finally:
            os.close(fd)

    return mount_of(folder) != mount_of("/")
