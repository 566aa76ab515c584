"""This worker's ranks, as its agent or its pod sees them: their output, their states and their ends.

rank_script.py is at the other end of these files. Ranks do not write through mpirun, whose --tag-output drops lines
when many short ones come at once.
"""

import contextlib
import os
import re
import select
import time
import tty
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Dict, List, NamedTuple, Optional, Set, Tuple

from ..common import local_sockets, proc, reaper, wire
from ..common.session import Mailbox
from ..inspection.stdin import RankInput
from . import grace, rank_script
from .gpu_watch import GpuWatch

if TYPE_CHECKING:
    from ..inspection.inspector import Inspector

_READS_OF_A_FULL_TERMINAL = 20
_GATHER_SECONDS = 0.1
_FLOOD_BYTES = 2048  # half of what a terminal gives in one read
_STALL_REPORT = re.compile(rb"stall_inspector|Missing ranks:")  # Horovod's, which is no sign of progress


class Output(NamedTuple):
    """The bytes that come with this were written by a rank, or else by the launcher or to the notes."""

    rank: Optional[int]
    stream: str  # stdout, stderr or notes


class Exit(NamedTuple):
    rank: int
    status: int  # as a shell gives it: 128 and the number of a signal
    told: bool  # it was asked to end, as mpirun asks the rest once one has failed
    memory: bool  # its host's kernel has killed for memory during the job


class State(NamedTuple):
    rank: int
    state: str  # restarted, as by torchrun; stopped; or before, inside or after MPI


class NoGpu(NamedTuple):
    """This rank has had its framework loaded for a while, and no rank of its host uses a GPU."""

    rank: int


class Overdue(NamedTuple):
    """This rank was killed, since it had not ended within its grace."""

    rank: int


