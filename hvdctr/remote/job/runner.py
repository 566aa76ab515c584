"""One worker's part in a job: its private folder, its ranks, and the launcher if that runs here."""

import base64
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Tuple

from ..common import folders, network
from ..common.errors import HvdctrError
from ..common.files import remove_tree, write_file, write_private
from ..common.reaping import STOP_SECONDS, hold_lifeline, reaper_command
from ..common.session import Session
from ..common.shell import exports
from ..inspection.messages import Routed
from . import container, rank_script, tensorboard
from .liveness import Losses
from .ranks import LocalRanks

# Under any of these, mpirun would ask the scheduler to start its daemons, and the container has no srun.
_SCHEDULER_PREFIXES = ("SLURM_", "PBS_", "LSB_", "PE_HOSTFILE")
# Open MPI refuses these beside the list of networks that we include.
_EXCLUDE_LISTS = ("OMPI_MCA_btl_tcp_if_exclude", "OMPI_MCA_oob_tcp_if_exclude")
# By the time that a rank reads the saved variables, mpirun has had its say on Open MPI's own.
_NOT_SAVED = ("OMPI_", "PMIX_")
# Told to end, Open MPI 4 sleeps before it signals its ranks, and any signal takes up to a second off that sleep. The
# default of one second can thus be none, which leaves no time to pause it.
_SLOW_TO_KILL = {"OMPI_MCA_odls_base_sigkill_timeout": "10"}
_MISSED_BEATS_SECONDS = 3.0
_O_PATH = 0o10000000  # which conda's older Pythons lack


class Start(NamedTuple):
    """The launcher's process on one host. It runs in the job's private folder."""

    argv: Tuple[str, ...]
    files: Mapping[str, str] = {}  # to be written there
    inherits: str = ".*"  # the names of the container's variables that it gets


class Change(NamedTuple):
    """What the controller may send while an elastic job runs."""

    slots: int = 0
    files: Mapping[str, str] = {}


class Stop(NamedTuple):
    """The controller's word to end the ranks within this time. A later one can shorten that."""

    seconds: float


class Signal(NamedTuple):
    number: int


class Swept(NamedTuple):
    """An agent's word that Slurm has sent SIGTERM to all processes of its step."""


class Conduct(NamedTuple):
    """How a worker treats its ranks."""

    position: int  # among the job's hosts
    look_every: float
    terminal: bool
    stdin: bool
    grace: float
    launcher_recovers: bool  # from a rank's failure, and so must learn of it
    replaceable: bool  # the job may go on without this host
    patience: float  # in a Slurm step, the seconds for which its reapers outlive a SIGTERM; else 0


