"""Setting a job's agents to watch each other. See hvdctr.remote.job.liveness."""

import secrets
from collections.abc import Sequence
from ipaddress import IPv4Network

from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.network import peers_of
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch.plan import Plan
from hvdctr.launch.workers import Worker
from hvdctr.remote.common.network import Endpoint
from hvdctr.remote.job import liveness


class Liveness:
    """Links the pairs on which the network was tried; in an elastic job, each host and the primary."""

    def __init__(self, plan: Plan, workers: Sequence[Worker]) -> None:
        self._job, self._count = plan.job, len(workers)
        job, token = plan.job, secrets.token_hex(16)

        def listen(index: int) -> liveness.Peer:
            port = workers[index].connection.call(
                liveness.receive_peers, token, job.network.port_range, job.connect.host_timeout, vital=not job.elastic
            )
            return liveness.Peer(index, workers[index].label, Endpoint(plan.topology.hosts[index].address, port, token))

        listeners = 1 if job.elastic else len(workers) - 1
        self._listening = [] if IPv4Network(plan.topology.subnet).is_loopback else on_each(range(listeners), listen)

    def add(self, worker: Worker, index: int) -> None:
        """Connect a worker to those of its peers that come before it."""
        wanted = [0] if self._job.elastic else peers_of(index, self._count)
        try:
            if peers := [self._listening[other] for other in wanted if other < min(index, len(self._listening))]:
                worker.connection.call(liveness.join, peers, index, self._job.connect.host_timeout)
        except HvdctrError as error:
            if self._job.network.tried:
                raise
            report.warn(f"{error}, so its loss may go unnoticed", error.fix)
