"""What the user asks of a worker. Every launch loads this, so it loads little."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hvdctr.cluster.network import NetworkOptions
from hvdctr.runtimes.base import Mount


@dataclass(frozen=True)
class WorkerOptions:
    runtime: str = "auto"
    mounts: tuple[Mount, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None  # the user's current folder, mounted on the nodes that have it
    workdir: str | None = None  # where logins start; by default that folder, or else the image's
    gpu_count: int | None = None
    gpu_ids: tuple[str, ...] | None = None
    network: NetworkOptions = field(default_factory=NetworkOptions)  # for a free port, and for passing the image on
    writable: bool = False  # its root, whose changes are thrown away
    for_one_job: bool = False  # then it starts an agent, which is reached through its host's
    needs_sshd: bool | None = True  # None: only if its image has mpirun
    cache_limit: int | None = None  # bytes, for the images and copies on a host

    @property
    def host_paths(self) -> list[str]:
        return [mount.source for mount in self.mounts] + ([self.folder] if self.folder else [])
