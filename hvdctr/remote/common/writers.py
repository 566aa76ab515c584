"""Finding the files that this user's processes have open for writing, in containers too."""

import contextlib
import os
import re
import stat
from typing import Set, Tuple

_WRITABLE_MAPPING = re.compile(r"(?m)^\S+ .w.s \S+ \S+ (\d+) .*/(.+)$")


class Writers:
    """A snapshot of /proc. A file is known by its inode and the last part of its name, which all mounts agree on."""

    def __init__(self) -> None:
        self._open: Set[Tuple[int, str]] = set()
        for process in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):  # it has ended, or is another user's
                self._add(f"/proc/{process}")

    def _add(self, process: str) -> None:
        for link in (f"{process}/fd/{fd}" for fd in os.listdir(f"{process}/fd")):
            with contextlib.suppress(OSError):
                if os.lstat(link).st_mode & stat.S_IWUSR:
                    self._open.add((os.stat(link).st_ino, os.path.basename(os.readlink(link))))
        with open(f"{process}/maps", "rb") as stream:  # a mapping outlives its descriptor
            self._open.update(
                (int(inode), name) for inode, name in _WRITABLE_MAPPING.findall(os.fsdecode(stream.read()))
            )

    def have_open(self, inode: int, path: str) -> bool:
        return (inode, os.path.basename(path)) in self._open
