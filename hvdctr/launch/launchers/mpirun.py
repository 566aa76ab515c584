"""Open MPI's mpirun, with a flat launch from the primary."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hvdctr.launch.launchers import rsh
from hvdctr.launch.launchers.base import Launcher, Needs
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.topology import JobHost, Topology
from hvdctr.remote.job import rank_script
from hvdctr.remote.job.rank_script import RankSetup
from hvdctr.remote.job.runner import Start
from hvdctr.remote.launchers import frameworks
from hvdctr.remote.launchers.world import World

# The parameters that mpirun or its daemons read, and those that we set too. The rest go to the ranks alone, since
# mpirun puts all that it is given on its daemons' command lines, unquoted and for anyone to see.
_FOR_MPIRUN = re.compile(
    r"(orte|prte|opal|pmix|mca|errmgr|ess|filem|grpcomm|iof|odls|oob|plm|ras|regx|rmaps|rml|routed|rtc|schizo|state"
    r"|dl|event|gds|hwloc|if|psec|ptl|reachable|shmem|btl_tcp)(_\w+)?|pml|btl"
)
_INTERFACE_LIST = re.compile(r"(btl|oob)_tcp_if_(in|ex)clude")
_DEFAULTS = {
    "if_base_do_not_resolve": "1",
    # From 32 ranks on a host, mpirun would start them in threads, and then at times hang after all have ended.
    "odls_base_cutoff": "65536",
}


class Mpirun(Launcher):
    def needs(self, job: JobSpec) -> Needs:
        return Needs("mpirun", "Open MPI", open_mpi=True, ssh=True)

    def starts(self, job: JobSpec, topology: Topology) -> Mapping[int, Start]:
        argv = ["mpirun", "--allow-run-as-root", "-np", str(topology.ranks), "-H", host_list(topology.slots)]
        return {0: Start((*argv, *options(job, settings(job, topology)), *rank_script.COMMAND))}

    def rank_setup(self, job: JobSpec, topology: Topology, host: JobHost) -> RankSetup:
        # Under a mapping that we cannot foresee, any host with slots may get ranks.
        hosts = [each for each in topology.hosts if each.placement.slots]
        index = next((at for at, each in enumerate(hosts) if each is host), None)
        world = World([each.member for each in hosts])
        setup = RankSetup() if index is None else frameworks.under_mpirun(world, index, topology.uses)
        return setup._replace(variables={**setup.variables, **ranks_variables(job)})


def reads(key: str) -> bool:
    """Whether mpirun itself must be given this MCA parameter."""
    return bool(_FOR_MPIRUN.fullmatch(key))


def options(job: JobSpec, parameters: Mapping[str, str]) -> list[str]:
    pairs = [word for key, value in parameters.items() for word in ("--mca", key, value)]
    return [*placing(job), *pairs, *job.mpirun_options]


def host_list(slots: Sequence[int]) -> str:
    return ",".join(f"{rsh.alias(at) if at else 'localhost'}:{count}" for at, count in enumerate(slots) if count)


def placing(job: JobSpec) -> list[str]:
    ranking = ["--rank-by", job.rank_by] if job.rank_by else []
    # The slots that mpirun is given always suffice. With this, it also lets ranks that are bound share a processor.
    sharing = ["--oversubscribe"] if job.oversubscribe and "oversubscribe" not in job.map_by.lower() else []
    return ["--bind-to", job.bind_to, "--map-by", job.map_by, *ranking, *sharing, "--wdir", "/"]


def settings(job: JobSpec, topology: Topology) -> dict[str, str]:
    """A job's MCA parameters. mpirun refuses a repeated key, and an include list beside an exclude list."""
    ours = {}
    if job.network.tried:  # the user's lists have had their say in the choice, and Open MPI gets just what was tried
        job = replace(job, mca={key: value for key, value in job.mca.items() if not _INTERFACE_LIST.fullmatch(key)})
    for layer in ("oob", "btl"):
        if layer in topology.excluding:  # a file's list can be replaced, but not removed
            ours[f"{layer}_tcp_if_exclude"] = ",".join(topology.other_interfaces)
        elif f"{layer}_tcp_if_exclude" not in job.mca:
            ours[f"{layer}_tcp_if_include"] = topology.subnet
    if topology.open_mpi >= 5 and topology.is_loopback:  # its daemons refuse to be kept to loopback
        ours.pop("oob_tcp_if_include", None)
    if job.network.port_range and topology.control_port:
        low, high = job.network.port_range
        # Given a range, mpirun would listen on all of it, and leave no port for ranks or for other jobs.
        ours["oob_tcp_dynamic_ipv4_ports"] = topology.control_port
        ours |= {"btl_tcp_port_min_v4": str(low), "btl_tcp_port_range_v4": str(high - low + 1)}
    forced = {"plm_rsh_agent": "/bin/sh rsh", **({"pml": "ucx", "btl": "self,vader"} if topology.tcp_by_ucx else {})}
    return merged(job, ours, topology.rdma, len(topology.slots)) | forced


def wants_tcp(job: JobSpec) -> bool:
    """By --tcp, or by a list of transports. UCX would overlook both."""
    return job.env.get("NCCL_IB_DISABLE") == "1" or not job.mca.get("btl", "^").startswith("^")


def merged(job: JobSpec, ours: Mapping[str, str], rdma: bool | None, hosts: int) -> dict[str, str]:
    """Add the MCA parameters that every job has, on Kubernetes too, and let the user's override them."""
    # With RDMA devices, Open MPI is left to choose UCX. Without, naming the transports spares a slow search.
    transports = {"btl": "^openib"} if rdma and not wants_tcp(job) else {"pml": "ob1", "btl": "self,vader,tcp"}
    if rdma is None and not wants_tcp(job):
        transports = {key: f"<{value} unless RDMA>" for key, value in transports.items()}
    fixed = {
        "plm_rsh_no_tree_spawn": "1",  # so that only the primary needs the private key
        "plm_rsh_num_concurrent": str(hosts + 1),  # a login lasts as long as its daemon
    }
    theirs = {key: value for key, value in job.mca.items() if reads(key)}
    if (excluded := theirs.get("btl_tcp_if_exclude")) and hosts > 1 and not re.search(r"\b(lo|127\.)", excluded):
        theirs["btl_tcp_if_exclude"] = f"{excluded},lo"  # which is in the list that theirs replaces
    return {**_DEFAULTS, **ours, **transports, **theirs, **fixed}


def ranks_variables(job: JobSpec) -> dict[str, str]:
    """The user's MCA parameters that only the ranks read, as variables."""
    return {f"OMPI_MCA_{key}": value for key, value in job.mca.items() if not reads(key)}
