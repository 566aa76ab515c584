"""What the user asks of a job: plain data, made without a look at DNS, the PATH or Slurm."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from hvdctr.cluster.gitsource import Source
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.network import NetworkOptions
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.workers.options import WorkerOptions
from hvdctr.launch import bundle
from hvdctr.remote.launchers.world import Torchrun

if TYPE_CHECKING:
    from hvdctr.cluster.packages.request import Request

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
class OwnWorkers:
    """Workers that are started for one job, and removed with it."""

    image: str | None  # None: they have the user's environment
    options: WorkerOptions
    sync: bool = False
    collect: tuple[str, ...] = ()  # patterns, relative to the current folder
    source: Source | None = None
    collect_every: int = 30  # seconds; 0: only at the end
    packages: "Request | None" = None


@dataclass(frozen=True)
class JobSpec:
    command: tuple[str, ...]
    ranks: int | None = None  # None: one for each slot
    env: Mapping[str, str] = field(default_factory=dict)
    python_path: tuple[str, ...] = ()  # folders to put before those of the container's PYTHONPATH
    folder: str | None = None  # the user's current folder, in which the job runs if the workers see it
    workdir: str | None = None  # a folder that it must run in
    launcher: str = "mpirun"
    chooses_launcher: bool = False  # the user has named none, so an image without mpirun gets another
    torchrun: Torchrun | None = None  # if the command is a line of torchrun's
    gloo: bool = False
    elastic: Elastic | None = None
    mca: Mapping[str, str] = field(default_factory=dict)
    bind_to: str = "none"
    map_by: str = "slot"
    rank_by: str | None = None  # None: as they are mapped
    oversubscribe: bool = False
    mpirun_options: tuple[str, ...] = ()
    network: NetworkOptions = field(default_factory=NetworkOptions)
    output_folder: Path | None = None
    timestamps: bool = False
    terminal: bool = False  # the ranks' stdout is one, as the user's is
    verbose: bool = False
    skipped_checks: frozenset[str] = frozenset()
    stall_timeout: int | None = None  # None: a stall is named, and the job is left to go on
    progress_timeout: int | None = None  # likewise, for a job whose ranks are all still
    max_restarts: int = 0
    attempt: int = 1  # the number of the one that is planned
    attempts_file: Path | None = None  # is to keep the record of them
    stdin: bool = False  # rank 0 gets input
    forwards_input: bool = False  # the controller's own; or else only that of `hvdctr attach`
    logdir: str = "logs"  # in the working folder
    tensorboard: bool = False
    audit: bool = False
    bench: Bench | None = None
    name: str | None = None  # None: no record is kept; empty: a name is made up
    detach: bool = False
    # Where it runs. Kubernetes has other means for these.
    hosts: tuple[Host, ...] = ()  # none: the discovery script's, the allocation's, or else this machine
    spares: tuple[Host, ...] = ()
    first_host_only: bool = False
    port: int = 0  # the workers'; 0: any free one
    runtime: str = "auto"
    in_place: bool = False  # the launcher is started in the container that we are in
    own_workers: OwnWorkers | None = None
    connect: ConnectOptions = field(default_factory=ConnectOptions)
    ssh_dir: Path | None = None
    identity_file: Path | None = None

    @property
    def needs_workloads(self) -> bool:
        return self.audit or self.command[: len(bundle.START)] == bundle.START

    @property
    def launcher_recovers(self) -> bool:
        """Whether a rank's failure is the launcher's to deal with."""
        words = self.torchrun.words if self.torchrun else ()
        return bool(self.elastic) or any(re.fullmatch(r"--max_restarts=0*[1-9].*", each) for each in words)

    @property
    def ranks_command(self) -> Sequence[str]:
        return self.torchrun.command if self.torchrun else self.command

    @property
    def title(self) -> str | None:
        """What to name the job after."""
        return self.bench.name if self.bench else self.script

    @property
    def script(self) -> str | None:
        """The file that the command runs, where its words leave no doubt of that."""
        program, *words = self.ranks_command
        if not _INTERPRETER.fullmatch(os.path.basename(program)):
            return program if "/" in program else None
        harmless = re.compile("-[uBOEIsSbqv]+" if "python" in os.path.basename(program) else "-[euxv]+")
        word = next((word for word in words if not harmless.fullmatch(word)), "-")
        # A shell looks for a bare name on the PATH too.
        certain = "python" in program or "/" in word or word.endswith(".sh")
        return word if certain and not word.startswith(("-", "+")) else None
