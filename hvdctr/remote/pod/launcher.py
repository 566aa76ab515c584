"""The launcher's pod: it waits for the workers, runs mpirun, and gives the job's output to the monitor."""

import contextlib
import io
import os
import socket
import subprocess
import time
from typing import Any, Dict, List

from ...workloads.notes import Note
from ...workloads.reports import bench, wording
from .. import messages
from ..common import wire
from ..common.errors import HvdctrError
from ..job import rank_script
from ..monitor import job
from ..monitor.printer import Printer
from . import CONTROL_PORT, GIVEN, OWN, SSH_PORT
from .common import DRAIN, START_TENSORBOARD, Settings, local_ranks, read_json, require, start_tensorboard, watch_link

_RANKS_SECONDS = 120  # for mpirun to start a rank, once all pods are up


class _Log(io.BytesIO):
    """The pod's stdout. Each state of a progress bar becomes a line, since a pod's log shows only whole lines."""

    def write(self, data: Any) -> int:
        wire.write_all(1, data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
        return len(data)


def _connect(names: List[str], settings: Settings) -> Dict[socket.socket, str]:
    """A link to each worker, with its pod's name. Such a name resolves only some time after the pod has started."""
    links, problems, started, told = {}, [], time.monotonic(), False
    for name in names:
        pod, answer = name.partition(".")[0], None
        while True:
            with contextlib.suppress(OSError):
                link = socket.create_connection((name, CONTROL_PORT), 5)
                link.sendall((GIVEN / "token").read_bytes())
                answer = wire.receive(link.fileno(), lambda _, size: link.recv(size))  # noqa: B023
            if answer:
                break
            if time.monotonic() > started + settings.start_timeout:
                fix = "see why it does not run with `hvdctr get`, and that no NetworkPolicy parts the pods"
                raise HvdctrError(f"it has not answered within {settings.start_timeout} s", fix, pod)
            if not told and time.monotonic() > started + 15:
                messages.note(f"waiting for {pod}")
                told = True
            time.sleep(0.3)
        watch_link(link, settings)
        links[link] = pod
        if answer[0]:
            problems.append(HvdctrError(answer[0].fact, answer[0].fix, pod))
    if problems:  # only now, so that every worker learns of the end
        raise problems[0]
    return links


class _Launcher:
    def __init__(self, settings: Settings, links: Dict[socket.socket, str], argv: List[str]) -> None:
        self._settings, self._links, self._argv, self._own = settings, links, argv, socket.gethostname()
        self._ranks = local_ranks(settings, lambda event, data: self._monitor.take(self._own, event, data))
        said, self._mpiruns_output = os.pipe()
        self._ranks.add_stream(said, "stderr")

    def _hear(self, link: socket.socket) -> bool:
        """Take one frame from a worker. Returns False for the empty one that answers DRAIN."""
        frame = None
        with contextlib.suppress(OSError):
            frame = wire.receive(link.fileno())
        if not frame:
            fix = "see with `hvdctr get` whether it was evicted or ran out of memory"
            raise HvdctrError("the pod was lost", fix, self._links.pop(link))
        if frame[0]:
            self._monitor.take(self._links[link], *frame)
        return frame[0] is not None

    def _follow(self, mpirun: "subprocess.Popen[bytes]") -> None:
        """Feed the monitor until mpirun has exited, and all that its ranks wrote has come."""
        links = {link.fileno(): link for link in self._links}
        patience = min(self._settings.start_timeout, _RANKS_SECONDS + len(self._settings.workers))
        deadline, ending = time.monotonic() + patience, False
        while mpirun.poll() is None:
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
        for link in list(self._links):
            with contextlib.suppress(OSError):  # receiving will tell
                link.sendall(DRAIN)
            while self._hear(link):
                pass

    def run(self, ranks: int) -> List[Note]:
        """Run the job, again after a failure if --retry allows that. Returns the notes of one of our workloads."""
        settings, retries = self._settings, self._settings.retry
        argv, env = [*self._argv, "-np", str(ranks), *rank_script.COMMAND], read_json(OWN / "environment.json")
        how = job.Settings(ranks, verbose=settings.verbose, audit=settings.audit, stall_timeout=settings.stall_timeout)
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


def launch(settings: Settings, with_ranks: bool) -> None:
    links = _connect(settings.workers[1:] if with_ranks else settings.workers, settings)
    require(settings, ["mpirun", "ssh"] if links else ["mpirun"])
    if settings.tensorboard and with_ranks:
        start_tensorboard(settings.logdir)
    elif settings.tensorboard:  # where the first rank writes
        next(iter(links)).sendall(START_TENSORBOARD)
    hosts = (["localhost"] if with_ranks else []) + [link.getpeername()[0] for link in links]
    ssh = f"-p {SSH_PORT} -F /dev/null -i {OWN}/key -oBatchMode=yes -oStrictHostKeyChecking=yes -oCheckHostIP=no"
    ssh += f" -oHostKeyAlias=worker -oUserKnownHostsFile={GIVEN}/known_hosts"
    argv = ["mpirun", "--allow-run-as-root", "-H", ",".join(f"{host}:{settings.slots}" for host in hosts)]
    launcher = _Launcher(settings, links, [*argv, "--mca", "plm_rsh_args", ssh, *settings.mpirun])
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
