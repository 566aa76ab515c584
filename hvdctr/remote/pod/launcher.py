"""The launcher's pod: it waits for the workers, has the ranks started, and gives the job's output to the monitor."""

import contextlib
import functools
import io
import os
import signal
import socket
import subprocess
import sys
import time
from typing import Any, Dict, List, Optional, Sequence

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
from ..monitor.switchboard import Outlet, Switchboard
from . import HANG, OWN, REPLACE_ME, SOCKET, checks, peers, planning, starts
from .common import (
    Request,
    Settings,
    local_ranks,
    look_around,
    problem,
    start_tensorboard,
    write_rank_script,
)
from .peers import Peer

_RANKS_SECONDS = 120  # for mpirun to start a rank, once all pods are up
# mpirun's stand-in for ssh. It leaves the line that starts a daemon where we look for it, and we pass it on.
_RSH = f'host=$1; shift; printf %s "$*" >{OWN}/.$host && mv {OWN}/.$host {OWN}/daemon-$host\n'


class _Log(io.BytesIO):
    """The pod's stdout. Each state of a progress bar becomes a line, since a pod's log shows only whole lines."""

    def write(self, data: Any) -> int:
        wire.write_all(1, data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
        return len(data)


class _Launcher:
    def __init__(self, settings: Settings, command: List[str], workers: List[Peer], checked: List[Checked]) -> None:
        """`checked` has this pod first if it runs ranks itself, and then the workers."""
        self._settings, self._command, self._checked, self._own = settings, command, checked, socket.gethostname()
        self._name = settings.launcher or choice.choose([each.facts for each in checked])
        self._workers = {each.link.getpeername()[0]: each for each in workers}  # by the address that mpirun knows
        self._address = workers[0].link.getsockname()[0] if workers else "127.0.0.1"
        self._addresses = [self._address] * (len(checked) - len(workers)) + list(self._workers)
        self._ranks = local_ranks(settings, lambda event, data: self._monitor.take(self._own, event, data))
        said, self._output = os.pipe()
        self._ranks.add_stream(said, "stderr")
        self._process: Optional[subprocess.Popen[bytes]] = None  # mpirun, or what starts this pod's own ranks
        self._running: Dict[str, Optional[Peer]] = {}  # by address, the pods that have such a process
        self._status = 0  # of the first of those that failed
        self.switchboard = Switchboard(local_sockets.listen(SOCKET))
        self.switchboard.workers[self._own] = Outlet(lambda routed, data: self._ranks.inspector.take(routed, data))
        for each in workers:
            self.switchboard.workers[each.pod] = Outlet(
                functools.partial(wire.send, each.link.fileno()), each.link.fileno()
            )

    def check(self) -> None:
        lacking = [each for each in self._checked if not each.facts.programs[choice.MPIRUN]]
        if self._name == choice.MPIRUN and lacking:
            raise HvdctrError("the image has no mpirun", choice.without_mpirun_fix(lacking[0].facts), lacking[0].label)
        checks.enforce(self._checked, self._settings, self._command[0], self._name)

    def _begin(self, parts: Sequence[planning.Part], ranks: int) -> None:
        self._status = 0
        for address, part in zip(self._addresses, parts):
            worker = self._workers.get(address)
            if worker:
                worker.ask(Request("prepare", setup=part.setup))
            else:
                write_rank_script(self._settings, self._command, part.setup)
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
        hosts = (each if each in self._workers else "localhost" for each in self._addresses)
        argv = ["mpirun", "--allow-run-as-root", "-H", ",".join(f"{host}:{self._settings.slots}" for host in hosts)]
        argv += ["--mca", "plm_rsh_agent", f"/bin/sh {OWN}/rsh", *self._settings.mpirun, "-np", str(ranks)]
        return Start((*argv, *rank_script.COMMAND), {"rsh": _RSH})

    def _note_end(self, address: str, ended: Optional[starts.Ended]) -> None:
        if ended and address in self._running:
            del self._running[address]
            if ended.status and not self._status:
                self._status = ended.status
                self._stop()

    def _stop(self) -> None:
        if self._process:
            self._process.terminate()
        for worker in filter(None, self._running.values()):
            worker.ask(Request("stop"))

    def _hear(self, address: str) -> bool:
        """Take one frame from a worker. Returns False for the empty one that answers `drain`."""
        frame, worker = None, self._workers[address]
        with contextlib.suppress(OSError):
            frame = wire.receive(worker.link.fileno())
        if not frame:
            del self._workers[address]
            fix = "see with `hvdctr get` whether it was evicted or ran out of memory"
            raise HvdctrError("the pod was lost", fix, worker.pod)
        if isinstance(frame[0], wire.Failure):
            raise HvdctrError(frame[0].fact, frame[0].fix, worker.pod)
        if isinstance(frame[0], starts.Ended):
            self._note_end(address, frame[0])
        elif frame[0]:
            self._monitor.take(worker.pod, *frame)
        return frame[0] is not None

    def _start_daemons(self) -> None:
        for path in OWN.glob("daemon-*"):
            self._workers[path.name.partition("-")[2]].ask(Request("daemon", os.fsdecode(path.read_bytes())))
            path.unlink()

    def _follow(self) -> None:
        """Feed the monitor until the ranks have ended, and all that they wrote has come."""
        links = {each.link.fileno(): address for address, each in self._workers.items()}
        patience = min(self._settings.start_timeout, _RANKS_SECONDS + len(self._settings.workers))
        deadline, ending = time.monotonic() + patience, False
        while self._running:
            self._start_daemons()
            for fd in self._ranks.forward([*links, self.switchboard.fd], 0.1):
                if fd in links:
                    self._hear(links[fd])
            self._note_end(self._address, starts.ended(self._process))
            self._monitor.tick(ending)
            if self._monitor.stalled and not ending:
                self._stop()
                ending = True
            if not self._monitor.has_begun and time.monotonic() > deadline:  # mpirun would wait for ever
                fact = f"no rank has started within {patience} s: the other pods' daemons may be unable to call back"
                raise HvdctrError(
                    fact, "let the job's pods reach each other on all ports, in any NetworkPolicy or firewall"
                )
        if self._status:
            time.sleep(1)  # a pod that is being deleted loses its ranks just before its link
        self._drain()

    def _drain(self) -> None:
        self._ranks.drain()
        for address, worker in list(self._workers.items()):
            worker.ask(Request("drain"))
            while self._hear(address):
                pass

    def run(self, ranks: int) -> List[Note]:
        """Run the job, again after a failure if --retry allows that. Returns the notes of one of our workloads."""
        settings, retries = self._settings, self._settings.retry
        parts = planning.parts(self._name, self._checked, self._addresses, ranks, settings)
        on_gpus = "gpus" not in settings.skipped and all(map(will_use_gpus, self._checked))
        how = job.Settings(ranks, self._name, settings.verbose, False, settings.audit, settings.stall_timeout, on_gpus)
        how = how._replace(progress_timeout=settings.progress_timeout, stdin=settings.stdin)
        while True:
            printer, lost = Printer({"stdout": _Log(), "stderr": _Log()}), None
            HANG.write_bytes(b"")  # of the attempt before
            self._monitor = job.Monitor(how, printer, {}, self.switchboard, HANG)
            self._begin(parts, ranks)
            try:
                self._follow()
            except HvdctrError as error:
                lost = error if self._running or self._status else None
                self._stop()
                with contextlib.suppress(HvdctrError):  # the other pods' last words may explain it
                    self._drain()
            cause = self._monitor.conclude(self._status, lost, self._own)
            if not cause:
                return self._monitor.notes
            if lost or not retries:
                raise cause
            messages.warn(f"the job failed with status {cause.exit_status}, and is run again: {cause}")
            retries -= 1


def launch(settings: Settings, command: List[str], with_ranks: bool) -> None:
    workers = peers.connect(settings.workers[1:] if with_ranks else settings.workers, settings)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # no other pod can take over from here on
    status = 1
    try:
        _run(settings, command, with_ranks, workers)
        status = 0
    except HvdctrError as error:
        status = error.exit_status
        raise
    finally:
        # After these, Kubernetes would start us again. Workers that are not told of the end fail, which ends the Job.
        for each in workers if status not in (REPLACE_ME, 128 + signal.SIGKILL) else ():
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


def _run(settings: Settings, command: List[str], with_ranks: bool, workers: List[Peer]) -> None:
    launcher = _Launcher(settings, command, workers, _checked(settings, command, with_ranks, workers))
    launcher.check()
    if settings.tensorboard and with_ranks:
        start_tensorboard(settings.logdir)
    elif settings.tensorboard:  # where the first rank writes
        workers[0].ask(Request("tensorboard"))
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
