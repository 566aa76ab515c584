"""Telling hvdctr which checkpoints this process writes, so that it can see whether another writes the same."""

import contextlib
import os
import re
from typing import Any, Callable, Set

from .patching import KERAS, TENSORFLOW, Patches, methods, wrap
from .samples import tell

_MOST = 100
_LOCAL = re.compile(r"ext\d|xfs|btrfs|zfs|f2fs|tmpfs|overlay")


def _identity(path: str) -> str:
    """The same on two hosts only if they share the file: one path on their own disks is two files."""
    if "://" in path:
        return path
    folder, name = os.path.split(os.path.realpath(path))
    found = os.stat(folder)
    device = f"{os.major(found.st_dev)}:{os.minor(found.st_dev)}"
    with open("/proc/self/mountinfo", errors="replace") as mounts, open("/proc/sys/kernel/random/boot_id") as boot:
        kinds = [line.partition(" - ")[2].split()[0] for line in mounts if line.split()[2] == device]
        disk = f"{boot.read().strip()} {device}" if all(map(_LOCAL.fullmatch, kinds)) else "shared"
    return f"{disk} {found.st_ino} {os.path.basename(folder)}/{name}"


class Checkpoints:
    def __init__(self) -> None:
        self._told: Set[str] = set()

    def patches(self) -> Patches:
        in_one_file = self._saving(1, "filepath", r".*\.(h5|hdf5|keras)")  # Keras's other forms are TensorFlow's
        return {
            r"torch\.serialization": lambda module: wrap(module, "save", self._saving(1, "f")),
            TENSORFLOW + r"training\.saver": methods(save=self._saving(2, "save_path")),
            TENSORFLOW + r"(checkpoint\.checkpoint|training\.tracking\.util)": lambda module: wrap(
                module.TrackableSaver, "save", self._saving(1, "file_prefix")
            ),
            KERAS + r"(engine\.(training|network)|models\.model)": methods(save=in_one_file, save_weights=in_one_file),
            r"(tf_)?keras\.(src\.)?saving\.saving_api": lambda module: wrap(module, "save_model", in_one_file),
        }

    def _saving(self, position: int, keyword: str, pattern: str = ".+") -> Callable[..., Any]:
        def around(original: Any, *arguments: Any, **named: Any) -> Any:
            try:
                return original(*arguments, **named)
            finally:  # two ranks that collide may well fail
                self._note(arguments[position] if arguments[position:] else named.get(keyword), pattern)

        return around

    def _note(self, target: Any, pattern: str) -> None:
        with contextlib.suppress(OSError, TypeError, AttributeError, ValueError):  # a buffer, or a tensor
            path = os.fsdecode(target if isinstance(target, (str, bytes, os.PathLike)) else target.name)
            is_file = re.fullmatch(pattern, path) and not hasattr(target, "graph") and not path.startswith("/dev/null")
            if is_file and path not in self._told and len(self._told) < _MOST:
                self._told.add(path)
                tell(event="saved", path=path, file=_identity(path))
