"""One worker's part in a job: its private folder, its ranks' output and, on the primary, mpirun."""

import contextlib
import os
import re
import resource
import select
import shlex
import shutil
import subprocess
import tempfile
import time
import tty
from pathlib import Path
from typing import Any, Dict, List, Optional

from . import facts, mountpoints, network, openmpi, wire
from .errors import HvdctrError
from .files import remove_tree, write_private
from .kept import STOP_SECONDS, hold_lifeline, keeper_command
from .session import Session

# Under any of these, mpirun would ask the scheduler to start its daemons, and the container has no srun.
_SCHEDULER_PREFIXES = ("SLURM_", "PBS_", "LSB_", "PE_HOSTFILE")
# Open MPI refuses these beside the list of networks that we include.
_EXCLUDE_LISTS = ("OMPI_MCA_btl_tcp_if_exclude", "OMPI_MCA_oob_tcp_if_exclude")
_FILES_PER_RANK = 8  # here, and in Open MPI's daemon
_LOGIN_VARIABLES = ("HOME", "USER", "LOGNAME", "HOSTNAME", "PWD")


def _container_environment(in_place: bool) -> Dict[str, str]:
    """The variables that the container was started with, which a login to a stock sshd does not get."""
    found = dict(os.environ)
    if in_place or "HVDCTR_WORKER" in found:
        return found
    entries = []
    with contextlib.suppress(OSError):  # where enroot keeps the image's ENV
        entries += os.fsdecode(Path("/etc/environment").read_bytes()).splitlines()
    if os.path.exists("/.dockerenv"):
        with contextlib.suppress(OSError):
            entries += os.fsdecode(Path("/proc/1/environ").read_bytes()).split("\0")
    for name, equals, value in (entry.partition("=") for entry in entries):
        if equals and name.isidentifier() and name not in _LOGIN_VARIABLES:
            found[name] = value[1:-1] if len(value) > 1 and value[0] == value[-1] == '"' else value
    return found


def survey(session: Session, in_place: bool, workdir: str, named: bool) -> Dict[str, Any]:
    """The fields of hvdctr.launch.sites.Site. `named`: the user asked for this working folder."""
    environment = session.state["environment"] = _container_environment(in_place)
    os.environ["PATH"] = environment.get("PATH", os.defpath)
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    return {
        "user": facts.user_name(),
        "gpus": len(facts.gpus()[0]) if visible is None else len([each for each in visible.split(",") if each]),
        "rdma": bool(facts.rdma_devices()),
        "network": network.survey(session),
        "has_workdir": os.path.isdir(workdir) if in_place else mountpoints.is_usable(workdir, named),
        "start_folder": os.getcwd(),
        "programs": {name: shutil.which(name) for name in ("mpirun", "horovodrun", "ssh")},
        "open_mpi": openmpi.survey(environment),
    }


class _Output:
    """A stream of one local rank, or of mpirun itself."""

    def __init__(self, fd: int, stream: str, rank_file: Optional[int]) -> None:
        self.fd = fd
        self.stream = stream
        self._rank_file = rank_file
        os.set_blocking(fd, False)

    def forward(self, session: Session) -> bool:
        try:
            data = os.read(self.fd, 1 << 16)
        except BlockingIOError:
            return False
        # Read each time, since an elastic job may give the seat to a new rank.
        rank = None if self._rank_file is None else int(os.pread(self._rank_file, 16, 0))
        session.emit("output", data, rank=rank, stream=self.stream)
        return True


