"""The variables by which PyTorch, JAX and TensorFlow learn of a job's other ranks."""

import json
import shlex
from typing import Callable, Collection, Dict, List, Mapping

from ..common.shell import exports
from ..job.rank_script import RankSetup
from .world import Torchrun, World

# Below the ports that Linux gives to outgoing connections, one of which could take ours before a rank listens on it.
PORTS = (20000, 29499)
# Accelerate and Hugging Face's Trainer otherwise overlook the other ranks on a host without an accelerator.
_ON_CPUS = """\
[ -e /dev/kfd ] || [ -e /dev/accel ] || [ -e /dev/dri/renderD128 ] || [ -e /dev/nvidiactl ] ||
    export ACCELERATE_USE_CPU="${ACCELERATE_USE_CPU:-true}"
"""
_FROM_OPEN_MPI = """\
export RANK=$OMPI_COMM_WORLD_RANK LOCAL_RANK=$OMPI_COMM_WORLD_LOCAL_RANK ROLE_RANK=$OMPI_COMM_WORLD_RANK
export LOCAL_WORLD_SIZE=$OMPI_COMM_WORLD_LOCAL_SIZE
"""
# JAX has no variables of its own for a rank. It reads Open MPI's if this one, which version 5 lacks, is there.
_AS_UNDER_OPEN_MPI = 'export OMPI_MCA_orte_hnp_uri="${OMPI_MCA_orte_hnp_uri-}"\n'
_TORCHRUNS_PYTHON = """"${PYTHON_EXEC:-$(tr '\\0' '\\n' </proc/$PPID/cmdline | head -n 1)}\""""


def ports_needed(launcher: str, is_first: bool, ranks: int) -> int:
    """On one host: one for each of TensorFlow's ranks, and else only one for rank 0."""
    return ranks if launcher == "tensorflow" else int(is_first)


