"""What the user asks of a launch."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hvdctr.cluster.gitsource import Source
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.network import NetworkOptions
from hvdctr.cluster.transport.ssh import ConnectOptions
from hvdctr.cluster.workers.workerplan import WorkerOptions
from hvdctr.launch import bundle
from hvdctr.launch.placement import Placement

_FORWARDED_FAMILIES = ("HOROVOD_", "NCCL_", "TF_", "UCX_")
_MCA = "OMPI_MCA_"
_INTERPRETER = re.compile(r"python[0-9.]*|(?:ba|da)?sh")


@dataclass(frozen=True)
class Elastic:
    script: str | None = None  # prints the hosts; without one, they are those that the job starts with
    least: int | None = None
    most: int | None = None
    slots_per_host: int | None = None
    timeout: int = 600
    reset_limit: int | None = None
    cooldown: tuple[int, int] | None = None


@dataclass(frozen=True)
class Bench:
    """How a benchmark is run and reported. Its own settings are in the job's command."""

    name: str
    scaling: bool = False
    limits: Mapping[str, float] = field(default_factory=dict)
    as_json: bool = False
    save: str | None = None
    plot: str | None = None


@dataclass(frozen=True)
class JobSpec:
    command: tuple[str, ...]
    ranks: int | None = None  # None: one for each slot
    env: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None  # the user's current folder, in which the job runs if the workers see it
    workdir: str | None = None  # a folder that it must run in
    launcher: str = "mpirun"
    gloo: bool = False
    elastic: Elastic | None = None
    mca: Mapping[str, str] = field(default_factory=dict)
    bind_to: str = "none"
    map_by: str = "slot"
    mpirun_options: tuple[str, ...] = ()
    network: NetworkOptions = field(default_factory=NetworkOptions)
    output_folder: Path | None = None
    timestamps: bool = False
    verbose: bool = False
    skipped_checks: frozenset[str] = frozenset()
    stall_timeout: int | None = None  # None: a stall is named, and the job is left to go on
    logdir: str = "logs"  # in the working folder
    tensorboard: bool = False
    audit: bool = False
    bench: Bench | None = None

    @property
    def needs_workloads(self) -> bool:
        return self.audit or bundle.is_run_by(self.command)

    @property
    def title(self) -> str | None:
        """What to name the job after."""
        return self.bench.name if self.bench else self.script

    @property
    def script(self) -> str | None:
        """The file that the command runs, where its words leave no doubt of that."""
        program, *words = self.command
        if not _INTERPRETER.fullmatch(os.path.basename(program)):
            return program if "/" in program else None
        harmless = re.compile("-[uBOEIsSbqv]+" if "python" in os.path.basename(program) else "-[euxv]+")
        word = next((word for word in words if not harmless.fullmatch(word)), "-")
        # A shell looks for a bare name on the PATH too.
        certain = "python" in program or "/" in word or word.endswith(".sh")
        return word if certain and not word.startswith(("-", "+")) else None

    @property
    def stall_warning(self) -> int:
        return min(60, max(1, (self.stall_timeout or 240) // 4))

    @property
    def stall_variables(self) -> dict[str, str]:
        """Horovod looks for stalls only as often as it warns of them."""
        limits = {"CHECK_TIME_SECONDS": self.stall_warning, "SHUTDOWN_TIME_SECONDS": self.stall_timeout}
        settings = {"CHECK_DISABLE": 0, **limits} if self.stall_timeout else {}
        return {f"HOROVOD_STALL_{name}": str(value) for name, value in settings.items()}


@dataclass(frozen=True)
class OwnWorkers:
    """Workers that are started for one job, and removed with it."""

    image: str
    options: WorkerOptions
    sync: bool = False
    collect: tuple[str, ...] = ()  # relative to the current folder
    source: Source | None = None


@dataclass(frozen=True)
class Launch:
    job: JobSpec
    hosts: tuple[Host, ...]
    port: int  # 0: any free one
    ssh: ConnectOptions
    in_place: bool = False
    own_workers: OwnWorkers | None = None
    ssh_dir: Path | None = None
    identity_file: Path | None = None


@dataclass(frozen=True)
class Running:
    """A job that has just started."""

    placements: Sequence[Placement]
    digest: str | None
    tensorboard: str | None
    commit: str | None = None


def family_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The launcher's variables that ranks get without being named. The rest may be secrets, or wrong over there."""
    return {name: value for name, value in environment.items() if name.startswith(_FORWARDED_FAMILIES)}


def mca_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Open MPI's parameters among these variables. mpirun itself must have them, not just the ranks."""
    return {name.removeprefix(_MCA): value for name, value in environment.items() if name.startswith(_MCA)}
