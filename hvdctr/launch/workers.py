"""A job's workers: a connection into each container, and what was found there."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from hvdctr.cluster import network
from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.keys import KeyPair
from hvdctr.cluster.network import Member
from hvdctr.cluster.transport.connection import Connection
from hvdctr.cluster.workers import login
from hvdctr.cluster.workers.options import in_copy
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch.launchers import LAUNCHERS
from hvdctr.launch.spec import JobSpec
from hvdctr.remote.job import container

if TYPE_CHECKING:
    from hvdctr.cluster.workers.starter import Started


@dataclass(frozen=True)
class Worker:
    host: Host
    connection: Connection
    slots: int
    port: int | None  # None for the container that we are in
    host_keys: tuple[str, ...]
    member: Member
    facts: container.ContainerFacts  # its `clock` is in seconds ahead of ours
    patience: float = 0  # as in Fleet.patience_on
    copy: str | None = None  # as in Started

    @property
    def label(self) -> str:
        return self.connection.host


class Provider(Protocol):
    """Where a job's workers come from."""

    key: KeyPair | None  # with which the primary logs in to the others
    commit: str | None

    def reach(self, hosts: Sequence[Host]) -> list[Worker]: ...

    def reach_again(self, hosts: Sequence[Host], troubled: float) -> list[Worker]:
        """For a further attempt, after a failure that began at this time. Workers that still run are used again."""

    def stand_by(self, spares: Sequence[Host]) -> list[Host]:
        """Get spares ready. Returns those that are."""

    def joining(self, host: Host) -> AbstractContextManager[Worker]:
        """Reach a host for an elastic job that runs. If the block fails, the host is left."""

    def begin(self) -> None:
        """An attempt's ranks are about to start."""

    def finish(self, exit_status: int) -> list[HvdctrError]:
        """Returns the reasons why results could not be collected."""


def ready_spares(spares: Sequence[Host], prepare: Callable[[Host], object]) -> list[Host]:
    """A spare that fails does not keep the job from starting."""

    def is_ready(host: Host) -> bool:
        try:
            prepare(host)
        except HvdctrError as error:
            report.warn(f"{host.label} cannot be a spare: {error.fact}", error.fix)
            return False
        return True

    return list(itertools.compress(spares, on_each(spares, is_ready)))


def survey(job: JobSpec, host: Host, port: int | None, entered: login.Login, copy: str | None = None) -> Worker:
    link = entered.connection
    wanted = container.Wanted(
        workdir=in_copy(job.workdir or job.folder or "/", job.folder, copy),
        named=bool(job.workdir),
        programs=list(filter(None, {"mpirun", "ssh", LAUNCHERS[job.launcher].needs(job).program})),
        command=job.ranks_command,
        script=job.script,
        variables=container.affecting(job.env),
    )
    facts = link.call(container.survey, in_place=port is None, wanted=wanted)
    slots = (len(facts.gpus) or host.slots_without_gpus) if host.slots is None else host.slots
    member = network.member(link.host, facts.addresses)
    facts = facts._replace(clock=facts.clock - time.time())
    return Worker(host, link, slots, port, entered.host_keys, member, facts, entered.patience, copy)


def survey_started(job: JobSpec, started: Sequence["Started"]) -> list[Worker]:
    """Survey new workers, over the connections that they were started with."""

    def one(each: "Started") -> Worker:
        assert each.login
        return survey(job, each.worker.host, each.worker.port, each.login, each.copy)

    return on_each(started, one)
