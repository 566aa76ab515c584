"""The hosts that a batch system has given to the job that we are in."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from hvdctr.cluster import hostfiles, hosts
from hvdctr.cluster.hosts import Host
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError

_HOSTFILES = ("PBS_NODEFILE", "PE_HOSTFILE", "LSB_DJOB_HOSTFILE", "COBALT_NODEFILE", "OAR_NODEFILE", "LOADL_HOSTFILE")
_JOB_IDS = ("PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID", "LOADL_STEP_ID")
_FIX = "name the hosts with -H or --hostfile"


def without_slurm(environment: Mapping[str, str]) -> list[Host]:
    """The hosts and slots of another system's allocation, as mpirun would read them. One that cannot be is named."""
    try:
        found = _lsf(environment) or _from_file(environment)
    except HvdctrError as error:
        report.warn(f"the allocation's hosts are not known, so the job runs on this machine alone: {error.fact}", _FIX)
        return []
    if not found and (names := [name for name in _JOB_IDS if environment.get(name)]):
        report.warn(f"{names[0]} is set, but no list of hosts, so the job runs on this machine alone", _FIX)
    if "CSM_ALLOCATION_ID" in environment and len(found) > 1:
        # Under IBM's CSM the first host only launches, and slots count processors. As horovodrun does, go by the GPUs.
        return [replace(each, slots=None) for each in found[1:]]
    return found


def _lsf(environment: Mapping[str, str]) -> list[Host]:
    """LSB_MCPU_HOSTS is `a 4 b 4`. LSB_HOSTS names a host for each slot, and is left out of large jobs."""
    if words := environment.get("LSB_MCPU_HOSTS", "").split():
        return hostfiles.parse([" ".join(words[at : at + 2]) for at in range(0, len(words), 2)], "LSB_MCPU_HOSTS")
    return hostfiles.parse(environment.get("LSB_HOSTS", "").split(), "LSB_HOSTS")


def _from_file(environment: Mapping[str, str]) -> list[Host]:
    name = next((each for each in _HOSTFILES if environment.get(each)), None)
    return hostfiles.read(Path(environment[name]), name) if name else []


def slurm(environment: Mapping[str, str]) -> list[Host]:
    """The allocation's nodes, if we are in one.

    A node gets a slot for each GPU, whatever the task count: batch scripts often ask for one task a node.
    """
    listed = environment.get("SLURM_JOB_NODELIST") or environment.get("SLURM_NODELIST")
    if not listed:
        return []
    nodes = hosts.parse(listed)
    if not environment.keys() & {"SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE"}:
        return nodes  # then Slurm's task count is only its count of processors
    text = environment.get("SLURM_TASKS_PER_NODE", "")
    runs = [re.fullmatch(r"([1-9][0-9]{0,3})(?:\(x([0-9]{1,4})\))?", each) for each in text.split(",")]
    tasks = (min(int(run[1]), hosts.MOST_SLOTS) for run in runs if run for _ in range(int(run[2] or 1)))
    counts = list(itertools.islice(tasks, len(nodes) + 1))
    if not all(runs) or len(counts) != len(nodes):  # as inside a step that has fewer nodes
        return nodes
    return [replace(node, slots_without_gpus=count) for node, count in zip(nodes, counts, strict=True)]
