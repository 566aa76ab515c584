"""The launcher's pod: it waits for the workers, has the ranks started, and gives the job's output to the monitor."""

import contextlib
import functools
import io
import os
import signal
import socket
import subprocess
import time
from typing import Any, Dict, List, Optional, Set

from ...workloads.notes import Note
from ...workloads.reports import bench, wording
from .. import messages
from ..checks.driver import will_use_gpus
from ..checks.findings import Checked
from ..common import local_sockets, wire
from ..common.errors import HvdctrError
from ..job import rank_script
from ..job.runner import Start
from ..launchers import choice
from ..monitor import job
from ..monitor.printer import Printer
from ..monitor.restarts import Restarts
from ..monitor.switchboard import Outlet, Switchboard
from . import ATTEMPTS, HANG, OWN, REPLACE_ME, SOCKET, checks, peers, planning, starts
from .common import (
    Request,
    Settings,
    local_ranks,
    look_around,
    prepare_ranks,
    problem,
    start_tensorboard,
)
from .ending import Leaving, Sigterm, Stopped
from .peers import Peer

_RANKS_SECONDS = 120  # for mpirun to start a rank, once all pods are up
_LOST_FIX = "see with `hvdctr get` whether it was evicted or ran out of memory"
# mpirun's stand-in for ssh. It leaves the line that starts a daemon where we look for it, and we pass it on.
_RSH = f'host=$1; shift; printf %s "$*" >{OWN}/.$host && mv {OWN}/.$host {OWN}/daemon-$host\n'


