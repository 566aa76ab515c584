"""No runtime: we are inside the container already."""

from hvdctr.remote.common.containers import Command, Node, Probe
from hvdctr.runtimes.base import ContainerSpec, Runtime
from hvdctr.runtimes.common import cuda_env


class InPlace(Runtime):
    probe = Probe()
    image_form = None

    def command(self, spec: ContainerSpec, node: Node) -> Command:
        return Command(spec.command, cuda_env(spec) if node.gpus else {})
