"""The user's running jobs, named or not. Each has a folder that says where its controller listens."""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from hvdctr.core import pulse, report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch.spec import JobSpec
from hvdctr.remote.common import folders, local_sockets
from hvdctr.remote.common.files import remove_tree, write_file
from hvdctr.remote.monitor.switchboard import Switchboard

FORMAT = 1
_ENTRY, _PULSE = "job.json", "pulse"


@dataclass(frozen=True)
class Entry:
    name: str
    command: list[str]
    machine: str  # the controller's
    socket: str  # there, in a folder that only the user can enter
    slurm_job: str | None  # if the controller runs on a node of one
    slurm_node: str | None
    started: float = field(default_factory=time.time)
    format: int = FORMAT


@dataclass(frozen=True)
class Announced:
    """The ways in which other commands reach a job. By default, none leads anywhere."""

    switchboard: Switchboard = field(default_factory=Switchboard)
    hang_file: Path | None = None
    stop_asked: threading.Event = field(default_factory=threading.Event)


def _home() -> Path:
    return folders.state() / "running"


def hang_file(name: str) -> Path:
    return _home() / name / "hang"


@contextlib.contextmanager
def announced(name: str, job: JobSpec) -> Iterator[Announced]:
    """Let the job be found and reached while the block runs. It runs even if that cannot be arranged."""
    with contextlib.ExitStack() as undo:
        server, stop_asked = None, threading.Event()
        try:
            load_all()
            path = folders.run() / f"job-{secrets.token_hex(8)}.socket"
            node = os.environ.get("SLURMD_NODENAME")
            slurm_job = os.environ.get("SLURM_JOB_ID") if node else None
            entry = Entry(name, list(job.command), socket.gethostname(), str(path), slurm_job, node)
            undo.callback(_remove, _home() / name, entry)
            undo.enter_context(pulse.beating(_home() / name / _PULSE, stop_asked.set))
            server = local_sockets.listen(path)
            write_file(_home() / name / _ENTRY, json.dumps(asdict(entry)).encode())
        except (OSError, HvdctrError) as error:
            report.warn(f"stacks, top and shell will not find this job: {error}", "see to that folder")
        yield Announced(undo.enter_context(Switchboard(server)), hang_file(name), stop_asked)


def ask_to_stop(name: str, seconds: float) -> bool:
    """Returns whether the job's ranks have ended within this time."""
    return pulse.ask_to_stop(_home() / name / _PULSE, seconds)


def _remove(folder: Path, entry: Entry) -> None:
    with contextlib.suppress(OSError):
        remove_tree(folder)
        if entry.machine == socket.gethostname():
            os.unlink(entry.socket)


def load_all() -> list[Entry]:
    """What controllers that were killed have left is removed on the way."""
    found = []
    for path in sorted(_home().glob(f"*/{_ENTRY}")):
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):  # it is ending, or is a newer hvdctr's
            entry = Entry(**json.loads(path.read_bytes()))
            if pulse.is_live(path.with_name(_PULSE)):
                found.append(entry)
            elif entry.machine == socket.gethostname() or _is_long_dead(path.with_name(_PULSE)):
                _remove(path.parent, entry)
    return found


def _is_long_dead(path: Path) -> bool:
    """Another machine's clock may differ, or its file system stall."""
    return not path.exists() or time.time() > path.stat().st_mtime + 86400
