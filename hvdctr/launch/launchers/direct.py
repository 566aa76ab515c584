"""The launchers that need neither MPI nor a login: each host starts its own ranks. See hvdctr.remote.launchers."""

from collections.abc import Mapping

from hvdctr.launch.launchers.base import Launcher, Needs
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.topology import JobHost, Topology
from hvdctr.remote.job.rank_script import RankSetup
from hvdctr.remote.job.runner import Start
from hvdctr.remote.launchers import frameworks, starts
from hvdctr.remote.launchers.world import Torchrun as Line


class Framework(Launcher):
    """We start the ranks ourselves, with the variables of the framework that the launcher is named after."""

    def needs(self, job: JobSpec) -> Needs:
        return Needs(own_name_on_network=True)

    def starts(self, job: JobSpec, topology: Topology) -> Mapping[int, Start]:
        return {at: starts.by_spawn(topology.world, index) for index, at in enumerate(topology.working)}

    def rank_setup(self, job: JobSpec, topology: Topology, host: JobHost) -> RankSetup:
        index = topology.member_index(host)
        return RankSetup() if index is None else frameworks.SETUPS[job.launcher](topology.world, index)


class Torchrun(Launcher):
    """The image's torchrun on each host. Its workers are our rank script, so that each rank's output is its own."""

    def needs(self, job: JobSpec) -> Needs:
        program = (job.torchrun or Line()).words[0]
        is_on_images_path = "/" not in program and "PATH" not in job.env
        # It first imports PyTorch.
        return Needs(program if is_on_images_path else "", "PyTorch", own_name_on_network=True, start_timeouts=4)

    def starts(self, job: JobSpec, topology: Topology) -> Mapping[int, Start]:
        return {
            at: starts.by_torchrun(topology.world, index, job.torchrun or Line(), job.env, topology.hosts[at].workdir)
            for index, at in enumerate(topology.working)
        }

    def rank_setup(self, job: JobSpec, topology: Topology, host: JobHost) -> RankSetup:
        index = topology.member_index(host)
        return (
            RankSetup() if index is None else frameworks.under_torchrun(topology.world, index, job.torchrun or Line())
        )
