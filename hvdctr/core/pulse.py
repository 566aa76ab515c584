"""A file by which a process shows that it lives, also to other machines that share the folder.

Another file beside it asks the process to stop.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from hvdctr.remote.common import reaper
from hvdctr.remote.common.files import write_file

_SECONDS = 0.5
_STOP = "stop"
_STALE_SECONDS = 180  # NFS caches a file's time for a minute, and clocks differ


def _own_identity() -> str:
    return reaper.identity(os.getpid()) or ""


def _pid_namespace(identity: str) -> list[str]:
    return identity.split()[3:]  # after the id, the start time and the boot


@contextlib.contextmanager
def beating(path: Path, stop: Callable[[], None] | None = None) -> Iterator[None]:
    """`stop` is called once, from another thread, when `ask_to_stop` has asked for that."""
    over = threading.Event()

    def beat() -> None:
        action = stop
        while not over.wait(_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(path)
                if action and _STOP in os.listdir(path.parent):  # a listing gets past NFS's memory of no such file
                    action()
                    action = None

    write_file(path, f"{socket.gethostname()}\n{_own_identity()}".encode())
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        over.set()
        path.unlink(missing_ok=True)


def ask_to_stop(path: Path, seconds: float) -> bool:
    """Returns whether the pulse has ended within this time."""
    with contextlib.suppress(FileNotFoundError):
        path.with_name(_STOP).touch()
    deadline = time.monotonic() + seconds
    while is_live(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def is_live(path: Path) -> bool:
    """By the process itself if we can see that, and else by the file's age."""
    try:
        machine, _, identity = path.read_text().partition("\n")
        age = time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return False
    here = machine == socket.gethostname() and _pid_namespace(identity) == _pid_namespace(_own_identity())
    return bool(reaper.live_pid(identity)) if here else age < _STALE_SECONDS


def is_fresh(path: Path) -> bool:
    """Whether it has beaten within the last few seconds."""
    with contextlib.suppress(FileNotFoundError):
        return abs(time.time() - path.stat().st_mtime) < 10 * _SECONDS
    return False
