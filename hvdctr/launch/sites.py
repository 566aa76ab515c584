"""The places where a job's ranks run: a connection into each container, and what was found there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hvdctr.cluster import connection, login, network
from hvdctr.cluster.connection import Connection
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.keys import Keys
from hvdctr.cluster.login import Worker
from hvdctr.cluster.network import Member
from hvdctr.launch.request import Job

if TYPE_CHECKING:
    from hvdctr.cluster.workers import Started


@dataclass(frozen=True)
class Site:
    host: Host
    connection: Connection
    slots: int
    port: int | None  # None for the container that we are in
    host_keys: tuple[str, ...]
    member: Member
    user: str
    rdma: bool
    has_workdir: bool
    start_folder: str
    programs: Mapping[str, str | None]  # the paths of those that a job may need
    open_mpi: int  # its major version
    excluding: tuple[str, ...]  # the layers to which its settings files give an exclude list

    @property
    def label(self) -> str:
        return self.connection.host


def at_workers(fleet: Fleet, workers: Sequence[Worker], keys: Keys, job: Job) -> list[Site]:
    def reach(worker: Worker) -> Site:
        return _in_worker(worker, login.log_in(fleet, worker, keys), job)

    return on_each(workers, reach)


def at_started(started: Sequence["Started"], job: Job) -> list[Site]:
    """Over the connections that they were started with."""

    def reach(each: "Started") -> Site:
        assert each.login
        return _in_worker(each.worker, each.login, job)

    return on_each(started, reach)


def _in_worker(worker: Worker, made: login.Login, job: Job) -> Site:
    return _survey(made.connection, worker.host, worker.port, made.host_keys, job)


def in_place(fleet: Fleet, host: Host, job: Job) -> Site:
    return _survey(fleet.open(host.label, connection.local_command()), host, None, (), job)


def _survey(link: Connection, host: Host, port: int | None, host_keys: tuple[str, ...], job: Job) -> Site:
    found = link.call(
        "job.survey", in_place=port is None, workdir=job.workdir or job.folder or "/", named=bool(job.workdir)
    )
    return Site(
        host=host,
        connection=link,
        slots=(found["gpus"] or host.slots_without_gpus) if host.slots is None else host.slots,
        port=port,
        host_keys=host_keys,
        member=network.member(link.host, found["network"]),
        user=found["user"],
        rdma=found["rdma"],
        has_workdir=found["has_workdir"],
        start_folder=found["start_folder"],
        programs=found["programs"],
        open_mpi=found["open_mpi"]["version"],
        excluding=tuple(found["open_mpi"]["excluding"]),
    )