class _Job:
    """Ranks write to this agent directly: mpirun's --tag-output drops lines when many short ones come at once."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.folder = self._private_folder(None)
        self.shared_memory = self._private_folder("/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
        self.lifeline = session.cleanup.enter_context(hold_lifeline(self.folder / "lifeline"))
        self.outputs: List[_Output] = []
        self.launcher: Optional[subprocess.Popen[bytes]] = None
        self.seats = 0
        self.exits = _open_fifo(self.folder / "exits")
        os.set_blocking(self.exits, False)
        session.cleanup.callback(self._end, False)

    def _private_folder(self, parent: Optional[str]) -> Path:
        folder = Path(tempfile.mkdtemp(prefix=f"hvdctr-job-{os.environ.get('HVDCTR_WORKER', 'here')}-", dir=parent))
        self.session.cleanup.callback(remove_tree, folder)
        return folder

    def open_seats(self, count: int) -> None:
        """Get ready for the output of this many local ranks."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 1024 + _FILES_PER_RANK * count), hard), hard))
        for seat in range(self.seats, count):
            # We hold the writing ends too, so a stream never ends: it is drained when the job has.
            rank_file = os.open(str(self.folder / f"rank.{seat}"), os.O_CREAT | os.O_RDONLY, 0o600)
            for stream in ("stdout", "stderr"):
                path = self.folder / f"{stream}.{seat}"
                terminal = _open_terminal(path) if stream == "stdout" else None
                self.outputs.append(_Output(_open_fifo(path) if terminal is None else terminal, stream, rank_file))
        self.seats = max(self.seats, count)

    def environment(self) -> Dict[str, str]:
        hidden = _SCHEDULER_PREFIXES + _EXCLUDE_LISTS
        return dict(
            {key: value for key, value in self.session.state["environment"].items() if not key.startswith(hidden)},
            HVDCTR_JOB=str(self.folder),
            HVDCTR_JOB_SHM=str(self.shared_memory),
            HVDCTR_JOB_TMPDIR=tempfile.gettempdir(),
            TMPDIR=str(self.folder),  # so that Open MPI's session files go when the job does
        )

    def keeper(self, name: str, argv: List[str], inherits: str = ".*", **how: bool) -> List[str]:
        return keeper_command(
            self.folder,
            name,
            argv=argv,
            env={key: value for key, value in self.environment().items() if re.fullmatch(inherits, key)},
            cwd=str(self.folder),
            lifeline=str(self.folder / "lifeline"),
            remove=[str(self.folder), str(self.shared_memory)],
            **how,
        )

    def run(self, start: Optional[Dict[str, Any]]) -> Optional[int]:
        if start:
            read_end, write_end = os.pipe()
            self.outputs.append(_Output(read_end, "stderr", None))
            command = self.keeper("launcher", start["argv"], start["inherits"])
            self.launcher = subprocess.Popen(command, stdout=write_end, stderr=write_end, start_new_session=True)
        while self.launcher is None or self.launcher.poll() is None:
            if self._forward([self.session.incoming], 0.02 if self.launcher else None) and not self._obey():
                break
        self._end(True)
        return self.launcher.returncode if self.launcher else None

    def _obey(self) -> bool:
        """Take a change to the running job from the connection, and say whether that is still open."""
        frame = wire.receive(self.session.incoming)
        if frame:
            self.open_seats(frame[0].get("slots", 0))
            write_private(self.folder, frame[0].get("files", {}))
        return frame is not None

    def _forward(self, also: List[int], timeout: Optional[float]) -> bool:
        """Pass on what output there is, and say whether one of the other descriptors is readable."""
        poller = select.poll()
        for fd in [output.fd for output in self.outputs] + [self.exits] + also:
            poller.register(fd, select.POLLIN)
        ready = dict(poller.poll(None if timeout is None else timeout * 1000))
        for output in self.outputs:
            if output.fd in ready:
                output.forward(self.session)
        if self.exits in ready:
            self._report_exits()
        return any(fd in ready for fd in also)

    def _report_exits(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for rank, status, ending in re.findall(rb"(\d+) (\d+) (\w+)\n", os.read(self.exits, 1 << 16)):
                self.session.emit("exit", rank=int(rank), status=int(status), told=ending == b"told")

    def _end(self, with_output: bool) -> None:
        """End the job's processes on this worker, and wait until they have gone."""
        if self.lifeline.closed:
            return
        # The keeper is the lifeline's last reader. It removes the FIFO before it exits, so keep a handle on that.
        lifeline = f"/proc/self/fd/{os.open(f'/proc/self/fd/{self.lifeline.fileno()}', os.O_PATH)}"
        self.lifeline.close()
        deadline = time.monotonic() + STOP_SECONDS
        while _has_reader(lifeline) and time.monotonic() < deadline:
            if with_output:
                self._forward([], 0.01)
            else:
                time.sleep(0.01)
        while with_output and [output for output in self.outputs if output.forward(self.session)]:
            pass
        if with_output:
            self._report_exits()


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


def _has_reader(fifo: str) -> bool:
    try:
        os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def prepare(
    session: Session, slots: int, rank_script: str, program: str, workdir: str, path: Optional[str], daemon: bool
) -> str:
    """Get ready for ranks. Returns a command that runs the line on its stdin: Open MPI's daemon, or else one rank."""
    if slots and not shutil.which(os.path.join(workdir, program) if "/" in program else program, path=path):
        if os.path.isfile(os.path.join(workdir, program)):
            fix = f"put its interpreter first (python {program}), or make it executable and write ./{program}"
        else:
            fix = "check its spelling; it must be in the image, or in a folder that the worker has mounted"
        raise HvdctrError(f"the worker cannot run {program!r}", fix)
    job = session.state["job"] = _Job(session)
    # Open MPI's own variables are left out: by the time that a rank reads this, mpirun has had its say on them.
    own = (
        each for each in job.environment().items() if re.fullmatch(r"(?!OMPI_|PMIX_)[A-Za-z_][A-Za-z0-9_]*", each[0])
    )
    saved = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in own)
    write_private(job.folder, {"rank": rank_script, "environment": saved})
    job.open_seats(slots)
    return "exec " + " ".join(
        map(shlex.quote, job.keeper("login", ["/bin/sh", "-s"], linger=daemon, tether=not daemon))
    )


def run(session: Session, start: Optional[Dict[str, Any]], files: Dict[str, str]) -> Optional[int]:
    """Forward output until mpirun or horovodrun exits, where it runs here, or until the connection is closed."""
    job: _Job = session.state["job"]
    write_private(job.folder, files)
    return job.run(start)
