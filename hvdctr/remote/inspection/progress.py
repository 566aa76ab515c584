"""Whether a process has made progress between two looks.

Its use of a processor alone does not tell: a rank spins while it waits for a GPU or in MPI, and Horovod's own thread
never rests. Nor does its line: a healthy loop is nearly always found in its slowest call.
"""

import contextlib
import time
from typing import Dict, List, NamedTuple, Optional

from ..common import proc
from . import places
from .interpreter import Call
from .pythons import Pythons, Unreadable

_BUSY_SHARE = 0.05  # of a processor
_FRESH_PAGES_A_SECOND = 100
_MANY_NAPS, _SHORT_RUN_SECONDS = 20, 0.001
_BULK_BYTES, _BULK_BYTES_A_CALL = 1 << 14, 1 << 10  # more than ranks exchange in order to ask what is ready


class _Reading(NamedTuple):
    at: float
    stack: List[Call]
    status: proc.Status
    main_seconds: float  # of the main thread's processor time
    io: Dict[str, int]


class _Thread(NamedTuple):
    seconds: float = 0  # of processor time
    naps: int = 0  # how often it has given the processor up


class Progress:
    """Of one process."""

    def __init__(self, pid: int, pythons: Pythons) -> None:
        self._pid, self._pythons = pid, pythons
        self._last: Optional[_Reading] = None
        self._threads: Dict[int, _Thread] = {}

    @property
    def has_stack(self) -> bool:
        return bool(self._last and self._last.stack)

    def has_moved(self) -> bool:
        """Since the last call."""
        before, now = self._last, self._read()
        self._last = now
        if not before or places.is_in_debugger(now.stack):
            return True
        seconds = now.at - before.at
        return (
            places.above_polling(now.stack) != places.above_polling(before.stack)
            or now.status.faults - before.status.faults > _FRESH_PAGES_A_SECOND * max(seconds, 1)
            or _is_bulk({name: count - before.io.get(name, 0) for name, count in now.io.items()})
            or self._computing_seconds(before, now) > max(_BUSY_SHARE * seconds, 0.025)
        )

    def _read(self) -> _Reading:
        pid, stack = self._pid, []
        with contextlib.suppress(Unreadable, IndexError):
            stack = self._pythons.stacks(pid)[0]
        return _Reading(
            time.monotonic(), stack, proc.status(pid), proc.status(pid, pid).cpu_seconds, proc.counts(pid, "io")
        )

    def _computing_seconds(self, before: _Reading, now: _Reading) -> float:
        """The processor time that cannot have been spent on waiting."""
        total, main = now.status.cpu_seconds - before.status.cpu_seconds, now.main_seconds - before.main_seconds
        if not total or not now.stack:
            return total
        if proc.has_opened_a_gpu(self._pid):
            return 0
        has_horovod = proc.maps(self._pid, rb"/horovod/\S*mpi_lib")
        others = self._beside_horovod() if has_horovod else total - main
        is_waiting = places.above_polling(now.stack) != now.stack or "/horovod/" in now.stack[-1].file
        spins = is_waiting or (not has_horovod and proc.maps(self._pid, rb"/mpi4py/"))
        return others + (0 if spins else main)

    def _beside_horovod(self) -> float:
        """The time of the threads other than the main one and Horovod's.

        Its own wakes each millisecond, and under Gloo so does a second. If none does, it spins, and is the busiest.
        """
        before, pid = self._threads, self._pid
        self._threads = {each: _thread(pid, each) for each in proc.threads(pid) if each != pid}
        pairs = ((now, before.get(each, _Thread())) for each, now in self._threads.items())
        used = sorted((_Thread(now.seconds - then.seconds, now.naps - then.naps) for now, then in pairs), reverse=True)
        restless = [each for each in used if each.naps > max(_MANY_NAPS, each.seconds / _SHORT_RUN_SECONDS)]
        return sum(each.seconds for each in used) - sum(each.seconds for each in restless[:2] or used[:1])


def _thread(pid: int, thread: int) -> _Thread:
    naps = proc.counts(pid, f"task/{thread}/status").get("voluntary_ctxt_switches", 0)
    return _Thread(proc.status(pid, thread).cpu_seconds, naps)


def _is_bulk(io: Dict[str, int]) -> bool:
    size, calls = io.get("rchar", 0) + io.get("wchar", 0), io.get("syscr", 0) + io.get("syscw", 0)
    return size > max(_BULK_BYTES, _BULK_BYTES_A_CALL * calls)
