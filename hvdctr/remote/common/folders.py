"""Where state lives: in the XDG folders, or all under HVDCTR_HOME."""

import contextlib
import os
import socket
import stat
from pathlib import Path

from .errors import HvdctrError
from .session import Session

HOME_VARIABLE = "HVDCTR_HOME"
TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")
SHARED = "/run/hvdctr"  # where a container sees its worker's files


def config() -> Path:
    return _folder("config", "XDG_CONFIG_HOME", ".config")


def data() -> Path:
    return _folder("data", "XDG_DATA_HOME", ".local/share")


def state() -> Path:
    return _folder("state", "XDG_STATE_HOME", ".local/state")


def cache() -> Path:
    return _folder("cache", "XDG_CACHE_HOME", ".cache")


def run() -> Path:
    """This machine's private folder for running workers.

    XDG_RUNTIME_DIR would not do, since it is removed at logout. Nor would a home on NFS, which the Docker daemon
    often cannot mount from.
    """
    home = os.environ.get(HOME_VARIABLE)
    path = Path(os.path.abspath(home), "run", socket.gethostname()) if home else Path(f"/tmp/hvdctr-{os.getuid()}")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise HvdctrError(f"{path} is not a private folder of yours", f"remove it, or set {HOME_VARIABLE}")
    return path


def job_prefix(worker: str) -> str:
    """How a job's private folders in /tmp and /dev/shm are named. `worker` is the port of the worker that it is in."""
    return f"hvdctr-job-{worker}-"


def adopt_home(session: Session, home: str) -> None:
    """Use the controller's HVDCTR_HOME on this node too, if this node can have that folder."""
    with contextlib.suppress(OSError):
        os.makedirs(home, exist_ok=True)
    if os.access(home, os.W_OK | os.X_OK):
        os.environ[HOME_VARIABLE] = home


def _folder(kind: str, variable: str, default: str) -> Path:
    home = os.environ.get(HOME_VARIABLE)
    if home:
        return Path(os.path.abspath(home), kind)
    base = os.environ.get(variable, "")
    return (Path(base) if os.path.isabs(base) else Path.home() / default) / "hvdctr"