def _torch_variables(world: World, index: int) -> Dict[str, str]:
    """Those that torchrun gives to all ranks of a host."""
    return {
        "MASTER_ADDR": world.master_address,
        "MASTER_PORT": world.master_port,
        "WORLD_SIZE": str(world.size),
        "ROLE_WORLD_SIZE": str(world.size),
        "GROUP_RANK": str(index),
        "GROUP_WORLD_SIZE": str(len(world.members)),
        "TORCHELASTIC_RUN_ID": run_id(world),  # by which Lightning knows that its processes have been started for it
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def run_id(world: World) -> str:
    return f"hvdctr-{world.master_address}-{world.master_port}"


def _base(world: World, index: int) -> RankSetup:
    member = world.members[index]
    fallbacks = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if member.interface:
        fallbacks["GLOO_SOCKET_IFNAME"] = member.interface
    return RankSetup("RANK", "LOCAL_RANK", fallbacks=fallbacks, epilogue="" if member.gpus else _ON_CPUS)


def for_pytorch(world: World, index: int) -> RankSetup:
    """With torchrun's defaults."""
    setup = _base(world, index)
    threads = {"OMP_NUM_THREADS": "1"} if len(world.members[index].ranks) > 1 else {}
    return setup._replace(fallbacks={**setup.fallbacks, **threads})


def under_torchrun(world: World, index: int, line: Torchrun) -> RankSetup:
    reserved = ["RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", *_torch_variables(world, index)]
    return for_pytorch(world, index)._replace(reserved=reserved, program=_TORCHRUNS_PYTHON if line.own_python else "")


def _spawned(setup: RankSetup, world: World, index: int, variables: Mapping[str, str], epilogue: str) -> RankSetup:
    local = {"LOCAL_WORLD_SIZE": str(len(world.members[index].ranks))}
    return setup._replace(
        prologue="export ROLE_RANK=$RANK\n",
        variables={**_torch_variables(world, index), **local, **variables},
        epilogue=setup.epilogue + epilogue,
    )


def _torch(world: World, index: int) -> RankSetup:
    return _spawned(for_pytorch(world, index), world, index, {}, "")


def _jax(world: World, index: int) -> RankSetup:
    variables = {"OMPI_COMM_WORLD_SIZE": str(world.size), **_coordinator(world)}
    lines = "export OMPI_COMM_WORLD_RANK=$RANK OMPI_COMM_WORLD_LOCAL_RANK=$LOCAL_RANK\n" + _for_jax(world, index)
    return _spawned(_base(world, index), world, index, variables, lines)._replace(needs_workloads=True)


def _coordinator(world: World) -> Dict[str, str]:
    return {"JAX_COORDINATOR_ADDRESS": f"{world.master_address}:{world.master_port}"}


def _for_jax(world: World, index: int) -> str:
    """By itself, JAX takes one GPU for each rank."""
    numbers = [str(number) for number in range(len(world.members[index].gpus))]
    shares = _by_local_rank("JAX_LOCAL_DEVICE_IDS", _shares(numbers, world, index)) if world.gpus_per_rank > 1 else ""
    unless_set = f'[ -n "$JAX_LOCAL_DEVICE_IDS" ] || {shares}' if shares else ""
    return _AS_UNDER_OPEN_MPI + _past_proxies(world) + unless_set


def _tensorflow(world: World, index: int) -> RankSetup:
    by_rank = {rank: f"{each.address}:{port}" for each in world.members for rank, port in zip(each.ranks, each.ports)}
    workers = [by_rank[rank] for rank in sorted(by_rank)]
    config = json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": "@"}})
    lines = "export TF_CONFIG=" + "$RANK".join(map(shlex.quote, config.split('"@"'))) + "\n" + _past_proxies(world)
    if world.gpus_per_rank:  # a process takes all that it sees
        lines += _by_local_rank("CUDA_VISIBLE_DEVICES", _shares(list(world.members[index].gpus), world, index))
    return _spawned(_base(world, index), world, index, {"HVDCTR_TF_WORKERS": ",".join(workers)}, lines)


def _shares(gpus: List[str], world: World, index: int) -> List[str]:
    count = world.gpus_per_rank
    return [",".join(gpus[at * count : (at + 1) * count]) for at in range(len(world.members[index].ranks))]


def _by_local_rank(name: str, values: List[str]) -> str:
    cases = "".join(f"{at}) {exports({name: value})};;\n" for at, value in enumerate(values))
    return f"case $LOCAL_RANK in\n{cases}esac\n"


def _past_proxies(world: World) -> str:
    """gRPC would send the ranks' traffic to a web proxy. It reads this variable in place of no_proxy."""
    addresses = shlex.quote(",".join(each.address for each in world.members))
    setting = f'no_grpc_proxy={addresses},"${{no_grpc_proxy:-$no_proxy}}"'
    return f'[ -z "$grpc_proxy$https_proxy$http_proxy" ] || export {setting}\n'


SETUPS: Mapping[str, Callable[[World, int], RankSetup]] = {"torch": _torch, "jax": _jax, "tensorflow": _tensorflow}


def under_mpirun(world: World, index: int, uses: Collection[str]) -> RankSetup:
    """PyTorch's variables, and JAX's if the script `uses` that. TF_CONFIG would mislead an Estimator under Horovod."""
    joins = "torch.distributed" in uses or "jax.distributed" in uses
    if world.size == 1 and (not joins or "lightning" in uses or "accelerate" in uses):
        return RankSetup()  # a trainer that is not told that it is a rank uses all GPUs itself
    base, variables = _base(world, index), _torch_variables(world, index)
    setup = RankSetup(variables=variables, prologue=_FROM_OPEN_MPI, fallbacks=base.fallbacks, epilogue=base.epilogue)
    if "jax.distributed" not in uses:
        return setup
    variables.update(_coordinator(world))
    return setup._replace(variables=variables, epilogue=_for_jax(world, index), needs_workloads=True)
