"""The launcher's process in a pod: mpirun, or what starts the pod's own ranks."""

import subprocess
from typing import NamedTuple, Optional

from ..common.files import write_private
from ..common.reaping import reaper_command
from ..job.runner import Start
from . import OWN
from .common import read_json


class Ended(NamedTuple):
    """A worker's message: that process has exited, and so have all its ranks."""

    status: int


def begin(start: Start, output: int) -> "subprocess.Popen[bytes]":
    """SIGTERM to the returned process ends the ranks, and all that they have started."""
    write_private(OWN, start.files)
    argv = reaper_command(OWN, "launcher", argv=start.argv, env=read_json(OWN / "environment.json"), cwd=str(OWN))
    return subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)


def ended(process: Optional["subprocess.Popen[bytes]"]) -> Optional[Ended]:
    status = process.poll() if process else None
    return None if status is None else Ended(status if status >= 0 else 128 - status)
