"""The launcher of a job whose user has named none."""

from typing import List, Sequence

from .. import messages
from ..job.container import ContainerFacts

MPIRUN = "mpirun"
NAMES = {"torch": "PyTorch", "jax": "JAX", "tensorflow": "TensorFlow"}
_SIGNS = {  # in a script: that it starts that framework's own distribution
    "torch": ("torch.distributed", "lightning", "accelerate"),
    "jax": ("jax.distributed",),
    "tensorflow": ("MultiWorkerMirroredStrategy",),
}


def installed(facts: ContainerFacts) -> List[str]:
    return [name for name, title in NAMES.items() if name in facts.packages or title in facts.frameworks]


def choose(workers: Sequence[ContainerFacts]) -> str:
    """mpirun wherever there is one. It is also the answer if nothing tells, and the checks then say what is missing."""
    first = workers[0]
    if any(each.programs[MPIRUN] for each in workers) or is_for_horovod(first):
        return MPIRUN
    present = installed(first)
    distributing = [name for name in present if set(_SIGNS[name]) & set(first.uses)]
    fitting = distributing or [name for name in present if name in first.uses] or present
    if len(fitting) != 1:
        return MPIRUN
    why = f"the {software(first)} has" if fitting == present else "the script uses"
    messages.note(f"there is no mpirun, and {why} {NAMES[fitting[0]]}, so the launcher is {fitting[0]}")
    return fitting[0]


def is_for_horovod(facts: ContainerFacts) -> bool:
    return "horovod" in facts.packages and ("horovod" in facts.uses or not facts.uses)


def software(facts: ContainerFacts) -> str:
    """What a worker's programs come from."""
    return "environment" if facts.is_host else "image"


def without_mpirun_fix(facts: ContainerFacts) -> str:
    if is_for_horovod(facts):
        return f"use an {software(facts)} with Open MPI, or pass --gloo"
    if installed(facts):
        return f"name the script's framework: --launcher {' or '.join(installed(facts))}"
    return (
        f"use an {software(facts)} with Open MPI, or start the ranks without MPI: --launcher torch, jax or tensorflow"
    )
