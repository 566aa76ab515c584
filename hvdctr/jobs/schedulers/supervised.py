"""Jobs that a supervisor of ours runs and records: on ssh hosts, and inside a Slurm job.

It may run on another machine that shares the folder. So it shows that it lives, and is asked to stop, through files.
"""

import atexit
import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace

from hvdctr.core.errors import HvdctrError
from hvdctr.jobs import logs as log_files
from hvdctr.jobs.records import ENDED, Record, load
from hvdctr.jobs.schedulers.base import Instance, Status
from hvdctr.launch.spec import Running
from hvdctr.remote.common import reaper
from hvdctr.remote.common.files import write_file

_PULSE, _STOP = "pulse", "stop"
_PULSE_SECONDS = 0.5
_STALE_SECONDS = 180  # NFS caches a file's time for a minute, and clocks differ
_STOP_SECONDS = 600  # results may be on their way back


def _signature() -> str:
    return f"{socket.gethostname()}\n{reaper.identity(os.getpid())}"


@contextlib.contextmanager
def recording(record: Record) -> Iterator[Callable[[Running], None]]:
    """Keeps the record while the block runs the job. Gives what is to be called once that has started."""
    pulse = record.folder / _PULSE
    write_file(pulse, _signature().encode())
    atexit.register(pulse.unlink, missing_ok=True)  # only then are the last lines in the log
    threading.Thread(target=_stay_in_touch, args=(record,), daemon=True).start()
    record = record.save(state="starting", launcher=socket.gethostname(), ended=None, exit_status=None, error=None)

    def started(running: Running) -> None:
        nonlocal record
        hosts = [asdict(each) for each in running.placements]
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
    except (KeyboardInterrupt, SystemExit) as ending:
        state, status = "stopped", getattr(ending, "code", 128 + signal.SIGINT)
        raise
    finally:
        if record.folder.exists():
            record.save(state=state, exit_status=status, error=error, ended=time.time())


def _stay_in_touch(record: Record) -> None:
    asked = False
    while True:
        time.sleep(_PULSE_SECONDS)
        with contextlib.suppress(OSError):
            os.utime(record.folder / _PULSE)
            if not asked and _STOP in os.listdir(record.folder):  # a listing gets past NFS's memory of a missing file
                asked = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def is_live(record: Record) -> bool:
    pulse = record.folder / _PULSE
    try:
        machine, _, identity = pulse.read_text().partition("\n")
        age = time.time() - pulse.stat().st_mtime
    except FileNotFoundError:
        return record.launcher is None and record.state not in ENDED and time.time() < record.created + 10
    here = machine == socket.gethostname() and identity.split()[3:] == _signature().split()[4:]
    return bool(reaper.live_pid(identity)) if here else age < _STALE_SECONDS


def has_fresh_pulse(record: Record) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return abs(time.time() - (record.folder / _PULSE).stat().st_mtime) < 10 * _PULSE_SECONDS
    return False


def instances(record: Record) -> tuple[Instance, ...]:
    state = "ended" if record.state in ENDED else record.state
    workers = (
        Instance(f"worker-{index}", "worker", each["host"], state, tuple(each["ranks"]))
        for index, each in enumerate(record.hosts)
    )
    return (Instance("launcher", "launcher", record.launcher, record.state), *workers)


def describe(record: Record) -> Status:
    live = is_live(record)
    record = load(record.name)  # it may have ended just now
    if not live and record.state not in ENDED:
        error = f"its supervisor on {record.launcher} has died, or that machine has; the workers end without it"
        record = replace(record, state="lost", error=error)
    record = replace(record, tensorboard=None) if record.state in ENDED else record
    return Status(record, instances(record))


def logs(record: Record, rank: int | None, tail: int | None, follow: bool) -> Iterator[bytes]:
    return log_files.read(record.log, rank, tail, lambda: follow and is_live(record))


def stop(record: Record) -> None:
    (record.folder / _STOP).touch()
    deadline = time.monotonic() + _STOP_SECONDS
    while is_live(record):
        if time.monotonic() > deadline:
            fix = f"see `hvdctr logs {record.name}`, and whether that machine or one of its file systems hangs"
            raise HvdctrError(f"the job's supervisor has not ended within {_STOP_SECONDS} s", fix, record.launcher)
        time.sleep(0.05)
