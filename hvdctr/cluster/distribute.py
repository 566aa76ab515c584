"""`hvdctr keys distribute`: letting other hosts start workers that this machine can log in to."""

from collections.abc import Sequence

from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.keys import Keys
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.remote.host.keys import FORMAT, FORMAT_FILE, install


def distribute(keys: Keys, hosts: Sequence[Host], options: ConnectOptions, force: bool) -> list[bool]:
    """For each host, whether its keys changed."""
    files = {FORMAT_FILE: FORMAT + "\n", **keys.worker_files()}
    with Fleet(options) as fleet:
        return on_each(hosts, lambda host: fleet.to_host(host).call(install, files, force))
