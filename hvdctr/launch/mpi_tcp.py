"""How Open MPI is to use TCP on an interface that has several addresses. Nothing here touches a machine.

Its own TCP transport (btl/tcp) cannot be told which of them to use. Version 4 connects from the first and announces the
last, so that peers turn it away and the job hangs. Version 5 takes the first, and so does UCX.
"""

from collections.abc import Sequence

from hvdctr.cluster.network import Network
from hvdctr.core.errors import HvdctrError
from hvdctr.launch import rdma
from hvdctr.launch.launchers import LAUNCHERS, mpirun
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.workers import Worker


def needs_ucx(job: JobSpec, workers: Sequence[Worker], chosen: Network) -> bool:
    """Whether only UCX would use the addresses that were tried. If nothing would, the job is refused."""
    if not LAUNCHERS[job.launcher].needs(job).open_mpi or chosen.is_loopback or not job.network.tried:
        return False
    if len(workers) == 1 or (rdma.uses_rdma(job, workers) and not mpirun.wants_tcp(job) and "pml" not in job.mca):
        return False
    devices = [each.member.addresses_beside(ours) for each, ours in zip(workers, chosen.interfaces, strict=True)]
    crowded = [row for row in zip(workers, chosen.interfaces, devices, strict=True) if len(row[2]) > 1]
    by_ucx = bool(crowded) and workers[0].facts.open_mpi < 5
    for worker, ours, listed in crowded:
        if listed[0] != ours or (by_ucx and not worker.facts.has_ucx):
            taken = listed[0] if listed[0] != ours else listed[-1]
            fact = f"{ours.device} has several addresses, and Open MPI would use {taken.address.ip}"
            fix = "use --gloo, or another interface with --network-interfaces; or have that address moved to another"
            raise HvdctrError(f"{fact}, not {ours.address.ip}", fix, worker.label)
    return by_ucx


def ucx_variables(job: JobSpec, device: str) -> dict[str, str]:
    ports = {"UCX_TCP_PORT_RANGE": "-".join(map(str, job.network.port_range))} if job.network.port_range else {}
    # From 4.1.1 on, Open MPI takes UCX only for the cards that it lists.
    anywhere = {"OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any"}
    return {**anywhere, "UCX_TLS": "self,posix,sysv,tcp", "UCX_NET_DEVICES": device, **ports}
