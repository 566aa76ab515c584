"""Finding the running job that a command means, and connecting to its controller."""

import contextlib
import select
import shlex
import socket
import threading
from collections.abc import Callable

from hvdctr.cluster.fleet import Fleet
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.transport.connection import Connection
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.jobs import records, schedulers
from hvdctr.jobs.records import ENDED, Record
from hvdctr.launch.inside import running
from hvdctr.launch.inside.client import Client
from hvdctr.launch.inside.running import Entry
from hvdctr.remote.common import wire
from hvdctr.remote.inspection import line
from hvdctr.remote.inspection.messages import PIECE, Views


def reach(name: str | None) -> Client:
    """The job of this name, or without one the user's only running job."""
    entries = {each.name: each for each in running.load_all()}
    if name is None:
        in_pods = {each.name: each.command for each in _running_in_pods()}
        name = the_only_one({each.name: each.command for each in entries.values()} | in_pods)
    if name in entries:
        return Client(_connect(entries[name]))
    record = schedulers.describe(records.load(name)).record
    if record.state != "running":
        raise HvdctrError(f"{name} is not running: its status is {record.state}", f"`hvdctr get {name}` tells more")
    return Client(schedulers.of(record).connect(record))


class Looks:
    """Keeps the connection to the job that was last looked into, since a new one may cost a login or a Slurm step."""

    def __init__(self) -> None:
        self._lock, self._opened = threading.Lock(), contextlib.ExitStack()
        self._last: tuple[str, Client] | None = None

    def look(self, name: str, what: str) -> Views:
        with self._lock:
            last, self._last = self._last, None
            if not last or last[0] != name:
                self._opened.close()
                last = name, self._opened.enter_context(reach(name))
            views = last[1].look(what)
            self._last = last
            return views


def unnamed_records() -> list[Record]:
    """Stand-ins for the running jobs that have no record."""
    return [
        Record(each.name, "ssh", each.command, each.started, "running", launcher=each.machine)
        for each in running.load_all()
        if not records.exists(each.name)
    ]


def _running_in_pods() -> list[Record]:
    found = []
    for record in records.load_all():
        if record.backend == "k8s" and record.state not in ENDED:
            with contextlib.suppress(HvdctrError):  # its cluster is down, and the others may still be meant
                found.append(schedulers.describe(record).record)
    return [each for each in found if each.state == "running"]


def the_only_one(commands: dict[str, list[str]]) -> str:
    if not commands:
        raise HvdctrError("you have no running job", "`hvdctr list` shows those that wait, or have ended")
    if len(commands) > 1:
        listed = "\n".join(report.printable(f"{name}: {shlex.join(words)[:80]}") for name, words in commands.items())
        raise UsageError("you have several running jobs", "name one of these", detail=listed)
    return next(iter(commands))


def _connect(entry: Entry) -> socket.socket:
    """On the controller's machine, directly. From elsewhere, or past a Slurm job's own /tmp, through an agent there."""
    if entry.machine == socket.gethostname():
        try:
            return line.connect(entry.socket)
        except HvdctrError:
            if not entry.slurm_job:
                raise
    with contextlib.ExitStack() as opened:
        fleet = opened.enter_context(Fleet(ConnectOptions(allocation=entry.slurm_job)))
        connection = fleet.to_host(Host(entry.slurm_node or entry.machine))
        connection.begin(line.carry, entry.socket)
        connection.receive()
        ours, theirs = socket.socketpair()
        threading.Thread(target=_carry, args=(ours, connection, opened.pop_all().close), daemon=True).start()
    return theirs


def _carry(near: socket.socket, far: Connection, close: Callable[[], None]) -> None:
    try:
        with near, contextlib.suppress(OSError, HvdctrError):
            while True:
                while frame := far.take():
                    if isinstance(frame[0], wire.Reply):
                        return
                    near.sendall(frame[1])
                ready = select.select([near.fileno(), far.fileno()], [], [], far.patience)[0]
                if not ready:
                    return
                if near.fileno() in ready:
                    if not (data := near.recv(PIECE)):
                        return
                    far.send(None, data)
                far.fill()
    finally:
        close()
