"""The launcher's pod: it waits for the workers, runs mpirun, and gives the job's output to the monitor."""

import contextlib
import io
import os
import signal
import socket
import subprocess
import sys
import time
from typing import Any, List

from ...workloads.notes import Note
from ...workloads.reports import bench, wording
from .. import messages
from ..checks.driver import will_use_gpus
from ..checks.findings import Checked
from ..common import wire
from ..common.errors import HvdctrError
from ..common.files import write_private
from ..job import rank_script
from ..monitor import job
from ..monitor.printer import Printer
from . import OWN, REPLACE_ME, checks, peers
from .common import Request, Settings, local_ranks, look_around, problem, read_json, start_tensorboard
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
    def __init__(self, settings: Settings, workers: List[Peer], argv: List[str], on_gpus: bool) -> None:
        self._settings, self._argv, self._own, self._on_gpus = settings, argv, socket.gethostname(), on_gpus
        self._workers = {each.link.getpeername()[0]: each for each in workers}  # by the address that mpirun knows
        self._ranks = local_ranks(settings, lambda event, data: self._monitor.take(self._own, event, data))
        said, self._mpiruns_output = os.pipe()
        self._ranks.add_stream(said, "stderr")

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
        if frame[0]:
            self._monitor.take(worker.pod, *frame)
        return frame[0] is not None

    def _start_daemons(self) -> None:
        for path in OWN.glob("daemon-*"):
            self._workers[path.name.partition("-")[2]].ask(Request("daemon", os.fsdecode(path.read_bytes())))
            path.unlink()

    def _follow(self, mpirun: "subprocess.Popen[bytes]") -> None:
        """Feed the monitor until mpirun has exited, and all that its ranks wrote has come."""
        links = {each.link.fileno(): address for address, each in self._workers.items()}
        patience = min(self._settings.start_timeout, _RANKS_SECONDS + len(self._settings.workers))
        deadline, ending = time.monotonic() + patience, False
        while mpirun.poll() is None:
            self._start_daemons()
            for fd in self._ranks.forward(list(links), 0.1):
                self._hear(links[fd])
            self._monitor.tick(ending)
            if self._monitor.stalled and not ending:
                mpirun.terminate()
                ending = True
            if not self._monitor.has_begun and time.monotonic() > deadline:  # mpirun would wait for ever
                fact = f"no rank has started within {patience} s: the other pods' daemons may be unable to call back"
                raise HvdctrError(
                    fact, "let the job's pods reach each other on all ports, in any NetworkPolicy or firewall"
                )
        if mpirun.returncode:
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
        argv, env = [*self._argv, "-np", str(ranks), *rank_script.COMMAND], read_json(OWN / "environment.json")
        how = job.Settings(ranks, verbose=settings.verbose, audit=settings.audit, stall_timeout=settings.stall_timeout)
        how = how._replace(on_gpus=self._on_gpus)
        while True:
            self._monitor = job.Monitor(how, Printer({"stdout": _Log(), "stderr": _Log()}), {})
            output, lost = self._mpiruns_output, None
            mpirun = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            try:
                self._follow(mpirun)
            except HvdctrError as error:
                mpirun.terminate()
                lost = None if mpirun.returncode == 0 else error
                with contextlib.suppress(HvdctrError):  # the other pods' last words may explain it
                    self._drain()
            status = mpirun.returncode or 0
            cause = self._monitor.conclude(status if status >= 0 else 128 - status, lost, self._own)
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
    own = look_around(settings, command, ["mpirun"]) if with_ranks else problem(settings, ["mpirun"])
    found = [(socket.gethostname(), own), *((each.pod, each.found) for each in workers)]
    checked: List[Checked] = []
    for pod, each in found:
        if isinstance(each, wire.Failure):
            raise HvdctrError(each.fact, each.fix, pod)
        if each:
            checked.append(Checked(pod, settings.ranks[len(checked)], each))
    return checked


def _run(settings: Settings, command: List[str], with_ranks: bool, workers: List[Peer]) -> None:
    checked = _checked(settings, command, with_ranks, workers)
    checks.enforce(checked, settings, command[0])
    if settings.tensorboard and with_ranks:
        start_tensorboard(settings.logdir)
    elif settings.tensorboard:  # where the first rank writes
        workers[0].ask(Request("tensorboard"))
    write_private(OWN, {"rsh": _RSH})
    hosts = (["localhost"] if with_ranks else []) + [each.link.getpeername()[0] for each in workers]
    argv = ["mpirun", "--allow-run-as-root", "-H", ",".join(f"{host}:{settings.slots}" for host in hosts)]
    argv += ["--mca", "plm_rsh_agent", f"/bin/sh {OWN}/rsh", *settings.mpirun]
    on_gpus = "gpus" not in settings.skipped and all(map(will_use_gpus, checked))
    launcher = _Launcher(settings, workers, argv, on_gpus)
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