class _Log(io.BytesIO):
    """The pod's stdout. Each state of a progress bar becomes a line, since a pod's log shows only whole lines."""

    def write(self, data: Any) -> int:
        wire.write_all(1, data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
        return len(data)


class _Launcher:
    def __init__(self, settings: Settings, command: List[str], with_ranks: bool, sigterm: Sigterm) -> None:
        self._settings, self._command, self._with_ranks, self._sigterm = settings, command, with_ranks, sigterm
        self._own = socket.gethostname()
        self._ranks = local_ranks(settings, lambda event, data: self._monitor.take(self._own, event, data))
        said, self._output = os.pipe()
        self._ranks.add_stream(said, "stderr")
        self._process: Optional[subprocess.Popen[bytes]] = None  # mpirun, or what starts this pod's own ranks
        self._running: Dict[str, Optional[Peer]] = {}  # by address, the pods that have such a process
        self._status = 0  # of the first of those that failed
        self.workers: Dict[str, Peer] = {}  # by the address that mpirun knows
        self._stopping: Set[str] = set()  # those whose ranks have yet to end
        self._leaving: Set[str] = set()
        self._lost: Optional[HvdctrError] = None
        self.switchboard = Switchboard(local_sockets.listen(SOCKET))

    def meet(self) -> None:
        """Wait for the workers' pods, or for those that replace lost ones, and check them."""
        settings = self._settings
        names = settings.workers[1:] if self._with_ranks else settings.workers
        workers = peers.connect(names, settings, list(self.workers.values()))
        self._sigterm.status = 128 + signal.SIGTERM  # no other pod can take over from here on
        self.workers = {each.link.getpeername()[0]: each for each in workers}
        self._checked = _checked(settings, self._command, self._with_ranks, workers)
        self._name = settings.launcher or choice.choose([each.facts for each in self._checked])
        self._address = workers[0].link.getsockname()[0] if workers else "127.0.0.1"
        self._addresses = [self._address] * self._with_ranks + list(self.workers)
        self.switchboard.workers[self._own] = Outlet(lambda routed, data: self._ranks.inspector.take(routed, data))
        for each in workers:
            self.switchboard.workers[each.pod] = Outlet(
                functools.partial(wire.send, each.link.fileno()), each.link.fileno()
            )
        lacking = [each for each in self._checked if not each.facts.programs[choice.MPIRUN]]
        if self._name == choice.MPIRUN and lacking:
            raise HvdctrError("the image has no mpirun", choice.without_mpirun_fix(lacking[0].facts), lacking[0].label)
        checks.enforce(self._checked, settings, self._command[0], self._name)

    def _begin(self, ranks: int, attempt: int) -> None:
        self._status, self._lost = 0, None
        parts = planning.parts(self._name, self._checked, self._addresses, ranks, self._settings)
        for address, part in zip(self._addresses, parts):
            worker = self.workers.get(address)
            if worker:
                worker.ask(Request("prepare", setup=part.setup, attempt=attempt))
            else:
                prepare_ranks(self._ranks, self._settings, self._command, part.setup, attempt)
            if part.start:
                self._running[address] = worker
                if worker:
                    worker.ask(Request("start", start=part.start))
                else:
                    self._process = starts.begin(part.start, self._output)
        if self._name == choice.MPIRUN:
            self._running[self._address] = None
            self._process = starts.begin(self._mpirun(ranks), self._output)

    def _mpirun(self, ranks: int) -> Start:
        hosts = (each if each in self.workers else "localhost" for each in self._addresses)
        argv = ["mpirun", "--allow-run-as-root", "-H", ",".join(f"{host}:{self._settings.slots}" for host in hosts)]
        argv += ["--mca", "plm_rsh_agent", f"/bin/sh {OWN}/rsh", *self._settings.mpirun, "-np", str(ranks)]
        return Start((*argv, *rank_script.COMMAND), {"rsh": _RSH})

    def _note_end(self, address: str, ended: Optional[starts.Ended]) -> None:
        if ended and address in self._running:
            del self._running[address]
            self._status = self._status or ended.status

    def _lose(self, error: HvdctrError) -> None:
        if self._running or self._status:
            self._lost = self._lost or error

    def _forget(self, address: str) -> None:
        worker = self.workers.pop(address)
        self._running.pop(address, None)
        self._stopping.discard(address)
        self._leaving.discard(address)
        self.switchboard.workers.pop(worker.pod, None)
        worker.link.close()

    def _hear(self, address: str) -> bool:
        """Take one frame from a worker. Returns False for the empty one that answers `drain`, and at its loss."""
        frame, worker = None, self.workers[address]
        with contextlib.suppress(OSError):
            frame = wire.receive(worker.link.fileno())
        if not frame:
            self._lose(HvdctrError("the pod was lost", _LOST_FIX, worker.pod))
            self._forget(address)
            return False
        if isinstance(frame[0], Leaving):
            self._lose(HvdctrError("the pod was lost", _LOST_FIX, worker.pod))
            self._leaving.add(address)
        elif isinstance(frame[0], wire.Failure):
            self._lose(HvdctrError(frame[0].fact, frame[0].fix, worker.pod))
        elif isinstance(frame[0], Stopped):
            self._stopping.discard(address)
        elif isinstance(frame[0], starts.Ended):
            self._note_end(address, frame[0])
        elif frame[0] is not None:
            self._monitor.take(worker.pod, *frame)
        return frame[0] is not None

    def _start_daemons(self) -> None:
        for path in OWN.glob("daemon-*"):
            worker = self.workers.get(path.name.partition("-")[2])
            if worker:
                worker.ask(Request("daemon", os.fsdecode(path.read_bytes())))
            path.unlink()

    def _pass_time(self, seconds: float, ending: bool) -> None:
        links = {each.link.fileno(): address for address, each in self.workers.items()}
        for fd in self._ranks.forward([*links, self.switchboard.fd], seconds):
            if fd in links:
                self._hear(links[fd])
        self._note_end(self._address, starts.ended(self._process))
        self._monitor.tick(ending)

    def _follow(self) -> None:
        """Feed the monitor until the ranks have ended, and all that they wrote has come."""
        patience = min(self._settings.start_timeout, _RANKS_SECONDS + len(self._settings.workers))
        deadline = time.monotonic() + patience
        while self._running and not (self._status or self._lost or self._monitor.must_end or self._sigterm.has_come):
            self._start_daemons()
            self._pass_time(0.1, ending=False)
            if not self._monitor.has_begun and time.monotonic() > deadline:  # mpirun would wait for ever
                fact = f"no rank has started within {patience} s: the other pods' daemons may be unable to call back"
                fix = "let the job's pods reach each other on all ports, in any NetworkPolicy or firewall"
                self._lose(HvdctrError(fact, fix))
        if self._running or self._status or self._lost:
            self._stop()
        self._ranks.release()
        self._ranks.drain()
        for address, worker in list(self.workers.items()):
            worker.ask(Request("release"))
            worker.ask(Request("drain"))
            while self._hear(address):
                pass
        for address in list(self._leaving):
            self._forget(address)

    def _stop(self) -> None:
        """Give all ranks their grace, and only then end the launcher."""
        self._status, self._stopping = self._status or 1, set(self.workers)
        grace = self._ranks.stop(self._settings.grace)
        for worker in self.workers.values():
            worker.ask(Request("stop"))
        while not self._ranks.have_stopped():
            self._pass_time(grace.pause, ending=True)
        while self._stopping:
            self._pass_time(0.02, ending=True)
        self._ranks.release()
        for worker in self.workers.values():
            worker.ask(Request("release"))
        if self._process:
            self._process.terminate()
        while self._running:
            self._pass_time(0.02, ending=True)

    def _attempt(self, ranks: int, number: int) -> Optional[HvdctrError]:
        settings = self._settings
        on_gpus = "gpus" not in settings.skipped and all(map(will_use_gpus, self._checked))
        how = job.Settings(
            ranks=ranks,
            launcher=self._name,
            verbose=settings.verbose,
            audit=settings.audit,
            stall_timeout=settings.stall_timeout,
            on_gpus=on_gpus,
            progress_timeout=settings.progress_timeout,
            stdin=settings.stdin,
            launcher_recovers=settings.launcher_recovers,
        )
        HANG.write_bytes(b"")  # of the attempt before
        self._monitor = job.Monitor(how, Printer({"stdout": _Log(), "stderr": _Log()}), {}, self.switchboard, HANG)
        with self._sigterm.deferred():
            self._begin(ranks, number)
            self._follow()
            if self._sigterm.has_come:
                self._monitor.finish()
        return self._monitor.conclude(self._status, self._lost, self._own)

    def run(self, ranks: int) -> List[Note]:
        """Run the job, and again after a failure if that is allowed. Returns the notes of one of our workloads."""
        settings = self._settings
        restarts = Restarts(settings.max_restarts, None if settings.bench else ATTEMPTS)
        while True:
            restarts.begin([each.label for each in self._checked])
            cause = self._attempt(ranks, len(restarts.attempts))
            restarts.end(str(cause) if cause else None, self._monitor.troubled_at)
            if not cause:
                return self._monitor.notes
            if self._lost and settings.retries_any_error:  # --retry is for the command, and waits for no pod
                raise cause
            restarts.allow(cause, None if settings.retries_any_error else self._monitor.symptom(cause))
            if self._lost:
                self.meet()


def launch(settings: Settings, command: List[str], with_ranks: bool, sigterm: Sigterm) -> None:
    launcher, status = _Launcher(settings, command, with_ranks, sigterm), 1
    try:
        launcher.meet()
        _run(launcher, settings, with_ranks)
        status = 0
    except HvdctrError as error:
        status = error.exit_status
        raise
    finally:
        # After these, Kubernetes would start us again. Workers that are not told of the end fail, which ends the Job.
        for each in launcher.workers.values() if status not in (REPLACE_ME, 128 + signal.SIGKILL) else ():
            each.ask(Request("end"))


def _checked(settings: Settings, command: List[str], with_ranks: bool, workers: List[Peer]) -> List[Checked]:
    """What each worker has found in its pod. The first that cannot work is raised."""
    own = look_around(settings, command) if with_ranks else problem(settings)
    found = [(socket.gethostname(), own), *((each.pod, each.found) for each in workers)]
    checked: List[Checked] = []
    for pod, each in found:
        if isinstance(each, wire.Failure):
            raise HvdctrError(each.fact, each.fix, pod)
        if each:
            checked.append(Checked(pod, settings.ranks[len(checked)], each))
    return checked


def _run(launcher: _Launcher, settings: Settings, with_ranks: bool) -> None:
    if settings.tensorboard and with_ranks:
        start_tensorboard(settings.logdir)
    elif settings.tensorboard:  # where the first rank writes
        next(iter(launcher.workers.values())).ask(Request("tensorboard"))
    with launcher.switchboard:
        notes = [note for count in settings.counts for note in launcher.run(count)]
    if settings.bench:
        _report(notes, settings.counts, **settings.bench)


def _report(notes: List[Note], counts: List[int], name: str, limits: Any, as_json: bool, **files: Any) -> None:
    text, findings = bench.report(name, notes, counts, limits, as_json, files["save"], files["plot"])
    wire.write_all(1, f"{text}\n".encode())
    first_error = next((each for each in findings if each["level"] == "error"), None)
    for each in findings:
        if each is not first_error:
            messages.note(wording.worded(each))
    if first_error:
        raise HvdctrError(wording.stated(first_error), first_error["fix"])
