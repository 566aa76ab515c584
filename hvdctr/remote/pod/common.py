"""What the launcher's pod and the workers' pods both do."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Optional

from ..common import network
from ..common.errors import HvdctrError
from ..common.facts import find_program
from ..common.files import write_private
from ..job import rank_script, tensorboard
from ..job.ranks import LocalRanks
from ..monitor import stalls
from . import GIVEN, OWN, TENSORBOARD_PORT

IMAGE_FIX = "use an image with OpenSSH, Open MPI and TensorFlow, as `hvdctr build` makes"
START_TENSORBOARD, DRAIN = b"t", b"d"  # what the launcher may ask of a worker


class Settings(NamedTuple):
    """settings.json in the job's Secret."""

    workers: List[str]  # their pods' names in the cluster's DNS
    slots: int
    counts: List[int]  # the job is run once with each of these numbers of ranks
    mpirun: List[str]
    defaults: Dict[str, str]  # for the ranks, where the container has no value
    retry: int
    start_timeout: int
    host_timeout: int
    stall_timeout: Optional[int]
    verbose: bool
    tensorboard: bool
    logdir: str
    audit: bool
    bench: Optional[Dict[str, Any]]
    clone_error: str  # a file that exists if --sync-source has failed


def read_json(path: Path) -> Any:
    return json.loads(os.fsdecode(path.read_bytes()))


def prepare(settings: Settings, command: List[str]) -> None:
    """Fill the job's private folder. mpirun, and each login, takes its variables from environment.json there."""
    # The MPI Operator's settings are for its own logins.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OMPI_MCA_orte_", "OMPI_MCA_plm_"))}
    workloads = (GIVEN / rank_script.WORKLOADS).exists()
    variables = read_json(GIVEN / "env.json")
    OWN.mkdir(mode=0o700, exist_ok=True)
    files = {name: (GIVEN / name).read_text() for name in ("key", "host_key")}
    files["environment.json"] = json.dumps({**environment, **rank_script.folder_variables(OWN, OWN)})
    files[rank_script.FILE] = rank_script.script(
        command, os.getcwd(), rank_script.RankSetup(), variables, settings.defaults, workloads
    )
    write_private(OWN, files)
    (OWN / rank_script.WORKLOADS).symlink_to(GIVEN / rank_script.WORKLOADS)


def local_ranks(settings: Settings, send: Callable[[Any, bytes], None]) -> LocalRanks:
    ranks = LocalRanks(OWN, send, stalls.look_seconds(settings.stall_timeout), terminal=False)
    ranks.open(settings.slots)
    return ranks


def watch_link(link: socket.socket, settings: Settings) -> None:
    """Have the link between two pods fail once the other is silent, whether it is idle or carries output."""
    link.settimeout(None)
    network.keep_alive(link, settings.host_timeout)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, settings.host_timeout * 1000)


def require(settings: Settings, programs: List[str]) -> None:
    """Raise what keeps this pod from its work, if anything does."""
    with contextlib.suppress(OSError):
        said = " ".join(Path(settings.clone_error).read_text(errors="replace").split())
        fix = "see that the pods reach the repository, and that --sync-image has git"
        raise HvdctrError(f"its clone failed: {said}", fix)
    for name in [*programs, "tensorboard"] if settings.tensorboard else programs:
        if not find_program(name):
            raise HvdctrError(f"the image has no {name}", IMAGE_FIX)


def start_tensorboard(logdir: str) -> "subprocess.Popen[bytes]":
    env, quiet = {**os.environ, tensorboard.PATH_VARIABLE: (GIVEN / "tensorboard_path").read_text()}, subprocess.DEVNULL
    return subprocess.Popen(tensorboard.command(logdir, TENSORBOARD_PORT), env=env, stdout=quiet, stderr=quiet)
