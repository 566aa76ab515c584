"""A container spec in, a command line out. Nothing here touches a machine."""

from collections.abc import Callable

from hvdctr.runtimes import bwrap, docker, enroot, none
from hvdctr.runtimes.base import Command, ContainerSpec, Node

_RUNTIMES: dict[str, Callable[[ContainerSpec, Node], Command]] = {
    "docker": docker.command,
    "enroot": enroot.command,
    "bwrap": bwrap.command,
    "none": none.command,
}
AUTO_ORDER = ("docker", "enroot", "bwrap")


def command_for(spec: ContainerSpec, node: Node) -> Command:
    return _RUNTIMES[node.runtime](spec, node)
