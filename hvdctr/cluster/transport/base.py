"""The Transport interface."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hvdctr.cluster.hosts import Host
from hvdctr.core.errors import HvdctrError
from hvdctr.remote.job.grace import DEFAULT_SECONDS


@dataclass(frozen=True)
class ConnectOptions:
    ssh_config: Path | None = None
    timeout: float = 30.0  # for a login, and for a worker to start
    host_timeout: int = 20  # after which a silent host is lost
    lease: int | None = None  # after which the agents give a silent controller up
    allocation: str | None = None  # the Slurm job that has all the hosts, if we are outside it
    grace: int = DEFAULT_SECONDS  # from the ranks' SIGTERM until they are killed
    own_logins: bool = False  # none is to share the connection of an ssh that may end with the user's login


class Transport(Protocol):
    ends_all_it_started: bool = False  # when its command ends, so does every process that the agent has left

    def reaches(self, host: Host, options: ConnectOptions) -> bool: ...

    def command(self, host: Host, options: ConnectOptions) -> list[str]:
        """Starts the agent on the host, with its stdin and stdout as the connection."""

    def explain(self, host: Host, said: str) -> HvdctrError:
        """Why that command ended, with these words, before the agent answered."""
