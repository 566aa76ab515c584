"""This worker's ranks, as its agent sees them: their output, their state and their ends.

They write to the agent directly, since mpirun's --tag-output drops lines when many short ones come at once.
hvdctr.remote.job.rank_script has the script at the other end of these files.
"""

import contextlib
import os
import re
import resource
import tty
from pathlib import Path
from typing import Dict, List, Optional, Set, Tuple

from ..common import reaper
from ..common.session import Session

_FILES_PER_RANK = 8  # here, and in Open MPI's daemon
_READS_OF_A_FULL_TERMINAL = 20


class Output:
    """A stream of one local rank, or of mpirun itself."""

    def __init__(self, fd: int, stream: str, rank_file: Optional[int]) -> None:
        self.fd = fd
        self._stream = stream
        self._rank_file = rank_file
        os.set_blocking(fd, False)

    def forward(self, session: Session) -> int:
        try:
            data = os.read(self.fd, 1 << 16)
        except BlockingIOError:
            return 0
        # Read each time, since an elastic job may give the seat to a new rank.
        occupant = None if self._rank_file is None else _occupant(self._rank_file)
        session.emit("output", data, rank=occupant[0] if occupant else None, stream=self._stream)
        return len(data)


class LocalRanks:
    def __init__(self, session: Session, folder: Path) -> None:
        self._session, self._folder = session, folder
        self.outputs: List[Output] = []
        self.exits = _open_fifo(folder / "exits")
        self._rank_files: List[int] = []
        self._states: Dict[int, str] = {}
        self._begun: Set[int] = set()
        self._memory_kills = _memory_kills()
        os.set_blocking(self.exits, False)

    def open(self, count: int) -> None:
        """Get ready for this many local ranks."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 1024 + _FILES_PER_RANK * count), hard), hard))
        for seat in range(len(self._rank_files), count):
            # We hold the writing ends too, so a stream never ends: it is drained when the job has.
            rank_file = os.open(str(self._folder / f"rank.{seat}"), os.O_CREAT | os.O_RDONLY, 0o600)
            self._rank_files.append(rank_file)
            for stream in ("stdout", "stderr"):
                path = self._folder / f"{stream}.{seat}"
                terminal = _open_terminal(path) if stream == "stdout" else None
                self.outputs.append(Output(_open_fifo(path) if terminal is None else terminal, stream, rank_file))

    def open_notes(self) -> None:
        """See hvdctr.workloads.notes."""
        self.outputs.append(Output(_open_fifo(self._folder / "notes"), "notes", None))

    def report_exits(self) -> None:
        with contextlib.suppress(BlockingIOError):
            ends = re.findall(rb"(\d+) (\d+) (\w+)\n", os.read(self.exits, 1 << 16))
            for output in self.outputs:  # a rank's last words come before its end
                for _ in range(_READS_OF_A_FULL_TERMINAL):
                    if not output.forward(self._session):
                        break
            for rank, status, ending in ends:
                short_of_memory = _memory_kills() > self._memory_kills
                self._session.emit(
                    "exit", rank=int(rank), status=int(status), told=ending == b"told", memory=short_of_memory
                )

    def report_states(self) -> None:
        """For the stalls that Horovod cannot see: whether each rank is stopped, or before, inside or after MPI."""
        family = reaper.children_by_parent()
        for rank, pid in filter(None, map(_occupant, self._rank_files)):
            pids = reaper.descendants(pid, family)
            if _is_held_up(pids):
                state = "stopped"
            elif any(map(_is_in_mpi, pids)):
                state = "inside"
                self._begun.add(rank)
            else:
                state = "after" if rank in self._begun else "before"
            if pids and self._states.get(rank) != state:
                self._states[rank] = state
                self._session.emit("state", rank=rank, state=state)


def _is_held_up(pids: List[int]) -> bool:
    """A helper may be stopped on purpose. That stops the rank only if its other processes all wait for children."""
    stopped = list(filter(reaper.is_stopped, pids))
    if not stopped or pids[0] in stopped or any(map(_is_in_mpi, stopped)):
        return bool(stopped)
    with contextlib.suppress(OSError):
        return all(pid in stopped or Path(f"/proc/{pid}/wchan").read_text() == "do_wait" for pid in pids)
    return False


def _is_in_mpi(pid: int) -> bool:
    """MPI_Init maps components, and PMIx's files, before it waits for the other ranks. MPI_Finalize unmaps them."""
    with contextlib.suppress(OSError):
        return bool(re.search(rb"/(?:hvdctr-job-\S*/pmix|mca_\w+\.so)", Path(f"/proc/{pid}/maps").read_bytes()))
    return False


def _occupant(rank_file: int) -> Optional[Tuple[int, int]]:
    """The rank in a seat, and the id of the shell that waits for it."""
    words = os.pread(rank_file, 32, 0).split()
    return (int(words[0]), int(words[1])) if len(words) == 2 else None


def _memory_kills() -> int:
    """How often the kernel has killed for memory, for a cgroup's limit or the machine's."""
    with contextlib.suppress(OSError):
        return sum(map(int, re.findall(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text())))
    return 0


def _open_terminal(link: Path) -> Optional[int]:
    """Like mpirun, give a rank a terminal for its stdout: C programs then write line by line."""
    try:
        ours, theirs = os.openpty()
        link.symlink_to(os.ttyname(theirs))
    except OSError:
        return None
    tty.setraw(theirs)
    return ours


def _open_fifo(path: Path) -> int:
    os.mkfifo(str(path), 0o600)
    return os.open(str(path), os.O_RDWR)
