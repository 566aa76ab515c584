"""One worker's part in a job: its private folder, its processes and, on the primary, mpirun or horovodrun."""

import base64
import os
import re
import select
import shlex
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Dict, List, Optional

from ..common.files import remove_tree, write_file, write_private
from ..common.reaping import STOP_SECONDS, hold_lifeline, reaper_command
from ..common.session import Session
from . import liveness
from .ranks import LocalRanks, Output

# Under any of these, mpirun would ask the scheduler to start its daemons, and the container has no srun.
_SCHEDULER_PREFIXES = ("SLURM_", "PBS_", "LSB_", "PE_HOSTFILE")
# Open MPI refuses these beside the list of networks that we include.
_EXCLUDE_LISTS = ("OMPI_MCA_btl_tcp_if_exclude", "OMPI_MCA_oob_tcp_if_exclude")
# By the time that a rank reads the saved variables, mpirun has had its say on Open MPI's own.
_SAVED = re.compile(r"(?!OMPI_|PMIX_)[A-Za-z_][A-Za-z0-9_]*")
_GATHER_SECONDS = 0.1
_FLOOD_BYTES = 2048  # half of what a terminal gives in one read


class _Job:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.folder = self._private_folder(None)
        self.shared_memory = self._private_folder("/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
        self.lifeline = session.cleanup.enter_context(hold_lifeline(self.folder / "lifeline"))
        self.seats = LocalRanks(session, self.folder)
        self.launcher: Optional[subprocess.Popen[bytes]] = None
        self._flood_until = 0.0
        session.cleanup.callback(self._end, False)

    def _private_folder(self, parent: Optional[str]) -> Path:
        folder = Path(tempfile.mkdtemp(prefix=f"hvdctr-job-{os.environ.get('HVDCTR_WORKER', 'here')}-", dir=parent))
        self.session.cleanup.callback(remove_tree, folder)
        return folder

    def environment(self) -> Dict[str, str]:
        hidden = _SCHEDULER_PREFIXES + _EXCLUDE_LISTS
        return dict(
            {key: value for key, value in self.session.state["environment"].items() if not key.startswith(hidden)},
            HVDCTR_JOB=str(self.folder),
            HVDCTR_JOB_SHM=str(self.shared_memory),
            HVDCTR_JOB_TMPDIR=tempfile.gettempdir(),
            TMPDIR=str(self.folder),  # so that Open MPI's session files go when the job does
        )

    def reaper(self, name: str, argv: List[str], inherits: str = ".*", **how: bool) -> List[str]:
        return reaper_command(
            self.folder,
            name,
            argv=argv,
            env={key: value for key, value in self.environment().items() if re.fullmatch(inherits, key)},
            cwd=str(self.folder),
            lifeline=str(self.folder / "lifeline"),
            remove=[str(self.folder), str(self.shared_memory)],
            **how,
        )

    def run(self, start: Optional[Dict[str, Any]], look_every: float) -> Optional[int]:
        ended, ending = os.pipe()
        if start:
            read_end, write_end = os.pipe()
            self.seats.outputs.append(Output(read_end, "stderr", None))
            command = self.reaper("launcher", start["argv"], start["inherits"])
            self.launcher = subprocess.Popen(command, stdout=write_end, stderr=write_end, start_new_session=True)
            threading.Thread(target=_close_after, args=(self.launcher, ending), daemon=True).start()
        incoming, losses = self.session.incoming, liveness.losses(self.session)
        next_look = time.monotonic() + look_every
        while True:
            ready = self._forward([incoming, losses, ended], look_every, _GATHER_SECONDS)
            if ended in ready:
                break
            if (incoming in ready and not self._obey()) or (losses in ready and self._is_fatal(losses)):
                break
            if time.monotonic() > next_look:
                self.seats.report_states()
                next_look = time.monotonic() + look_every
        self._end(True)
        return self.launcher.poll() if self.launcher else None

    def _obey(self) -> bool:
        """Take a change to the running job from the connection, and say whether that is still open."""
        frame = self.session.receive()
        if frame:
            self.seats.open(frame[0].get("slots", 0))
            write_private(self.folder, frame[0].get("files", {}))
        return frame is not None

    def _is_fatal(self, losses: int) -> bool:
        lost = re.findall(rb"(\d+) (\d)\n", os.read(losses, 1 << 16))
        for index, _ in lost:
            self.session.emit("lost", index=int(index))
        return any(vital == b"1" for _, vital in lost)

    def _forward(self, also: List[int], timeout: float, gather: float = 0) -> List[int]:
        """Pass on what the ranks have written, and say which of the other descriptors are readable.

        A trickle is gathered for a while. Waking four processes for each line would take time from the ranks.
        """
        poller, seats = select.poll(), self.seats
        for fd in [seats.exits, *also]:
            poller.register(fd, select.POLLIN)
        if time.monotonic() > self._flood_until:
            poller.poll(gather * 1000)
        for output in seats.outputs:
            poller.register(output.fd, select.POLLIN)
        ready = dict(poller.poll(timeout * 1000))
        if sum(output.forward(self.session) for output in seats.outputs if output.fd in ready) >= _FLOOD_BYTES:
            self._flood_until = time.monotonic() + _GATHER_SECONDS
        if seats.exits in ready:
            seats.report_exits()
        return [fd for fd in also if fd in ready]

    def _end(self, with_output: bool) -> None:
        """End the job's processes on this worker, and wait until they have gone."""
        if self.lifeline.closed:
            return
        # The reaper is the lifeline's last reader. It removes the FIFO before it exits, so keep a handle on that.
        lifeline = f"/proc/self/fd/{os.open(f'/proc/self/fd/{self.lifeline.fileno()}', os.O_PATH)}"
        self.lifeline.close()
        deadline = time.monotonic() + STOP_SECONDS
        while _has_reader(lifeline) and time.monotonic() < deadline:
            if with_output:
                self._forward([], 0.01)
            else:
                time.sleep(0.01)
        if with_output:
            while [output for output in self.seats.outputs if output.forward(self.session)]:
                pass
            self.seats.report_exits()


def _close_after(process: "subprocess.Popen[bytes]", fd: int) -> None:
    process.wait()
    os.close(fd)


def _has_reader(fifo: str) -> bool:
    try:
        os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def prepare(session: Session, slots: int, rank_script: str, daemon: bool, workloads: Optional[str] = None) -> str:
    """Get ready for ranks. Returns a command that runs the line on its stdin: Open MPI's daemon, or else one rank."""
    job = session.state["job"] = _Job(session)
    saved = (
        f"export {name}={shlex.quote(text)}\n" for name, text in job.environment().items() if _SAVED.fullmatch(name)
    )
    write_private(job.folder, {"rank": rank_script, "environment": "".join(saved)})
    job.seats.open(slots)
    if workloads:
        write_file(job.folder / "workloads.zip", base64.b64decode(workloads))
        job.seats.open_notes()
    command = job.reaper("login", ["/bin/sh", "-s"], linger=daemon, tether=not daemon)
    return "exec " + " ".join(map(shlex.quote, command))


def run(session: Session, start: Optional[Dict[str, Any]], files: Dict[str, str], look_every: float) -> Optional[int]:
    """Report on the ranks until mpirun or horovodrun exits here, a vital peer is lost, or the connection is closed."""
    job: _Job = session.state["job"]
    write_private(job.folder, files)
    return job.run(start, look_every)