class _Job:
    def __init__(self, session: Session, in_place: bool, conduct: Conduct) -> None:
        self._session, self._conduct, self._losses = session, conduct, session.kept(Losses)
        self.folder = self._private_folder(None)
        self._shared_memory = self._private_folder("/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
        self._lifeline = session.cleanup.enter_context(hold_lifeline(self.folder / "lifeline"))
        self.ranks = LocalRanks(self.folder, self._send, conduct.look_every, conduct.terminal, conduct.stdin)
        if not conduct.launcher_recovers:
            self.ranks.hold()
        self._is_connected = self._is_heard = True
        self._woken, waking = os.pipe()
        if conduct.patience:
            signal.signal(signal.SIGTERM, lambda *_: self._note_sweep(waking))
        hidden = _SCHEDULER_PREFIXES + _EXCLUDE_LISTS
        self.environment = {
            **(_SLOW_TO_KILL if conduct.patience else {}),
            **{key: value for key, value in container.started_with(in_place).items() if not key.startswith(hidden)},
            **rank_script.folder_variables(self.folder, self._shared_memory),
        }
        session.cleanup.callback(self._end_unheard)

    def _note_sweep(self, waking: int) -> None:
        self.ranks.are_swept = True
        os.write(waking, b".")

    def _send(self, message: Any, data: bytes) -> None:
        if self._is_heard:
            self._session.send(message, data)

    def _private_folder(self, parent: Optional[str]) -> Path:
        folder = Path(tempfile.mkdtemp(prefix=folders.job_prefix(os.environ.get("HVDCTR_WORKER", "here")), dir=parent))
        self._session.cleanup.callback(remove_tree, folder)
        return folder

    def reaped(self, name: str, argv: List[str], env: Dict[str, str], **how: Any) -> List[str]:
        """The command that runs a process under a reaper, so that it ends with the job."""
        folder, lifeline = str(self.folder), str(self.folder / "lifeline")
        remove, how["patience"] = [folder, str(self._shared_memory)], self._conduct.patience
        return reaper_command(
            self.folder, name, argv=argv, env=env, cwd=folder, lifeline=lifeline, remove=remove, **how
        )

    def run(self, start: Optional[Start]) -> Optional[int]:
        (ended, ending), launcher = os.pipe(), None
        if start:
            write_private(self.folder, start.files)
            read_end, write_end = os.pipe()
            self.ranks.add_stream(read_end, "stderr")
            env = {key: value for key, value in self.environment.items() if re.fullmatch(start.inherits, key)}
            command = self.reaped("launcher", list(start.argv), env)
            launcher = subprocess.Popen(command, stdout=write_end, stderr=write_end, start_new_session=True)
            threading.Thread(target=_close_after, args=(launcher, ending), daemon=True).start()
        while self._is_connected and not self.ranks.grace:
            watched = [self._session.incoming, self._losses.fd, self._woken, ended]
            ready = self.ranks.forward(watched, self._conduct.look_every)
            if self.ranks.are_swept:
                self.ranks.stop(self._conduct.grace)
                self._send(Swept(), b"")
                break
            if ended in ready:
                self._clear_away()
                return launcher.poll() if launcher else None
            if self._session.incoming in ready:
                self._obey()
            if self._losses.fd in ready and self._has_lost_a_vital_peer():
                break
        self._stop_ranks()
        self._clear_away()
        return None

    def _has_lost_a_vital_peer(self) -> bool:
        lost = self._losses.get()
        for each in self._losses.with_imminent(lost) if lost.vital else [lost]:
            self._send(each, b"")
        return lost.vital and not select.select([self._losses.fd], [], [], 0)[0]  # all that were lost are told of

    def _obey(self) -> None:
        """Take an order, or a question to the running job, from the connection."""
        message, data = self._session.receive() or (None, b"")
        if message is None:
            self._is_connected = False
        elif isinstance(message, Change):
            self.ranks.open(message.slots)
            write_private(self.folder, message.files)
        elif isinstance(message, Stop):
            self.ranks.stop(message.seconds)
        elif isinstance(message, Signal):
            self.ranks.signal(message.number)
        elif isinstance(message, Routed):
            self.ranks.inspector.take(message, data)

    @property
    def _may_have_been_replaced(self) -> bool:
        """Then what its ranks would save could overwrite the checkpoint of a later attempt."""
        is_cut_off = not self._is_connected or self._session.silence > _MISSED_BEATS_SECONDS
        return self._conduct.replaceable and is_cut_off and bool(self._losses.gone)

    def _stop_ranks(self) -> None:
        """End the ranks, and wait for those of the other hosts."""
        grace = self.ranks.grace or self.ranks.stop(0 if self._may_have_been_replaced else self._conduct.grace)
        while not self.ranks.have_stopped():
            self._pass_time(grace.pause)
        if self._conduct.position:
            self._losses.say_finished()
        while self._losses.awaited(self._conduct.position) and time.monotonic() < grace.deadline:
            self._pass_time(grace.pause)
        grace.signal_open_mpi(signal.SIGKILL)  # after SIGTERM it sleeps for two seconds, for ranks that have gone

    def _pass_time(self, seconds: float) -> None:
        if self.ranks.forward([self._session.incoming] if self._is_connected else [], seconds):
            self._obey()

    def _clear_away(self) -> None:
        """End the launcher and all else that the job has on this worker, and wait until they have gone."""
        self._losses.say_finished()
        self.ranks.release()
        # The reaper is the lifeline's last reader. It removes the FIFO before it exits, so keep a handle on that.
        lifeline = f"/proc/self/fd/{os.open(f'/proc/self/fd/{self._lifeline.fileno()}', _O_PATH)}"
        self._lifeline.close()
        deadline = time.monotonic() + STOP_SECONDS
        while _has_reader(lifeline) and time.monotonic() < deadline:
            self.ranks.forward([], 0.005)
        self.ranks.drain()

    def _end_unheard(self) -> None:
        """The agent is about to exit. The ranks get their grace even so, and their output is dropped."""
        self._is_connected = self._is_heard = False
        if not self._lifeline.closed:
            self._stop_ranks()
            self._clear_away()


def _close_after(process: "subprocess.Popen[bytes]", fd: int) -> None:
    process.wait()
    os.close(fd)


def _has_reader(fifo: str) -> bool:
    try:
        os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def prepare(
    session: Session, in_place: bool, slots: int, script: str, daemon: bool, workloads: str, conduct: Conduct
) -> str:
    """Get ready for ranks. Returns a command that runs the line on its stdin: Open MPI's daemon, or else one rank."""
    job = session.keep(_Job(session, in_place, conduct))
    saved = {name: value for name, value in job.environment.items() if not name.startswith(_NOT_SAVED)}
    write_private(job.folder, {rank_script.FILE: script, "environment": exports(saved)})
    job.ranks.open(slots)
    if workloads:
        write_file(job.folder / rank_script.WORKLOADS, base64.b64decode(workloads))
    command = job.reaped("login", ["/bin/sh", "-s"], job.environment, linger=daemon, tether=not daemon)
    return "exec " + " ".join(map(shlex.quote, command))


def start_tensorboard(session: Session, logdir: str, path: str, within: network.PortRange) -> int:
    """Start a TensorBoard that ends with the job. Returns its port, which answers seconds later."""
    if not shutil.which("tensorboard"):
        raise HvdctrError("the container has no tensorboard", "install it in the image, or leave out --tensorboard")
    port, job = network.free_port(session, within), session.kept(_Job)
    env = {**job.environment, tensorboard.PATH_VARIABLE: path}
    command = job.reaped("tensorboard", tensorboard.command(logdir, port), env)
    subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)
    return port


def run(session: Session, start: Optional[Start]) -> Optional[int]:
    """Report on the ranks until the launcher exits here, a vital peer is lost, or the controller ends the job.

    Returns the launcher's exit status, if it ran here and has ended by itself.
    """
    return session.kept(_Job).run(start)
