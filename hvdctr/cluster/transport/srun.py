"""Reaching the nodes of a Slurm allocation with srun, which needs no ssh to them."""

import functools
import os
import re
import shutil
import threading

from hvdctr.cluster import allocations, hosts
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.transport import connection
from hvdctr.cluster.transport.base import ConnectOptions, Transport
from hvdctr.core import programs
from hvdctr.core.errors import HvdctrError

# srun takes the others for its own options, though they describe the whole job.
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTER_NAME", "SLURM_JWT", "SLURM_WORKING_CLUSTER")
_DROPPED = re.compile(r"S(LURM|RUN)_\w+|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL")
_FILTERS = ("SQUEUE_", "SCANCEL_", "SACCT_")  # a user's defaults, which could hide our job from these
_ANSWER_SECONDS = 60
_asking = threading.Lock()  # so that slurmctld is asked once, and not by the thread of each host


class Unanswered(HvdctrError):
    """A command timed out, so Slurm may or may not have carried it out."""


def ask(*argv: str) -> str:
    """Run one of Slurm's commands. A refusal is raised, in its own words."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
    try:
        done = programs.run(argv, timeout=_ANSWER_SECONDS, env=env)
    except FileNotFoundError:
        fix = "run this on one of the cluster's login nodes"
        raise HvdctrError(f"there is no {argv[0]} on this machine", fix) from None
    except TimeoutError:
        raise Unanswered(f"{argv[0]} has not answered for {_ANSWER_SECONDS} s", "see `scontrol ping`") from None
    if done.status:
        raise HvdctrError(f"{argv[0]} failed", "see Slurm's words above", detail=(done.stderr or done.stdout).strip())
    return done.stdout


def gpu_counts(described: str) -> dict[str, int]:
    """Each node's GPUs, from `scontrol --details show job`. No variable has these counts, which may differ."""
    counts: dict[str, int] = {}
    for nodes, resources in re.findall(r"(?m)^ +Nodes=(\S+) CPU_IDs=.* GRES(?:_IDX)?=(\S*)", described):
        numbers = re.findall(r"(?:^|,)(?:gres[:/])?gpu(?::[^:,()]+)?:(\d+)(?=\(|,|$)", resources)
        counts |= {host.name: sum(map(int, numbers)) for host in hosts.parse(nodes)}
    return counts


@functools.cache
def allocated_nodes() -> frozenset[str]:
    """The nodes of the allocation that we are in, if srun can be run here."""
    nodes = allocations.slurm(os.environ) if os.environ.get("SLURM_JOB_ID") and shutil.which("srun") else []
    return frozenset(each.name for each in nodes)


@functools.cache
def _gpus_of(job: str) -> dict[str, int]:
    return gpu_counts(ask("scontrol", "--all", "--details", "show", "job", job))


class Srun(Transport):
    ends_all_it_started = True

    def reaches(self, host: Host, options: ConnectOptions) -> bool:
        return bool(options.allocation) or host.name in allocated_nodes()

    def command(self, host: Host, options: ConnectOptions) -> list[str]:
        """The agent's step has all of the job's processors and GPUs on that node."""
        job = options.allocation or os.environ["SLURM_JOB_ID"]
        dropped = [f"-u{name}" for name in os.environ if _DROPPED.fullmatch(name) and name not in _KEPT]
        step = f"--jobid={job} --nodes=1 --ntasks=1 --nodelist={host.name} --overlap --whole --cpu-bind=none"
        step += " --mpi=none --unbuffered --quiet --export=ALL --chdir=/ --job-name=hvdctr"
        with _asking:
            step += f" --gpus={count}" if (count := _gpus_of(job).get(host.name)) else ""
        # Slurm sets this only where the job has GPUs. Elsewhere, any that there are belong to others.
        agent = f"export CUDA_VISIBLE_DEVICES; : ${{CUDA_VISIBLE_DEVICES=}}; {connection.remote_command()}"
        return ["env", *dropped, "srun", *step.split(), "/bin/sh", "-c", agent]

    def explain(self, host: Host, said: str) -> HvdctrError:
        if connection.NO_PYTHON in said:
            return HvdctrError("there is no Python 3.6 or later", "have python3 on the PATH there", host.label)
        fix = "see its words above, and that the job still runs"
        return HvdctrError("srun could not start a step", fix, host.label, said)
