"""One worker's part in a job: its private folder, its ranks, and the launcher if that runs here."""

import base64
import os
import re
import select
import shlex
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Tuple

from ..common import network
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


class _Job:
    def __init__(self, session: Session, in_place: bool, look_every: float, terminal: bool, stdin: bool) -> None:
        self._session, self._look_every = session, look_every
        self.folder = self._private_folder(None)
        self._shared_memory = self._private_folder("/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
        self._lifeline = session.cleanup.enter_context(hold_lifeline(self.folder / "lifeline"))
        self.ranks = LocalRanks(self.folder, session.send, look_every, terminal, stdin)
        hidden = _SCHEDULER_PREFIXES + _EXCLUDE_LISTS
        self.environment = {
            **{key: value for key, value in container.started_with(in_place).items() if not key.startswith(hidden)},
            **rank_script.folder_variables(self.folder, self._shared_memory),
        }
        session.cleanup.callback(self._end, with_output=False)

    def _private_folder(self, parent: Optional[str]) -> Path:
        folder = Path(tempfile.mkdtemp(prefix=f"hvdctr-job-{os.environ.get('HVDCTR_WORKER', 'here')}-", dir=parent))
        self._session.cleanup.callback(remove_tree, folder)
        return folder

    def reaped(self, name: str, argv: List[str], env: Dict[str, str], **how: Any) -> List[str]:
        """The command that runs a process under a reaper, so that it ends with the job."""
        folder, lifeline = str(self.folder), str(self.folder / "lifeline")
        remove = [folder, str(self._shared_memory)]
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
        incoming, losses = self._session.incoming, self._session.kept(Losses)
        while True:
            ready = self.ranks.forward([incoming, losses.fd, ended], self._look_every)
            if ended in ready or (incoming in ready and not self._obey()):
                break
            if losses.fd in ready:
                lost = losses.get()
                for each in losses.with_imminent(lost) if lost.vital else [lost]:
                    self._session.send(each)
                if lost.vital and not select.select([losses.fd], [], [], 0)[0]:  # all that were lost are told of
                    break
        self._end(with_output=True)
        return launcher.poll() if launcher else None

    def _obey(self) -> bool:
        """Take a change or a question to the running job from the connection, and say whether that is still open."""
        frame = self._session.receive()
        if frame and isinstance(frame[0], Change):
            self.ranks.open(frame[0].slots)
            write_private(self.folder, frame[0].files)
        elif frame and isinstance(frame[0], Routed):
            self.ranks.inspector.take(*frame)
        return frame is not None

    def _end(self, with_output: bool) -> None:
        """End the job's processes on this worker, and wait until they have gone."""
        if self._lifeline.closed:
            return
        # The reaper is the lifeline's last reader. It removes the FIFO before it exits, so keep a handle on that.
        lifeline = f"/proc/self/fd/{os.open(f'/proc/self/fd/{self._lifeline.fileno()}', _O_PATH)}"
        self._lifeline.close()
        deadline = time.monotonic() + STOP_SECONDS
        while _has_reader(lifeline) and time.monotonic() < deadline:
            if with_output:
                self.ranks.forward([], 0.005)
            else:
                time.sleep(0.01)
        if with_output:
            self.ranks.drain()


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
    session: Session,
    in_place: bool,
    slots: int,
    script: str,
    daemon: bool,
    workloads: str,
    look_every: float,
    terminal: bool,
    stdin: bool,
) -> str:
    """Get ready for ranks. Returns a command that runs the line on its stdin: Open MPI's daemon, or else one rank."""
    job = session.keep(_Job(session, in_place, look_every, terminal, stdin))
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
    """Report on the ranks until the launcher exits here, a vital peer is lost, or the connection is closed.

    Returns the launcher's exit status, if it ran here.
    """
    return session.kept(_Job).run(start)
