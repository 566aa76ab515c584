"""Starting and stopping workers on this node.

A worker's folder is RUN/workers/PORT. It holds the record, the reaper and the log, and in `shared` the files that the
container sees. The record names the reaper's process under the key "keeper", as it has in every release.
"""

import contextlib
import errno
import glob
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import Any, ContextManager, Dict, List, NamedTuple, Optional, Tuple

from ..common import etc_hosts, folders, network, reaper
from ..common.containers import Command
from ..common.errors import HvdctrError
from ..common.files import hold_folder, locked, remove_tree, unless_locked, write_private
from ..common.reaping import STOP_SECONDS, hold_lifeline, reaper_command
from ..common.session import Disconnected, Holdings, Session
from . import mountpoints, results, writable
from .keys import AUTHORIZED

READY_WITHOUT_SSHD = "hvdctr-ready-without-sshd"
RECORD_FORMAT = 1
_LOG_LINES = 15


class Port(NamedTuple):
    number: int
    running: Optional[Dict[str, str]]  # the settings of the worker that has it


class Stopped(NamedTuple):
    port: int
    was_running: bool
    home: Optional[results.Place]  # where the files under its ~ are kept, if there were any


class _Claim:
    def __init__(self) -> None:
        self.lock = contextlib.ExitStack()
        self.unconfirmed = contextlib.ExitStack()  # stops a worker that has yet to accept a login


def folder_of(port: int) -> Path:
    return folders.run() / "workers" / str(port)


def _shared_memory_of(port: int) -> str:
    """A glob pattern for the folders of a worker's jobs. An agent that is killed leaves its job's behind."""
    return f"/dev/shm/{folders.job_prefix(str(port))}*"


def _lock(port: int) -> ContextManager[int]:
    return locked(_lock_file(port))


def _lock_file(port: int) -> Path:
    return folders.run() / "locks" / str(port)


def _record(port: int) -> Optional[Dict[str, Any]]:
    try:
        record: Dict[str, Any] = json.loads((folder_of(port) / "record.json").read_text())
    except (FileNotFoundError, ValueError):
        return None
    if record["format"] > RECORD_FORMAT:
        raise HvdctrError(f"the worker on port {port} was started by a newer hvdctr", "upgrade hvdctr")
    return record


def _running(port: int) -> Optional[Dict[str, Any]]:
    record = _record(port)
    return record if record and reaper.live_pid(record["keeper"]) else None


def is_running(session: Session, port: int) -> bool:
    return bool(_running(port))


def _require_free(port: int) -> None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise HvdctrError(
                    f"port {port} is taken by a program that is not a worker of yours",
                    f"choose another with --port; `ss -ltnp 'sport = :{port}'` shows who has this one",
                ) from None
            raise HvdctrError(f"cannot listen on port {port}: {error.strerror}", "choose a port above 1023") from None


def look(session: Session, port: int) -> Optional[Dict[str, str]]:
    """The settings of the worker on a port. A port that something else has is refused."""
    with _lock(port):
        return _settings_or_clear(port)


def _settings_or_clear(port: int) -> Optional[Dict[str, str]]:
    record = _running(port)
    if not record:
        _stop(port)
        _require_free(port)
    return record["settings"] if record else None


def claim(session: Session, port: int, within: network.PortRange) -> Port:
    """Keep other starts and stops off a port (0: any free one) until `release`, and say what runs on it."""
    port = port or network.free_port(session, within)
    claimed = session.keep(_Claim())
    session.cleanup.enter_context(claimed.lock)  # in case `release` never comes
    claimed.lock.enter_context(_lock(port))
    return Port(port, _settings_or_clear(port))


def release(session: Session, port: int, authorized: str, keep: bool) -> None:
    """The worker has accepted a login: fix the keys that it accepts from now on, and give up the claim."""
    write_private(folder_of(port) / "shared", {AUTHORIZED: authorized})
    claimed = session.kept(_Claim)
    if keep:
        claimed.unconfirmed.pop_all()
    claimed.lock.close()


def start(
    session: Session,
    port: int,
    command: Command,
    files: Dict[str, str],
    settings: Dict[str, str],
    tree: Optional[str],
    mounts: List[Tuple[str, str]],
    own_tree: bool,
    tied: bool,
    timeout: float,
    patience: float,
) -> None:
    """Start a worker on a claimed port, and wait for its sshd.

    Until `release`, the worker ends with the connection. A tied one does so even if the agent is killed.
    With `patience`, which is for a Slurm step, this agent outlives a SIGTERM, and the worker does so for that long.
    """
    folder = folder_of(port)
    undo = session.cleanup.enter_context(session.kept(_Claim).unconfirmed)
    if patience:
        signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        write_private(folder / "shared", {etc_hosts.COPY: etc_hosts.host_file(), **files})
        write_private(folder, command.files)
        if tree:
            mountpoints.clear_the_way(tree, mounts)
            mountpoints.make_for(tree, command.mount_points)
        if tree and own_tree:
            command = command._replace(argv=(*writable.prepare(tree, folder), *command.argv))
        lifeline = undo.enter_context(hold_lifeline(folder / "lifeline")) if tied else None
        process = _spawn(session, port, command, tied, patience)
        name = reaper.identity(process.pid) or ""
        undo.callback(_stop_if_ours, port, name, process)
        if lifeline:  # cut first, so that the reaper removes the folder even if we are killed while it ends
            undo.callback(lifeline.close)
        record = {"format": RECORD_FORMAT, "keeper": name, "stop": command.stop, "settings": settings}
        write_private(folder, {"record.json": json.dumps(record)})
        _await_sshd(session, port, process, timeout)
    except BaseException:
        undo.close()
        remove_tree(folder)
        raise


