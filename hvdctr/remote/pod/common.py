"""What the launcher's pod and the workers' pods both do."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Union

from ..common import nccl, network, wire
from ..common.facts import find_program
from ..common.files import write_private
from ..job import container, rank_script, tensorboard
from ..job.container import ContainerFacts
from ..job.ranks import LocalRanks
from ..monitor import stalls
from . import GIVEN, OWN, TENSORBOARD_PORT

_IMAGE_FIX = "use an image with Open MPI and TensorFlow, as `hvdctr build` makes"


class Request(NamedTuple):
    """What the launcher asks of a worker."""

    what: str  # daemon, tensorboard, drain or end
    line: str = ""  # the daemon's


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
    script: Optional[str]  # the file that the command runs
    ranks: List[int]  # how many each worker runs
    skipped: List[str]  # checks
    oversubscribe: bool
    rdma: bool
    clone_error: str  # a file that exists if --sync-source has failed


def read_json(path: Path) -> Any:
    return json.loads(os.fsdecode(path.read_bytes()))


def prepare(settings: Settings, command: List[str]) -> None:
    """Fill the job's private folder. mpirun and its daemons take their variables from environment.json there."""
    # The MPI Operator's settings are for its own logins.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OMPI_MCA_orte_", "OMPI_MCA_plm_"))}
    workloads = (GIVEN / rank_script.WORKLOADS).exists()
    variables = read_json(GIVEN / "env.json")
    OWN.mkdir(mode=0o700, exist_ok=True)
    files = {"environment.json": json.dumps({**environment, **rank_script.folder_variables(OWN, OWN)})}
    configured = nccl.configured({**environment, **variables})
    defaults = {name: value for name, value in settings.defaults.items() if name not in configured}
    files[rank_script.FILE] = rank_script.script(
        command, os.getcwd(), rank_script.RankSetup(), variables, defaults, workloads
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


def problem(settings: Settings, programs: List[str]) -> Optional[wire.Failure]:
    """What keeps this pod from its work, if anything does."""
    with contextlib.suppress(OSError):
        said = " ".join(Path(settings.clone_error).read_text(errors="replace").split())
        fix = "see that the pods reach the repository, and that --sync-image has git"
        return wire.Failure(f"its clone failed: {said}", fix)
    missing = [
        name for name in ([*programs, "tensorboard"] if settings.tensorboard else programs) if not find_program(name)
    ]
    return wire.Failure(f"the image has no {missing[0]}", _IMAGE_FIX) if missing else None


def look_around(settings: Settings, command: List[str], programs: List[str]) -> Union[ContainerFacts, wire.Failure]:
    """What a rank would find in this pod."""
    variables = container.affecting(read_json(GIVEN / "env.json"))
    wanted = container.Wanted(os.getcwd(), True, programs, command[0], settings.script, variables)
    return problem(settings, programs) or container.survey(None, True, wanted)


def start_tensorboard(logdir: str) -> "subprocess.Popen[bytes]":
    env, quiet = {**os.environ, tensorboard.PATH_VARIABLE: (GIVEN / "tensorboard_path").read_text()}, subprocess.DEVNULL
    return subprocess.Popen(tensorboard.command(logdir, TENSORBOARD_PORT), env=env, stdout=quiet, stderr=quiet)
