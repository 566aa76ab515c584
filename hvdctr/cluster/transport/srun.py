"""Reaching the nodes of a Slurm allocation with srun, which needs no ssh to them."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from hvdctr.cluster import hostfiles, hosts
from hvdctr.cluster.transport import connection
from hvdctr.core.errors import HvdctrError

# srun takes the others for its own options, though they describe the whole job.
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTER_NAME", "SLURM_JWT", "SLURM_WORKING_CLUSTER")
_DROPPED = re.compile(r"S(LURM|RUN)_\w+|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL")
_ANSWER_SECONDS = 60


class Unanswered(HvdctrError):
    """Slurm may have done what it was asked, or not."""


def ask(*argv: str) -> str:
    """Run one of Slurm's commands. A refusal is raised, in its own words."""
    if not shutil.which(argv[0]):
        raise HvdctrError(f"there is no {argv[0]} on this machine", "run this on one of the cluster's login nodes")
    try:
        done = subprocess.run(argv, input="", capture_output=True, text=True, errors="replace", timeout=_ANSWER_SECONDS)
    except subprocess.TimeoutExpired:
        raise Unanswered(f"{argv[0]} has not answered for {_ANSWER_SECONDS} s", "see `scontrol ping`") from None
    if done.returncode:
        raise HvdctrError(f"{argv[0]} failed", "see Slurm's words above", detail=(done.stderr or done.stdout).strip())
    return done.stdout


def gpu_counts(described: str) -> dict[str, int]:
    """From `scontrol --details show job`. No variable has each node's count, which may be uneven."""
    counts: dict[str, int] = {}
    for nodes, resources in re.findall(r"(?m)^ +Nodes=(\S+) CPU_IDs=.* GRES(?:_IDX)?=(\S*)", described):
        numbers = re.findall(r"(?:^|,)(?:gres[:/])?gpu(?::[^:,()]+)?:(\d+)(?=\(|,|$)", resources)
        counts |= {host.name: sum(map(int, numbers)) for host in hosts.parse(nodes)}
    return counts


@dataclass(frozen=True)
class Allocation:
    job: str
    nodes: frozenset[str]

    @classmethod
    def current(cls, environment: Mapping[str, str]) -> "Allocation | None":
        job, nodes = environment.get("SLURM_JOB_ID"), hostfiles.slurm_allocation(environment)
        return cls(job, frozenset(each.name for each in nodes)) if job and nodes and shutil.which("srun") else None

    @functools.cached_property
    def _gpus(self) -> dict[str, int]:
        return gpu_counts(ask("scontrol", "--details", "show", "job", self.job))

    def command(self, node: str) -> list[str]:
        """Starts the agent in a step that has all of the job's processors and GPUs on that node."""
        dropped = [f"-u{name}" for name in os.environ if _DROPPED.fullmatch(name) and name not in _KEPT]
        step = f"--jobid={self.job} --nodes=1 --ntasks=1 --nodelist={node} --overlap --whole --cpu-bind=none"
        step += " --mpi=none --unbuffered --quiet --export=ALL --chdir=/ --job-name=hvdctr"
        gpus = [f"--gpus={self._gpus[node]}"] if self._gpus.get(node) else []
        # Slurm sets this only where the job has GPUs. Elsewhere, any that there are belong to others.
        agent = [
            "/bin/sh",
            "-c",
            f"export CUDA_VISIBLE_DEVICES; : ${{CUDA_VISIBLE_DEVICES=}}; {connection.remote_command()}",
        ]
        return ["env", *dropped, "srun", *step.split(), *gpus, *agent]


def explain(node: str, said: str) -> HvdctrError:
    if connection.NO_PYTHON in said:
        return HvdctrError("there is no Python 3.6 or later", "have python3 on the PATH there", node)
    return HvdctrError("srun could not start a step", "see its words above, and that the job still runs", node, said)
