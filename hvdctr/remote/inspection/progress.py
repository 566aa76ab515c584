"""Whether a rank has made progress between two looks.

Its use of a processor alone does not tell: a rank spins while it waits for a GPU or in MPI, and Horovod's own thread
never rests. Nor does its line: a healthy loop is nearly always found in its slowest call.
"""

import contextlib
import time
from typing import Dict, List, NamedTuple, Optional, Sequence, Set

from ..common import proc
from . import places
from .interpreter import Call
from .pythons import Pythons, Unreadable

_BUSY_SHARE, _BUSY_SECONDS = 0.05, 0.025  # of a processor; the kernel counts in hundredths of a second
_FRESH_PAGES_A_SECOND = 100
_MANY_NAPS, _SHORT_RUN_SECONDS = 20, 0.001
_BULK_BYTES, _BULK_BYTES_A_CALL = 1 << 14, 1 << 10  # more than ranks exchange in order to ask what is ready


class _Counts(NamedTuple):
    """Of one thread."""

    seconds: float = 0  # of processor time
    naps: float = 0  # how often it has given the processor up
    faults: float = 0
    io_bytes: float = 0
    io_calls: float = 0

    def since(self, before: "_Counts") -> "_Counts":
        return _Counts(*(now - then for now, then in zip(self, before)))


def _counts(pid: int, thread: int) -> _Counts:
    status, io = proc.status(pid, thread), proc.counts(pid, f"task/{thread}/io")
    naps = proc.counts(pid, f"task/{thread}/status").get("voluntary_ctxt_switches", 0)
    size, calls = (sum(io.get(name, 0) for name in names) for names in (("rchar", "wchar"), ("syscr", "syscw")))
    return _Counts(status.cpu_seconds, naps, status.faults, size, calls)


class Progress:
    """Of one process."""

    def __init__(self, pid: int, pythons: Pythons) -> None:
        self._pid, self._pythons = pid, pythons
        self.stack: List[Call] = []  # of its main thread
        self._position: Optional[List[List[Call]]] = None
        self._threads: Dict[int, _Counts] = {}
        self._counted_at = 0.0

    def has_moved(self) -> bool:
        """Since the last call. Its threads, which may be hundreds, are looked at only if its Python seems still."""
        before, self._position = self._position, self._read_position()
        return self._position != before or places.is_in_debugger(self.stack) or self._have_threads_worked()

    def may_wait_for_children(self) -> bool:
        """If not, what they do is beside the point, as with a child that uploads metrics."""
        if not self.stack or places.is_polling(self.stack):
            return True
        is_held = proc.status(self._pid).state == "stopped" or b"futex" in proc.read(self._pid, "wchan")
        return not is_held and not places.is_in_collective(self.stack)

    def _read_position(self) -> List[List[Call]]:
        """The main thread's stack; and if that only waits for other threads, those that are in the user's code."""
        self.stack, others = [], []
        with contextlib.suppress(Unreadable, IndexError):
            self.stack = self._pythons.stacks(self._pid)[0]
            if places.is_joining(self.stack):
                others = list(filter(places.users, self._pythons.stacks(self._pid, all_threads=True)[1:]))
        return list(map(places.above_polling, [self.stack, *others]))

    def _have_threads_worked(self) -> bool:
        pid, before, seconds = self._pid, self._threads, time.monotonic() - self._counted_at
        self._threads, self._counted_at = {each: _counts(pid, each) for each in proc.threads(pid)}, time.monotonic()
        if not before:
            return bool(self._threads)
        used = {each: now.since(before.get(each, _Counts())) for each, now in self._threads.items()}
        if any(each.io_bytes > max(_BULK_BYTES, _BULK_BYTES_A_CALL * each.io_calls) for each in used.values()):
            return True
        main, busy = used.pop(pid, _Counts()), max(_BUSY_SHARE * seconds, _BUSY_SECONDS)
        if not self.stack:
            return main.seconds + sum(each.seconds for each in used.values()) > busy
        waits = places.is_polling(self.stack) or places.is_in_horovod(self.stack)
        if not waits and main.faults > _FRESH_PAGES_A_SECOND * max(seconds, 1):
            return True
        if not waits and main.naps and main.seconds < seconds / 2 and not places.is_in_collective(self.stack):
            return True  # its call has returned, and been made again
        return self._computing_seconds(main, list(used.values()), waits) > busy

    def _computing_seconds(self, main: _Counts, others: List[_Counts], main_waits: bool) -> float:
        """The processor time that cannot have been spent on waiting."""
        if not any(each.seconds for each in (main, *others)) or proc.has_opened_a_gpu(self._pid):
            return 0
        has_horovod = proc.maps(self._pid, rb"/horovod/\S*mpi_lib")
        spins = main_waits or (not has_horovod and proc.maps(self._pid, rb"/mpi4py/"))
        idle = [*(_horovods(others) if has_horovod else []), *([main] if spins else [])]
        return sum(each.seconds for each in (main, *others)) - sum(each.seconds for each in idle)


def _horovods(threads: Sequence[_Counts]) -> List[_Counts]:
    """Its thread wakes each millisecond, and under Gloo so does a second. Or it spins, and is the busiest."""
    ranked = sorted(threads, reverse=True)
    return [each for each in ranked if each.naps > max(_MANY_NAPS, each.seconds / _SHORT_RUN_SECONDS)][:2] or ranked[:1]


class RankProgress:
    def __init__(self, pythons: Pythons) -> None:
        self._pythons = pythons
        self._processes: Dict[int, Progress] = {}
        self.moved_at = time.monotonic()

    @property
    def has_python(self) -> bool:
        return any(each.stack for each in self._processes.values())

    def look(self, pids: List[int]) -> None:
        """`pids` has each process before its children."""
        self._processes = {pid: self._processes.get(pid) or Progress(pid, self._pythons) for pid in pids}
        unconcerned: Set[int] = set()  # with what their children do
        for pid, process in self._processes.items():
            if proc.status(pid).parent in unconcerned:
                unconcerned.add(pid)
            elif process.has_moved():
                self.moved_at = time.monotonic()
            elif not process.may_wait_for_children():
                unconcerned.add(pid)
