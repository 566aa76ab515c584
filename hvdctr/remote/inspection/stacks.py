"""A rank's processes with their stacks, and the source line of each frame."""

import contextlib
import os
import threading
import time
from typing import Dict, List, Optional, Sequence, Tuple

from ..common import proc
from . import places
from .interpreter import Call
from .messages import Frame, Process
from .pythons import Pythons, Unreadable

_MOST_PROCESSES, _MOST_FRAMES, _MOST_SOURCE_BYTES, _LONGEST_LINE = 128, 200, 4 << 20, 300
_SOURCE_SECONDS = 2
_EDITED = "  # the file has changed since the rank started"


class Sources:
    """Source files. The file system that they are on may be the very thing that hangs."""

    def __init__(self) -> None:
        self._stuck: Optional[threading.Thread] = None

    def read(self, path: str) -> Tuple[List[bytes], float]:
        found: List[Tuple[List[bytes], float]] = [([], 0)]

        def load() -> None:
            with contextlib.suppress(OSError, ValueError):
                if os.path.isfile(path):
                    with open(path, "rb") as stream:
                        found.append((stream.read(_MOST_SOURCE_BYTES).splitlines(), os.path.getmtime(path)))

        if not (self._stuck and self._stuck.is_alive()):
            reader = threading.Thread(target=load, daemon=True)
            reader.start()
            reader.join(_SOURCE_SECONDS)
            self._stuck = reader if reader.is_alive() else self._stuck
        return found[-1]


class Reader:
    """Reads each source file once, so it serves for one look."""

    def __init__(self, pythons: Pythons, sources: Sources) -> None:
        self._pythons, self._sources = pythons, sources
        self._files: Dict[str, Tuple[List[bytes], float]] = {}

    def processes(self, pids: Sequence[int]) -> List[Process]:
        found = (self.process(pid, all_threads=True) for pid in pids[:_MOST_PROCESSES])
        return [each for each in found if each.state != "ended"]

    def process(self, pid: int, all_threads: bool) -> Process:
        status = proc.status(pid)
        try:
            stacks = self._pythons.stacks(pid, all_threads)
        except Unreadable as problem:
            return Process(pid, status.name, status.state, problem=str(problem))
        started = time.time() - time.clock_gettime(7) + status.started  # CLOCK_BOOTTIME, which Python 3.6 lacks
        threads = [self._frames(pid, started, each[-_MOST_FRAMES:]) for each in stacks]
        return Process(pid, status.name, status.state, threads)

    def _frames(self, pid: int, started: float, calls: List[Call]) -> List[Frame]:
        found, users = [], places.users(calls)
        for call in calls:
            lines, changed = ([], 0) if call.file.startswith("<") and call not in users else self._file(pid, call.file)
            text = os.fsdecode(lines[call.line - 1].strip()) if 0 < call.line <= len(lines) else ""
            found.append(Frame(*call[:3], text[:_LONGEST_LINE] + _EDITED * (changed > started + 1)))
        return found

    def _file(self, pid: int, name: str) -> Tuple[List[bytes], float]:
        """Its lines, and when it was last written."""
        if name == "<string>":
            words = proc.read(pid, "cmdline").split(b"\0")
            return (words[words.index(b"-c") + 1].splitlines() if b"-c" in words[:-1] else []), 0
        if name not in self._files:
            self._files[name] = self._sources.read(os.path.join(f"/proc/{pid}/cwd", name))
        return self._files[name]
