"""This machine, which needs no login."""

from hvdctr.cluster.hosts import Host
from hvdctr.cluster.transport import connection
from hvdctr.cluster.transport.base import ConnectOptions, Transport
from hvdctr.core.errors import HvdctrError


class Local(Transport):
    def reaches(self, host: Host, options: ConnectOptions) -> bool:
        return host.is_local

    def command(self, host: Host, options: ConnectOptions) -> list[str]:
        return connection.local_command()

    def explain(self, host: Host, said: str) -> HvdctrError:
        return HvdctrError("Python could not start the agent", "see its words above", host.label, said)
