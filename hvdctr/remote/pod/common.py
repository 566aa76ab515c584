"""What the launcher's pod and the workers' pods both do."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Union

from ..common import nccl, network, wire
from ..common.facts import find_program, hides_memory
from ..common.files import write_private
from ..job import container, rank_script, tensorboard
from ..job.container import ContainerFacts
from ..job.rank_script import RankSetup
from ..job.ranks import LocalRanks
from ..job.runner import Start
from ..monitor import restarts, stalls
from . import GIVEN, OWN, TENSORBOARD_PORT


class Request(NamedTuple):
    """What the launcher asks of a worker."""

    what: str  # prepare, daemon, start, stop, release, tensorboard, drain or end
    line: str = ""  # the daemon's
    setup: RankSetup = RankSetup()  # to prepare
    start: Optional[Start] = None
    attempt: int = 1  # to prepare


class Settings(NamedTuple):
    """settings.json in the job's Secret."""

    workers: List[str]  # their pods' names in the cluster's DNS
    slots: int
    counts: List[int]  # the job is run once with each of these numbers of ranks
    mpirun: List[str]
    defaults: Dict[str, str]  # for the ranks, where the container has no value
    max_restarts: int
    retries_any_error: bool  # as --retry does: even the same early one
    launcher_recovers: bool
    grace: int
    start_timeout: int
    host_timeout: int
    stall_timeout: Optional[int]
    verbose: bool
    tensorboard: bool
    logdir: str
    audit: bool
    needs_workloads: bool
    bench: Optional[Dict[str, Any]]
    launcher: str  # empty: the one that suits the image
    torchrun: Sequence[Any]  # the fields of a Torchrun
    script: Optional[str]  # the file that the command runs
    ranks: List[int]  # how many each worker runs
    skipped: List[str]  # checks
    oversubscribe: bool
    rdma: bool
    clone_error: str  # a file that exists if --sync-source has failed
    progress_timeout: Optional[int]
    stdin: bool


def read_json(path: Path) -> Any:
    return json.loads(os.fsdecode(path.read_bytes()))


def prepare() -> None:
    """Fill the job's private folder. The launcher's processes take their variables from environment.json there."""
    # The MPI Operator's settings are for its own logins.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OMPI_MCA_orte_", "OMPI_MCA_plm_"))}
    OWN.mkdir(mode=0o700, exist_ok=True)
    write_private(OWN, {"environment.json": json.dumps({**environment, **rank_script.folder_variables(OWN, OWN)})})
    (OWN / rank_script.WORKLOADS).symlink_to(GIVEN / rank_script.WORKLOADS)


def prepare_ranks(ranks: LocalRanks, settings: Settings, command: List[str], setup: RankSetup, attempt: int) -> None:
    if not settings.launcher_recovers:
        ranks.hold()
    counts = restarts.variables(attempt, settings.max_restarts, list(setup.variables))
    variables = {**setup.variables, **counts, **read_json(GIVEN / "env.json")}
    configured = nccl.configured({**os.environ, **variables})
    defaults = {name: value for name, value in settings.defaults.items() if name not in configured}
    needs_workloads = settings.needs_workloads or hides_memory()
    script = rank_script.script(command, os.getcwd(), setup, variables, defaults, needs_workloads, (), settings.stdin)
    write_private(OWN, {rank_script.FILE: script})


def local_ranks(settings: Settings, send: Callable[[Any, bytes], None]) -> LocalRanks:
    look_every = stalls.look_seconds(settings.stall_timeout, settings.progress_timeout)
    ranks = LocalRanks(OWN, send, look_every, terminal=False, stdin=settings.stdin)
    ranks.open(settings.slots)
    return ranks


def watch_link(link: socket.socket, settings: Settings) -> None:
    """Have the link between two pods fail once the other is silent, whether it is idle or carries output."""
    link.settimeout(None)
    network.keep_alive(link, settings.host_timeout)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, settings.host_timeout * 1000)


def problem(settings: Settings) -> Optional[wire.Failure]:
    """What keeps this pod from its work, if anything does."""
    with contextlib.suppress(OSError):
        said = " ".join(Path(settings.clone_error).read_text(errors="replace").split())
        fix = "see that the pods reach the repository, and that --sync-image has git"
        return wire.Failure(f"its clone failed: {said}", fix)
    if settings.tensorboard and not find_program("tensorboard"):
        return wire.Failure("the image has no tensorboard", "install it in the image, or leave out --tensorboard")
    return None


def look_around(settings: Settings, command: List[str]) -> Union[ContainerFacts, wire.Failure]:
    """What a rank would find in this pod."""
    variables = container.affecting(read_json(GIVEN / "env.json"))
    wanted = container.Wanted(os.getcwd(), True, ["mpirun"], command, settings.script, variables)
    return problem(settings) or container.survey(None, True, wanted)


def start_tensorboard(logdir: str) -> "subprocess.Popen[bytes]":
    env, quiet = {**os.environ, tensorboard.PATH_VARIABLE: (GIVEN / "tensorboard_path").read_text()}, subprocess.DEVNULL
    return subprocess.Popen(tensorboard.command(logdir, TENSORBOARD_PORT), env=env, stdout=quiet, stderr=quiet)
