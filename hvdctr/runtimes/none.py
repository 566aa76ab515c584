"""No runtime: we are inside the container already."""

from hvdctr.runtimes.base import Command, ContainerSpec, Node
from hvdctr.runtimes.common import cuda_env


def command(spec: ContainerSpec, node: Node) -> Command:
    return Command(spec.command, cuda_env(spec) if node.gpus else {})
