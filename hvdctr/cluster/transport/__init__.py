"""How the controller reaches a host, and its connection to the agent there."""

from hvdctr.cluster.transport import local, srun, ssh
from hvdctr.cluster.transport.base import Transport

TRANSPORTS: dict[str, Transport] = {  # a host is reached by the first that can
    "srun": srun.Srun(),
    "local": local.Local(),
    "ssh": ssh.Ssh(),
}
