"""Whether a script that asks for several workers would run alone on each rank, unaware of the others."""

from typing import Iterator, Sequence

from ..launchers import frameworks
from .findings import Checked, Finding

_ALONE = "so each rank would train alone"


def judge(workers: Sequence[Checked], launcher: str) -> Iterator[Finding]:
    """These are warnings, since a script's text does not prove what it does."""
    uses = workers[0].facts.uses
    if sum(each.ranks for each in workers) < 2:
        return
    needs_mpi = [name for name in ("horovod", "mpi4py") if name in uses]
    if needs_mpi and launcher in (*frameworks.SETUPS, "torchrun"):
        fact = f"the script imports {needs_mpi[0]}, which the launcher {launcher} tells of no other rank, {_ALONE}"
        yield Finding((), fact, "if it uses that, run it with --launcher mpirun")
    is_configured = launcher == "tensorflow" or "own cluster" in uses or "horovod" in uses
    if "MultiWorkerMirroredStrategy" in uses and not is_configured:
        fact = f"the script uses MultiWorkerMirroredStrategy, and the launcher {launcher} sets no TF_CONFIG, {_ALONE}"
        yield Finding((), fact, "pass --launcher tensorflow")
    if "lightning" in uses and "trainer" in uses and "num_nodes" not in uses and (workers[1:] or "one device" in uses):
        lack = "no num_nodes" if workers[1:] else "one device"
        fact = f"the script gives Lightning {lack}, so its ranks would fail or train apart"
        yield Finding((), fact, f"give it num_nodes={len(workers)} and devices={workers[0].ranks}")
    shares = {len(each.facts.gpus) // each.ranks for each in workers if each.ranks}
    if (launcher in ("jax", "tensorflow") or "jax.distributed" in uses) and len(shares) > 1 and min(shares):
        fact = f"the framework expects equal ranks, so each gets {min(shares)} of its host's GPUs, and some stay idle"
        yield Finding((), fact, "give each host one slot for each GPU")
    if "own launcher" in uses and ("own hosts" not in uses or any(each.ranks > 1 for each in workers)):
        fact = "the command starts processes itself, as torchrun or `accelerate launch` do, and each rank would do that"
        yield Finding((), fact, "run the Python script directly, or make torchrun the command's first word")
