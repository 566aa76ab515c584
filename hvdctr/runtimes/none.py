"""No runtime: we are inside the container already."""

from hvdctr.runtimes.common import cuda_env
from hvdctr.runtimes.spec import Command, ContainerSpec, Node


def command(spec: ContainerSpec, node: Node) -> Command:
    return Command(spec.command, cuda_env(spec) if node.gpus else {})
