"""A rank's processes with their stacks, and the source line of each frame."""

import contextlib
import os
import time
from typing import Dict, List, Sequence, Tuple

from ..common import proc
from . import places
from .interpreter import Call
from .messages import Frame, Process
from .pythons import Pythons, Unreadable

_MOST_PROCESSES, _MOST_FRAMES, _MOST_SOURCE_BYTES, _LONGEST_LINE = 128, 200, 4 << 20, 300
_EDITED = "  # the file has changed since the rank started"


class Reader:
    """Reads each source file once, so it serves for one look."""

    def __init__(self, pythons: Pythons) -> None:
        self._pythons = pythons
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
            text = lines[call.line - 1].decode(errors="replace").strip() if 0 < call.line <= len(lines) else ""
            found.append(Frame(*call[:3], text[:_LONGEST_LINE] + _EDITED * (changed > started + 1)))
        return found

    def _file(self, pid: int, name: str) -> Tuple[List[bytes], float]:
        """Its lines, and when it was last written."""
        if name == "<string>":
            words = proc.read(pid, "cmdline").split(b"\0")
            return (words[words.index(b"-c") + 1].splitlines() if b"-c" in words[:-1] else []), 0
        if name not in self._files:
            self._files[name], path = ([], 0), os.path.join(f"/proc/{pid}/cwd", name)
            if os.path.isfile(path):
                with contextlib.suppress(OSError), open(path, "rb") as stream:
                    self._files[name] = stream.read(_MOST_SOURCE_BYTES).splitlines(), os.fstat(stream.fileno()).st_mtime
        return self._files[name]
