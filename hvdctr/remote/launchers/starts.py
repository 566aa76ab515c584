"""The process that starts one host's ranks: a small program of ours, or the image's torchrun."""

import shlex
from typing import Any, Mapping

from ..common.errors import HvdctrError
from ..common.shell import exports
from ..job import rank_script
from ..job.runner import Start
from . import frameworks, spawn
from .world import Torchrun, World


def by_spawn(world: World, index: int) -> Start:
    loader: Any = spawn.__spec__.loader  # in a pod, the source is in a zip file
    ranks = ",".join(map(str, world.members[index].ranks))
    argv = ("python3", "-I", "-S", "spawn.py", ranks, *rank_script.COMMAND)
    return Start(argv, {"spawn.py": loader.get_source(spawn.__name__)})


def by_torchrun(world: World, index: int, line: Torchrun, variables: Mapping[str, str], workdir: str) -> Start:
    """With the static rendezvous, in which the hosts keep their order and may have different numbers of ranks."""
    if line.hosts not in (None, len(world.members)):
        fact = f"torchrun's --nnodes is {line.hosts}, but the job has ranks on {len(world.members)}"
        raise HvdctrError(fact, "leave it out: hvdctr counts the hosts")
    # With underscores, which every version takes.
    ours = [
        f"--nnodes={len(world.members)}",
        f"--node_rank={index}",
        f"--nproc_per_node={len(world.members[index].ranks)}",
        f"--master_addr={world.master_address}",
        f"--master_port={line.port or world.master_port}",
    ]
    named = any(word.startswith("--rdzv_id=") for word in line.words)
    ours += [] if named else [f"--rdzv_id={frameworks.run_id(world)}"]
    fallbacks = frameworks.for_pytorch(world, index).fallbacks
    script = f'{rank_script.unless_set(fallbacks)}{exports(variables)}cd {shlex.quote(workdir)} && exec "$@"\n'
    argv = ("/bin/sh", "enter", *line.words, *ours, "--no_python", *rank_script.COMMAND)
    return Start(argv, {"enter": script})
