"""A job's Plan: all that is decided before it starts. Nothing here touches a machine."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

from hvdctr.cluster.workers.options import in_copy
from hvdctr.launch.launchers import LAUNCHERS
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.topology import JobHost, Topology
from hvdctr.remote.job import rank_script
from hvdctr.remote.job.runner import Start
from hvdctr.remote.monitor import restarts, stalls


@dataclass(frozen=True)
class HostPlan:
    host: JobHost
    variables: Mapping[str, str]  # what its ranks get beside the container's own
    rank_script: str
    start: Start | None  # the launcher's process, if it has one here
    needs_workloads: bool


@dataclass(frozen=True)
class Plan:
    job: JobSpec
    topology: Topology
    hosts: tuple[HostPlan, ...]  # the primary is first


def make_plan(job: JobSpec, topology: Topology) -> Plan:
    starts = LAUNCHERS[job.launcher].starts(job, topology)
    hosts = (plan_host(job, topology, host, starts.get(index)) for index, host in enumerate(topology.hosts))
    return Plan(job, topology, tuple(hosts))


def plan_host(job: JobSpec, topology: Topology, host: JobHost, start: Start | None = None) -> HostPlan:
    setup = LAUNCHERS[job.launcher].rank_setup(job, topology, host)
    variables = {**host.defaults, **setup.variables, "HVDCTR_LOGDIR": posixpath.join(host.workdir, job.logdir)}
    variables |= restarts.variables(job.attempt, job.max_restarts, list(variables))
    variables |= {**job.env, **stalls.variables(job.stall_timeout, job.progress_timeout, job.env)}
    fallbacks = {} if host.has_nccl_interface else {"NCCL_SOCKET_IFNAME": f"={host.interface}"}
    python_path = [in_copy(each, job.folder, host.copy) for each in job.python_path if "PYTHONPATH" not in job.env]
    needs_workloads = job.needs_workloads or setup.needs_workloads or host.hides_memory
    script = rank_script.script(
        job.ranks_command, host.workdir, setup, variables, fallbacks, needs_workloads, python_path, job.stdin
    )
    return HostPlan(host, {**setup.fallbacks, **fallbacks, **variables}, script, start, needs_workloads)
