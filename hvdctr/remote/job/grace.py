"""Signalling this worker's ranks, and giving them time to save before they end.

A rank is all that runs below its shell (see rank_script.py). A signal goes to the program that is to handle it, and not
to its helpers: PyTorch raises an error in the middle of a save if a data loader's process dies.
"""

import signal
import time
from typing import Callable, Dict, Iterable, List, Set

from ..common import proc, reaper

DEFAULT_SECONDS = 10
_SHELLS = ("sh", "ash", "bash", "dash", "ksh", "zsh")
_OPEN_MPI = ("mpirun", "orted", "prted", "prterun", "prte")

Family = Dict[int, List[int]]  # the children of each process


def _is_shell(pid: int) -> bool:
    """By its program, since a script's process is named after the script."""
    return proc.program(pid).rpartition("/")[2] in _SHELLS or proc.status(pid).name in _SHELLS


def _through_shells(pids: Iterable[int], family: Family) -> List[int]:
    """These processes, and the programs that those which are shells have started. A shell passes no signal on."""
    found = list(pids)
    for pid in found:
        found += family.get(pid, []) if _is_shell(pid) else []
    return found


def _receivers(pids: Iterable[int], family: Family, number: int) -> List[int]:
    """The programs with a handler for this signal, or all if none has one; and the shells above them."""
    found = _through_shells(pids, family)
    shells = list(filter(_is_shell, found))
    handling = [pid for pid in found if pid not in shells and proc.catches(pid, number)]
    return shells + handling if handling else found


def pass_on(shells: Iterable[int], number: int) -> None:
    """Send the ranks a signal that is not meant to end them, and so only to the processes that handle it."""
    family = reaper.children_by_parent()
    for shell in shells:
        found = _through_shells(family.get(shell, []), family)
        reaper.signal_all([pid for pid in found if proc.catches(pid, number)], number)


class _Rank:
    def __init__(self, shell: int) -> None:
        self._shell = shell
        self._members: Dict[int, str] = {}  # the identity of each process, which stays ours once its parent has gone
        self._told: Set[int] = set()
        reaper.signal_all([shell], signal.SIGTERM)  # which notes that its rank was asked to end

    def live(self, family: Family) -> List[int]:
        known = [pid for pid, name in self._members.items() if reaper.live_pid(name)]
        unvisited = {pid: list(children) for pid, children in family.items()}
        pids = known + [pid for root in (self._shell, *known) for pid in reaper.descendants(root, unvisited)]
        named = ((pid, reaper.identity(pid)) for pid in pids)
        self._members = {pid: name for pid, name in named if name}
        return list(self._members)

    def tell(self, live: List[int], family: Family) -> None:
        """Send SIGTERM to the rank's program; and once that has gone, to what it has left."""
        if self._told.isdisjoint(live):
            children = {child for pid in live for child in family.get(pid, [])}
            receivers = _receivers((pid for pid in live if pid not in children), family, signal.SIGTERM)
            self._told.update(receivers)
            reaper.signal_all(receivers, signal.SIGTERM)
            reaper.signal_all([self._shell, *live], signal.SIGCONT)


class Grace:
    """The time from the ranks' SIGTERM until they are killed. It begins with the first `is_over`."""

    def __init__(self, shells: Callable[[], Iterable[int]], seconds: float, are_swept: Callable[[], bool]) -> None:
        """`are_swept`: whether another has sent SIGTERM to every process. That can come at any moment of the grace."""
        self._shells, self._began, self._are_swept = shells, time.monotonic(), are_swept
        self._open_mpi: Set[str] = set()  # identities, so that it is still found once its ranks have gone
        self.deadline = self._began + seconds
        self._ranks: Dict[int, _Rank] = {}
        self.killed: Set[int] = set()  # the shells of the ranks that have not ended in time

    def signal_open_mpi(self, number: int) -> None:
        """Signal mpirun or its daemon, if that has started the ranks here."""
        parents = {proc.status(each).parent for each in self._shells()}
        self._open_mpi.update(reaper.identity(pid) or "" for pid in parents if proc.status(pid).name in _OPEN_MPI)
        reaper.signal_all(list(filter(None, map(reaper.live_pid, self._open_mpi))), number)

    def shorten(self, seconds: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    @property
    def pause(self) -> float:
        """How long to wait before the next `is_over`."""
        return min(0.002 + (time.monotonic() - self._began) / 10, 0.2)

    def is_over(self) -> bool:
        """Send the signals that are due, and say whether all ranks have gone or been killed."""
        if self._are_swept():  # Open MPI would kill the ranks. Each time, since Slurm may send SIGCONT again.
            self.signal_open_mpi(signal.SIGSTOP)
        self._ranks.update({shell: _Rank(shell) for shell in self._shells() if shell not in self._ranks})
        family, is_late, is_empty = reaper.children_by_parent(), time.monotonic() >= self.deadline, True
        for shell, rank in self._ranks.items():
            live = rank.live(family)
            if live and is_late:
                self.killed.add(shell)
                reaper.signal_all(live, signal.SIGKILL)
            elif live:
                if not self._are_swept():
                    rank.tell(live, family)
                is_empty = False
        return is_empty
