"""Whether a job uses RDMA, and what NCCL and UCX are told of it. Nothing here touches a machine."""

from collections.abc import Mapping, Sequence

from hvdctr.launch.spec import JobSpec
from hvdctr.launch.workers import Worker


def uses_rdma(job: JobSpec, workers: Sequence[Worker]) -> bool:
    """Whether all hosts can use RDMA. If only some do, NCCL hangs (NVIDIA/nccl#234)."""
    return all(worker.facts.has_rdma and not forgoes_rdma(job, worker) for worker in workers if worker.slots)


def forgoes_rdma(job: JobSpec, worker: Worker) -> bool:
    return given(job, worker).get("NCCL_IB_DISABLE") == "1"


def nccl_defaults(variables: Mapping[str, str]) -> dict[str, str]:
    # From 2.24 NCCL shares host memory through cuMem, which its troubleshooting guide says fails under Docker's default
    # seccomp profile, without P2P, and with a compatibility library. /dev/shm works everywhere.
    found = {"NCCL_CUMEM_HOST_ENABLE": "0"}
    if variables.get("NCCL_IB_DISABLE") == "1":
        found["NCCL_IBEXT_DISABLE"] = "1"  # NGC images load HPC-X's plugin, which heeds only this
    return found


def defaults(job: JobSpec, worker: Worker, interface: str, rdma: bool) -> dict[str, str]:
    """The NCCL and UCX variables for a host's ranks, less those that the user or the container has set."""
    theirs, found = given(job, worker), {}
    if worker.facts.has_rdma and rdma:  # UCX would also try every other interface, docker0 included
        found["UCX_NET_DEVICES"] = ",".join([*worker.facts.rdma_ports, interface])
    elif worker.facts.has_rdma:
        found["NCCL_IB_DISABLE"] = "1"
    found |= nccl_defaults(found | theirs)
    return {name: value for name, value in found.items() if name not in theirs}


def given(job: JobSpec, worker: Worker) -> dict[str, str]:
    """The variables that the ranks get from their container and from the user, whose values win."""
    return {**worker.facts.variables, **job.env}
