"""Setting a job's agents to watch each other. See hvdctr.node.lookout."""

import secrets

from hvdctr.cluster.network import Network
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch.request import Job
from hvdctr.launch.sites import Site


class Lookout:
    def __init__(self, job: Job, primary: Site, chosen: Network, seconds: int) -> None:
        self._tolerant = not job.network.tried
        self._where = None
        if not chosen.subnet.is_loopback and (len(chosen.interfaces) > 1 or job.elastic):
            both = {"token": secrets.token_hex(16), "seconds": seconds}
            port = primary.connection.call(
                "lookout.receive_peers", None, None, within=job.network.port_range, vital=not job.elastic, **both
            )
            self._where = {"address": str(chosen.interfaces[0].address.ip), "port": port, **both}

    def add(self, site: Site, index: int) -> None:
        try:
            if self._where:
                site.connection.call("lookout.join", index=index, **self._where)
        except HvdctrError as error:
            if not self._tolerant:
                raise
            report.warn(f"{error}, so its loss may go unnoticed", error.fix)
