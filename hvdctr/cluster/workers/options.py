"""What the user asks of a worker. Every launch loads this, so it loads little."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hvdctr import runtimes
from hvdctr.cluster.network import NetworkOptions
from hvdctr.remote.common.files import is_within
from hvdctr.runtimes.base import Mount

if TYPE_CHECKING:
    from hvdctr.cluster.workers.environment import Environment


@dataclass(frozen=True)
class WorkerOptions:
    runtime: str = runtimes.AUTO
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
    environment: "Environment | None" = None  # the user's own, in place of an image

    @property
    def host_paths(self) -> list[str]:
        needed = self.environment.needed if self.environment else ()
        return [*(mount.source for mount in self.mounts), *needed, *([self.folder] if self.folder else [])]


def in_copy(path: str, folder: str | None, copy: str | None) -> str:
    """Where a path is on a host that has a copy of the user's folder at another path."""
    return copy + path.removeprefix(folder) if folder and copy and is_within(path, folder) else path


def environment_for(runtime: str) -> "Environment | None":
    """The user's active environment, if this runtime's workers get it."""
    if not runtimes.takes_environment(runtime):
        return None
    from hvdctr.cluster.workers.environment import Environment

    return Environment.active()
