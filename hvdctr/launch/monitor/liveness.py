"""Setting a job's agents to watch each other. See hvdctr.remote.job.liveness."""

import secrets
from collections.abc import Sequence
from typing import Any

from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.network import Network, peers_of
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.workers import Worker


class Liveness:
    """Between the pairs on which the network was tried. An elastic job's hosts watch only the primary."""

    def __init__(self, job: JobSpec, used: Sequence[Worker], chosen: Network, seconds: int) -> None:
        self._job, self._count, self._token, self._seconds = job, len(used), secrets.token_hex(16), seconds

        def listen(index: int) -> dict[str, Any]:
            port = used[index].connection.call(
                "job.liveness.receive_peers",
                token=self._token,
                within=job.network.port_range,
                seconds=seconds,
                vital=not job.elastic,
            )
            address = str(chosen.interfaces[index].address.ip)
            return {"index": index, "label": used[index].label, "address": address, "port": port}

        listeners = 0 if chosen.subnet.is_loopback else 1 if job.elastic else len(used) - 1
        self._listening = on_each(range(listeners), listen)

    def add(self, worker: Worker, index: int) -> None:
        wanted = [0] if self._job.elastic else peers_of(index, self._count)
        try:
            if peers := [self._listening[other] for other in wanted if other < min(index, len(self._listening))]:
                worker.connection.call(
                    "job.liveness.join", peers=peers, token=self._token, index=index, seconds=self._seconds
                )
        except HvdctrError as error:
            if self._job.network.tried:
                raise
            report.warn(f"{error}, so its loss may go unnoticed", error.fix)
