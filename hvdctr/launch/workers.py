"""The places where a job's ranks run: a connection into each container, and what was found there."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hvdctr.cluster import network
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.keys import Keys
from hvdctr.cluster.network import Member
from hvdctr.cluster.transport import connection
from hvdctr.cluster.transport.connection import Connection
from hvdctr.cluster.workers import login
from hvdctr.cluster.workers.login import WorkerAddress
from hvdctr.launch.spec import JobSpec

if TYPE_CHECKING:
    from hvdctr.cluster.workers.starter import Started


@dataclass(frozen=True)
class GpuFacts:
    """A GPU. Its memory is in MiB, and 0 where the driver does not say."""

    index: str
    uuid: str
    used: int
    total: int
    driver: str
    model: str


@dataclass(frozen=True)
class ContainerFacts:
    """A container, as hvdctr.remote.job.container saw it from inside."""

    user: str
    name: str  # the host name that it gives itself
    in_container: bool
    variables: Mapping[str, str]  # the few that the checks read
    packages: Mapping[str, str]  # the versions of TensorFlow, Horovod and Keras
    programs: Mapping[str, str | None]  # the paths of those that a job may need
    open_mpi: int  # its major version
    excluding: Sequence[str]  # the layers to which Open MPI's settings files give an exclude list
    has_workdir: bool
    start_folder: str
    script: str | None  # a digest of the job's script
    runnable: bool  # the command's first word
    program_is_file: bool
    gpus: Sequence[GpuFacts]
    gpu_problem: str | None  # what nvidia-smi says as it fails
    rdma_devices: bool
    rdma_ports: Sequence[str]  # its host's that are up, as in mlx5_0:1
    memlock: int | None
    shared_memory: int
    clock: float  # seconds ahead of ours
    lacks_uvm: bool = False
    allowed_cpus: int | None = None  # if that is not all of the host's

    @property
    def has_rdma(self) -> bool:
        return self.rdma_devices and bool(self.rdma_ports)


@dataclass(frozen=True)
class Worker:
    host: Host
    connection: Connection
    slots: int
    port: int | None  # None for the container that we are in
    host_keys: tuple[str, ...]
    member: Member
    facts: ContainerFacts

    @property
    def label(self) -> str:
        return self.connection.host


def at_workers(fleet: Fleet, workers: Sequence[WorkerAddress], keys: Keys, job: JobSpec) -> list[Worker]:
    def reach(worker: WorkerAddress) -> Worker:
        return _in_worker(worker, login.log_in(fleet, worker, keys), job)

    return on_each(workers, reach)


def at_started(started: Sequence["Started"], job: JobSpec) -> list[Worker]:
    """Over the connections that they were started with."""

    def reach(each: "Started") -> Worker:
        assert each.login
        return _in_worker(each.worker, each.login, job)

    return on_each(started, reach)


def _in_worker(worker: WorkerAddress, made: login.Login, job: JobSpec) -> Worker:
    return _survey(made.connection, worker.host, worker.port, made.host_keys, job)


def in_place(fleet: Fleet, host: Host, job: JobSpec) -> Worker:
    return _survey(fleet.open(host.label, connection.local_command()), host, None, (), job)


def _survey(link: Connection, host: Host, port: int | None, host_keys: tuple[str, ...], job: JobSpec) -> Worker:
    fields = link.call(
        "job.container.survey",
        in_place=port is None,
        workdir=job.workdir or job.folder or "/",
        named=bool(job.workdir),
        program=job.command[0],
        script=job.script,
        path=job.env.get("PATH"),
        visible=job.env.get("CUDA_VISIBLE_DEVICES"),
    )
    member = network.member(link.host, fields.pop("network"))
    fields |= {"gpus": [GpuFacts(**each) for each in fields["gpus"]], "clock": fields["clock"] - time.time()}
    slots = (len(fields["gpus"]) or host.slots_without_gpus) if host.slots is None else host.slots
    return Worker(host, link, slots, port, host_keys, member, ContainerFacts(**fields))
