"""Jobs that a supervisor of ours runs and records: on ssh hosts, and inside a Slurm job.

It may run on another machine that shares the folder. So it shows that it lives, and is asked to stop, through files.
"""

import atexit
import contextlib
import os
import signal
import socket
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from hvdctr.cluster.transport import srun
from hvdctr.core import pulse, report
from hvdctr.core.errors import HvdctrError, exit_status_of
from hvdctr.core.names import new_name
from hvdctr.jobs.records import ENDED, Record, checked_name
from hvdctr.jobs.schedulers.base import Instance, Request, Scheduler

if TYPE_CHECKING:  # `list` and `logs` need not load all that launches a job
    from hvdctr.launch.execute import Running
    from hvdctr.launch.spec import JobSpec

_PULSE = "pulse"
_TENSORBOARD_SECONDS = 60  # for it to start


class Requeued(SystemExit):
    """The job is back in its scheduler's queue."""


def new_record(job: "JobSpec", backend: str, again: list[str]) -> Record:
    """A job's first record. `again` has the flags with which `hvdctr tensorboard` can see its files."""
    own = job.own_workers
    return Record(
        name=checked_name(job.name or new_name(job.title)),
        backend=backend,
        command=list(job.command),
        image=own.image if own else None,
        workdir=job.folder,
        logdir=job.logdir,
        details={
            "again": again,
            "files_are_here": bool(own and (own.sync or srun.allocated_nodes())),
            "grace": job.connect.grace,
        },
    )


@contextlib.contextmanager
def recording(record: Record) -> Iterator[Callable[["Running"], None]]:
    """Keep the record up to date while the block runs the job. Yields what to call once that has started."""
    until_exit = contextlib.ExitStack()
    until_exit.enter_context(pulse.beating(record.folder / _PULSE, _stop))
    atexit.register(until_exit.close)  # only then are the last lines in the log
    record = record.save(state="starting", launcher=socket.gethostname(), ended=None, exit_status=None, error=None)

    def started(running: "Running") -> None:
        nonlocal record
        hosts = [asdict(each) | {"port": port} for each, port in zip(running.placements, running.ports, strict=True)]
        record = record.save(
            state="running", hosts=hosts, digest=running.digest, commit=running.commit, tensorboard=running.tensorboard
        )

    state, status, error = "failed", 1, None
    try:
        yield started
        state, status = "succeeded", 0
    except HvdctrError as failure:
        status, error = failure.exit_status, str(failure)
        raise
    except Requeued:
        state = "pending"
        raise
    except (KeyboardInterrupt, SystemExit) as ending:
        state, status = "stopped", exit_status_of(ending)
        raise
    finally:
        if record.folder.exists() and state == "pending":
            record.save(state=state)
        elif record.folder.exists():
            record.save(state=state, exit_status=status, error=error, ended=time.time())


def _stop() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def ask_to_stop(record: Record, seconds: float) -> bool:
    """Ask the job's supervisor to end it. Returns whether that has happened within its grace and this time."""
    while is_live(record) and not (record.folder / _PULSE).exists():  # it is just starting
        time.sleep(0.05)
    return pulse.ask_to_stop(record.folder / _PULSE, seconds + record.details.get("grace", 0))


def is_live(record: Record) -> bool:
    if (record.folder / _PULSE).exists():
        return pulse.is_live(record.folder / _PULSE)
    return record.launcher is None and record.state not in ENDED and time.time() < record.created + 10


def has_fresh_pulse(record: Record) -> bool:
    return pulse.is_fresh(record.folder / _PULSE)


def instances(record: Record) -> tuple[Instance, ...]:
    state = "ended" if record.state in ENDED else record.state
    workers = (
        Instance(f"worker-{index}", "worker", each["host"], state, tuple(each["ranks"]), each.get("port"))
        for index, each in enumerate(record.hosts)
    )
    return (Instance("launcher", "launcher", record.launcher, record.state), *workers)


class Supervised(Scheduler[Request]):
    """What the schedulers of such jobs have in common."""

    def hang(self, record: Record) -> str:
        from hvdctr.launch.inside import running

        with contextlib.suppress(FileNotFoundError):
            return running.hang_file(record.name).read_text(errors="replace")
        return ""

    def tensorboard(self, record: Record, logdir: str | None, port: int) -> None:
        record = self.describe(record).record
        if not record.hosts:
            raise HvdctrError(f"{record.name} has not started", f"`hvdctr get {record.name}` tells why")
        if not record.tensorboard or logdir:
            _start_another(record, logdir or record.logdir or ".")
        elif _answers(record.tensorboard):
            print(record.tensorboard)
        else:
            _tunnel(record, urllib.parse.urlsplit(record.tensorboard), port)


def _answers(url: str) -> bool:
    """Whether we can connect. A refusal is waited out: the host is reached, and TensorBoard is starting."""
    parts, deadline = urllib.parse.urlsplit(url), time.monotonic() + _TENSORBOARD_SECONDS
    while time.monotonic() < deadline:
        try:
            socket.create_connection((parts.hostname, parts.port or 80), 3).close()
        except ConnectionRefusedError:
            time.sleep(0.3)
        except OSError:
            break
        else:
            return True
    return False


def _tunnel(record: Record, url: urllib.parse.SplitResult, port: int) -> None:
    with socket.create_server(("127.0.0.1", port)) as trial:
        port = trial.getsockname()[1]
    host = record.hosts[0]["host"]
    config = [word.partition("=")[2] for word in record.details["again"] if word.startswith("--ssh-config=")]
    report.note(f"{url.netloc} cannot be reached from here, so ssh to {host} carries it; Ctrl-C ends that")
    print(f"http://127.0.0.1:{port}{url.path}", flush=True)
    with contextlib.suppress(OSError):
        os.chdir(record.workdir or ".")
    forward = f"-L127.0.0.1:{port}:127.0.0.1:{url.port}"
    os.execvp(
        "ssh", ["ssh", "-N", "-oExitOnForwardFailure=yes", forward, *(f"-F{each}" for each in config), "--", host]
    )


def _start_another(record: Record, logdir: str) -> None:
    """Start a TensorBoard beside a job that only sleeps, with the same image and files as this one."""
    host = "localhost" if record.details["files_are_here"] else record.hosts[0]["host"]
    os.chdir(record.workdir or ".")
    line = [*record.details["again"], *(["--gpus=0"] if record.image else []), f"--hosts={host}:1", "--skip-check=all"]
    report.note(f"starting a TensorBoard on {host}; Ctrl-C ends it")
    argv = [sys.executable, "-m", "hvdctr", "launch", *line, "--tensorboard", f"--logdir={logdir}", "sleep", "infinity"]
    os.execve(argv[0], argv, os.environ | {"PWD": record.workdir or os.getcwd()})