class LocalRanks:
    """Turns what happens to the ranks into the events above, and passes on the inspector's."""

    def __init__(
        self, folder: Path, send: Callable[[Any, bytes], None], look_every: float, terminal: bool, stdin: bool
    ) -> None:
        """`terminal`: each rank's stdout is one, and not a pipe. `stdin`: rank 0 gets input."""
        self._open_stdout = _open_terminal if terminal else _open_fifo
        self._folder, self._send, self._look_every = folder, send, look_every
        self._streams: Dict[int, Tuple[str, Optional[int]]] = {}  # by descriptor: its name, and its slot's rank file
        self._exits = _open_fifo(folder / "exits")
        self._rank_files: List[int] = []
        self._states: Dict[int, str] = {}
        self._begun: Set[int] = set()
        self._shells: Dict[int, int] = {}  # the process id that each rank was last seen with
        self._gpu_watch = GpuWatch()
        self._memory_kills = proc.memory_kills()
        self._flood_until, self._next_look = 0.0, time.monotonic() + look_every
        os.set_blocking(self._exits, False)
        self.add_stream(_open_fifo(folder / "notes"), "notes")  # see hvdctr.workloads.notes
        self._handover = local_sockets.listen(folder / "pythons")  # see hvdctr.workloads.handover
        self._rank_input = RankInput(folder / rank_script.STDIN) if stdin else None
        self._wrote_at: Dict[int, float] = {}
        self._answers: Mailbox[wire.Frame] = Mailbox()
        self._inspector: Optional["Inspector"] = None
        self._hold: Optional[int] = None
        self.grace: Optional[grace.Grace] = None  # once they have been told to end
        self.are_swept = False  # Slurm has sent SIGTERM to them, and to every other process here

    @property
    def inspector(self) -> "Inspector":
        """It is loaded on first use, which a short job never makes."""
        if not self._inspector:
            from ..inspection.inspector import Inspector

            self._inspector = Inspector(
                self._folder,
                self._handover,
                self._rank_input,
                lambda: dict(filter(None, map(_occupant_of, self._rank_files))),
                self._wrote_at,
                lambda message, data: self._answers.put((message, data)),
            )
        return self._inspector

    def open(self, count: int) -> None:
        """Get ready for this many local ranks."""
        reaper.raise_open_files_limit()
        for slot in range(len(self._rank_files), count):
            # We hold the writing ends too, so a stream never ends: it is drained when the job has.
            rank_file = os.open(str(self._folder / f"rank.{slot}"), os.O_CREAT | os.O_RDONLY, 0o600)
            self._rank_files.append(rank_file)
            self.add_stream(self._open_stdout(self._folder / f"stdout.{slot}"), "stdout", rank_file)
            self.add_stream(_open_fifo(self._folder / f"stderr.{slot}"), "stderr", rank_file)

    def hold(self) -> None:
        """From now on, keep from the launcher that a rank has failed."""
        if self._hold is None:
            self._hold = _open_fifo(self._folder / rank_script.HOLD)

    def release(self) -> None:
        if self._hold is not None:
            with contextlib.suppress(FileNotFoundError):
                (self._folder / rank_script.HOLD).unlink()
                (self._folder / rank_script.STOPPING).unlink()
            os.close(self._hold)
        self._hold, self.grace = None, None

    def _live_shells(self) -> Dict[int, int]:
        """The rank of each. The id of one that has ended may be another process's by now."""
        folder, found = os.fsencode(str(self._folder)), filter(None, map(_occupant_of, self._rank_files))
        return {pid: rank for rank, pid in found if folder in proc.read(pid, "environ")}

    def signal(self, number: int) -> None:
        grace.pass_on(self._live_shells(), number)

    def stop(self, seconds: float) -> grace.Grace:
        """Begin the ranks' grace, or cut it to this length. Call `have_stopped` until it is over."""
        with contextlib.suppress(OSError):  # a full disk
            self.hold()
            (self._folder / rank_script.STOPPING).touch()
        self.grace = self.grace or grace.Grace(self._live_shells, seconds, lambda: self.are_swept)
        self.grace.shorten(seconds)
        return self.grace

    def have_stopped(self) -> bool:
        if not self.grace or not self.grace.is_over():
            return False
        ranks = self._live_shells()
        for shell in sorted(self.grace.killed & ranks.keys()):
            self._send(Overdue(ranks[shell]), b"")
        return True

    def add_stream(self, fd: int, name: str, rank_file: Optional[int] = None) -> None:
        os.set_blocking(fd, False)
        self._streams[fd] = name, rank_file

    def forward(self, also: List[int], timeout: float) -> List[int]:
        """Send what happens within this time, and return early with those of `also` that can be read.

        A trickle of output is gathered for a while. Waking four processes for each line would take time from the ranks.
        """
        poller = select.poll()
        for fd in [self._exits, self._answers.fd, *also]:
            poller.register(fd, select.POLLIN)
        if time.monotonic() > self._flood_until:
            poller.poll(min(timeout, _GATHER_SECONDS) * 1000)
        for fd in self._streams:
            poller.register(fd, select.POLLIN)
        ready = dict(poller.poll(timeout * 1000))
        if sum(self._forward_stream(fd) for fd in self._streams if fd in ready) >= _FLOOD_BYTES:
            self._flood_until = time.monotonic() + _GATHER_SECONDS
        if self._exits in ready:
            self._report_exits()
        for message, data in self._answers.waiting() if self._answers.fd in ready else ():
            self._send(message, data)
        if time.monotonic() > self._next_look:
            self._report_states()
            self.inspector.review()
            self._next_look = time.monotonic() + self._look_every
        return [fd for fd in also if fd in ready]

    def drain(self) -> None:
        """Send all that is left of ranks that have ended, and forget them."""
        while sum(map(self._forward_stream, self._streams)):
            pass
        self._report_exits()
        self._states, self._begun = {}, set()

    def _forward_stream(self, fd: int) -> int:
        try:
            data = os.read(fd, 1 << 16)
        except BlockingIOError:
            return 0
        name, rank_file = self._streams[fd]
        # Read each time, since an elastic job may give the slot to a new rank.
        occupant = None if rank_file is None else self._occupant(rank_file)
        self._send(Output(occupant[0] if occupant else None, name), data)
        if occupant and not _STALL_REPORT.search(data, 0, 4096):
            self._wrote_at[occupant[0]] = time.monotonic()
        return len(data)

    def _occupant(self, rank_file: int) -> Optional[Tuple[int, int]]:
        """The rank in a slot, and the id of the shell that waits for it. A new shell is reported."""
        found = _occupant_of(rank_file)
        if not found:
            return None
        rank, shell = found
        if self._shells.setdefault(rank, shell) != shell:
            self._shells[rank] = shell
            self._states.pop(rank, None)
            self._send(State(rank, "restarted"), b"")
        return rank, shell

    def _report_exits(self) -> None:
        with contextlib.suppress(BlockingIOError):
            ends = re.findall(rb"(\d+) (\d+) (\w+)\n", os.read(self._exits, 1 << 16))
            for fd in self._streams:  # a rank's last words come before its end
                for _ in range(_READS_OF_A_FULL_TERMINAL):
                    if not self._forward_stream(fd):
                        break
            for rank, status, ending in ends:
                self._send(
                    Exit(int(rank), int(status), ending == b"told", proc.memory_kills() > self._memory_kills), b""
                )

    def _report_states(self) -> None:
        """Send each rank's state if it has changed. That shows the stalls that Horovod cannot see."""
        family = reaper.children_by_parent()
        ranks = {
            rank: reaper.descendants(pid, family) for rank, pid in filter(None, map(self._occupant, self._rank_files))
        }
        idle = self._gpu_watch.look(ranks)
        if idle is not None:
            self._send(NoGpu(idle), b"")
        for rank, pids in ranks.items():
            if _is_held_up(pids):
                state = "stopped"
            elif any(map(_is_in_mpi, pids)):
                state = "inside"
                self._begun.add(rank)
            else:
                state = "after" if rank in self._begun else "before"
            if pids and self._states.get(rank) != state:
                self._states[rank] = state
                self._send(State(rank, state), b"")


def _occupant_of(rank_file: int) -> Optional[Tuple[int, int]]:
    words = os.pread(rank_file, 32, 0).split()
    return (int(words[0]), int(words[1])) if len(words) == 2 else None


def _is_held_up(pids: List[int]) -> bool:
    """Whether a rank is stopped. A stopped helper counts only if the rank's other processes wait for it."""
    stopped = list(filter(reaper.is_stopped, pids))
    if not stopped or pids[0] in stopped or any(map(_is_in_mpi, stopped)):
        return bool(stopped)
    with contextlib.suppress(OSError):
        return all(pid in stopped or Path(f"/proc/{pid}/wchan").read_text() == "do_wait" for pid in pids)
    return False


def _is_in_mpi(pid: int) -> bool:
    """Whether a process is between MPI_Init, which maps these files, and MPI_Finalize, which unmaps them."""
    return proc.maps(pid, rb"/(?:hvdctr-job-\S*/pmix|mca_\w+\.so)")


def _open_terminal(link: Path) -> int:
    """Give a rank a terminal for its stdout: C programs then write line by line, and progress bars are drawn."""
    try:
        ours, theirs = os.openpty()
        link.symlink_to(os.ttyname(theirs))
    except OSError:
        return _open_fifo(link)
    tty.setraw(theirs)
    return ours


def _open_fifo(path: Path) -> int:
    os.mkfifo(str(path), 0o600)
    return os.open(str(path), os.O_RDWR)
