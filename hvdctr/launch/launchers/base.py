"""The Launcher interface."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from hvdctr.launch.spec import JobSpec
from hvdctr.launch.topology import JobHost, Topology
from hvdctr.remote.job.rank_script import RankSetup
from hvdctr.remote.job.runner import Start


@dataclass(frozen=True)
class Needs:
    program: str = ""  # on the primary's PATH
    package: str = ""  # what provides that
    open_mpi: bool = False  # in every worker, where it runs a daemon
    ssh: bool = False  # the primary logs in to the other workers, as rsh.py describes
    least_horovod: int = 0  # N of the oldest Horovod 0.N that will do
    own_name_on_network: bool = False  # each host's name must lead to its address on the job's network
    start_timeouts: int = 1  # how many times --start-timeout its first rank may take


class Launcher(Protocol):
    def needs(self, job: JobSpec) -> Needs: ...

    def starts(self, job: JobSpec, topology: Topology) -> Mapping[int, Start]:
        """What each host runs, by its index. The job ends when all of these have ended, or when one fails.

        Between them they run hvdctr.remote.job.rank_script.COMMAND once for each rank, on its host.
        """

    def rank_setup(self, job: JobSpec, topology: Topology, host: JobHost) -> RankSetup: ...

    def host_files(self, slots: Mapping[int, int]) -> Mapping[str, str]:
        """For an elastic job: the primary's files that say how many slots each host has now, by its index."""
        return {}
