"""What the user asks of a launch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hvdctr.cluster.hosts import Host
from hvdctr.cluster.ssh import Ssh
from hvdctr.cluster.workerplan import WorkerOptions

_FORWARDED_FAMILIES = ("HOROVOD_", "NCCL_", "TF_", "UCX_")
_MCA = "OMPI_MCA_"


@dataclass(frozen=True)
class Job:
    command: tuple[str, ...]
    ranks: int | None = None  # None: one for each slot
    env: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None  # the user's current folder, in which the job runs if the workers see it
    workdir: str | None = None  # a folder that it must run in
    mca: Mapping[str, str] = field(default_factory=dict)
    bind_to: str = "none"
    map_by: str = "slot"
    mpirun_options: tuple[str, ...] = ()
    networks: tuple[str, ...] = ()  # interface names and subnets; none means any
    port_range: tuple[int, int] | None = None
    output_folder: Path | None = None
    timestamps: bool = False
    verbose: bool = False


@dataclass(frozen=True)
class OwnWorkers:
    """Workers that are started for one job, and removed with it."""

    image: str
    options: WorkerOptions
    sync: bool = False
    collect: tuple[str, ...] = ()  # relative to the current folder


@dataclass(frozen=True)
class Launch:
    job: Job
    hosts: tuple[Host, ...]
    port: int  # 0: any free one
    ssh: Ssh
    in_place: bool = False
    own_workers: OwnWorkers | None = None
    ssh_dir: Path | None = None
    identity_file: Path | None = None


def family_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The launcher's variables that ranks get without being named. The rest may be secrets, or wrong over there."""
    return {name: value for name, value in environment.items() if name.startswith(_FORWARDED_FAMILIES)}


def mca_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Open MPI's parameters among these variables. mpirun itself must have them, not just the ranks."""
    return {name.removeprefix(_MCA): value for name, value in environment.items() if name.startswith(_MCA)}