def _spawn(session: Session, port: int, command: Command, tied: bool, patience: float) -> "subprocess.Popen[bytes]":
    folder, holdings = folder_of(port), session.kept(Holdings)
    argv = reaper_command(
        folder,
        "worker",
        argv=command.argv,
        env=dict(os.environ if command.inherit_env else {}, **command.env),
        cwd="/",
        stop=command.stop,
        patience=patience,
        touch=holdings.marks,
        record=str(folder / "child"),
        lifeline=str(folder / "lifeline") if tied else None,
        remove=[str(folder)],
        remove_matching=_shared_memory_of(port),
        unless=str(folder / "shared" / "home"),
    )
    guard = hold_folder(folder)
    try:
        with (folder / "log").open("ab") as output:
            return subprocess.Popen(
                argv, stdout=output, stderr=output, cwd="/", start_new_session=True, pass_fds=[guard, *holdings.locks]
            )
    finally:
        os.close(guard)


def _await_sshd(session: Session, port: int, process: "subprocess.Popen[bytes]", timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while process.poll() is None:
        # The log, and not a connection, so that another program that won the port is not taken for ours.
        said = log(session, port)
        if f"Server listening on 0.0.0.0 port {port}." in said or READY_WITHOUT_SSHD in said:
            return
        if time.monotonic() > deadline:
            raise HvdctrError(
                f"the worker's sshd did not listen within {timeout:g} s",
                "if this host is just slow, raise --start-timeout",
                detail=log(session, port),
            )
        session.check(0.02)
    raise HvdctrError(f"the worker exited with status {process.returncode} as it started", detail=log(session, port))


def log(session: Session, port: int) -> str:
    """The last lines that the runtime and sshd wrote."""
    lines = os.fsdecode((folder_of(port) / "log").read_bytes()).strip().splitlines()
    return "\n".join(lines[-_LOG_LINES:])


def follow(session: Session, port: int) -> None:
    """Pass the worker's log on until the worker ends. Fails unless `stop` ended it."""
    with (folder_of(port) / "log").open("rb") as stream:
        running = True
        while running:
            session.check(0.2)
            running = is_running(session, port)
            session.send(None, stream.read())
    with _lock(port):  # `stop` removes the record before it gives this up
        if _record(port) and not _running(port):
            raise HvdctrError(f"the worker on port {port} has died", "see its log above")


def exit_after(session: Session, port: int) -> None:
    """End this agent once the worker has ended."""
    keeper = (_running(port) or {}).get("keeper", "")
    while keeper and reaper.live_pid(keeper):
        session.check(0.5)
    raise Disconnected


def stop(session: Session, port: Optional[int]) -> List[Stopped]:
    """Stop the worker on a port, or with None all of this user's."""
    known = sorted(int(path.name) for path in (folders.run() / "workers").glob("[0-9]*"))
    stopped = []
    for each in known if port is None else [port]:
        with _lock(each):
            stopped.append(_stop(each))
    return stopped


def _stop_if_ours(port: int, name: str, process: "subprocess.Popen[bytes]") -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    record = _record(port)
    if record and record["keeper"] == name:  # else it was stopped, and the port may be another worker's by now
        _stop(port)
    elif not record:  # the folder has been removed, but something may be left in /dev/shm
        with unless_locked(_lock_file(port)) as free:
            if free and not _record(port):
                _stop(port)


def _stop(port: int) -> Stopped:
    """End a worker, or what a dead one left."""
    folder, record = folder_of(port), _record(port)
    pid = reaper.live_pid(record["keeper"]) if record else None
    if pid:
        _end(port, [pid], signal.SIGTERM)
    orphan = None
    with contextlib.suppress(FileNotFoundError):
        orphan = reaper.live_pid((folder / "child").read_text())
    if orphan:  # its reaper was killed
        _end(port, [orphan, *reaper.descendants(orphan)], signal.SIGKILL)
    if record and record["stop"] and not pid:
        subprocess.call(record["stop"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    for path in map(Path, glob.glob(_shared_memory_of(port))):
        with contextlib.suppress(OSError):
            if path.lstat().st_uid == os.getuid():
                remove_tree(path)
    saved = folder / "shared" / "environment"  # the last thing that a worker writes as it starts
    home = results.rescue(
        folder / "shared" / "home", f"worker-{port}", saved.stat().st_ctime_ns if saved.exists() else 0
    )
    remove_tree(folder)
    return Stopped(port, bool(pid or orphan), home)


def _end(port: int, pids: List[int], number: int) -> None:
    names = list(filter(None, map(reaper.identity, pids)))
    reaper.signal_all(pids, number)
    deadline = time.monotonic() + STOP_SECONDS
    for name in names:
        while reaper.live_pid(name):
            if time.monotonic() > deadline:
                raise HvdctrError(
                    f"the worker on port {port} (process {name.split()[0]}) did not end within {STOP_SECONDS:g} s",
                    "look for a hung file system, GPU driver or Docker daemon, then try again",
                )
            time.sleep(0.01)
