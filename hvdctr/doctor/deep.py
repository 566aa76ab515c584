"""The checks that take seconds: the speed of the links, and an allreduce."""

import io
import secrets
from collections.abc import Sequence
from dataclasses import replace

from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.keys import KeyPair
from hvdctr.cluster.network import Network, NetworkOptions
from hvdctr.cluster.transport.connection import Connection
from hvdctr.doctor import gpus
from hvdctr.doctor.report import Link, Report
from hvdctr.launch import bundle, checks, planning
from hvdctr.launch.execute import attempt
from hvdctr.launch.findings import as_error
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.workers import Worker
from hvdctr.remote.checks.driver import ON_CPUS
from hvdctr.remote.checks.findings import Finding, refusal, warning
from hvdctr.remote.common import links
from hvdctr.remote.common.network import Endpoint, stop_serving
from hvdctr.remote.launchers import choice
from hvdctr.workloads.reports import bench

_SEND_SECONDS = 0.5
_SLOW = 0.2  # of the median link
_STALL_SECONDS = 120
_ONE_SUM = {"min_size": 4 << 20, "max_size": 4 << 20, "iterations": 1, "links": False, "seconds": 180}


def measure_links(outcome: Report, connections: Sequence[Connection], chosen: Network, options: NetworkOptions) -> None:
    """Time the link from each host to the next, as in a ring allreduce. No host is in two at once."""
    count, token = len(connections), secrets.token_hex(16)
    hosts = [each.host for each in connections]
    with outcome.trying("links", hosts):
        on_each(connections, lambda each: each.call(stop_serving))
        ports = on_each(connections, lambda each: each.call(links.answer, token, options.port_range))

        def measure(index: int) -> Link:
            source, target = connections[index], (index + 1) % count
            address = str(chosen.interfaces[target].address.ip)
            speed = source.call(links.measure, Endpoint(address, ports[target], token), _SEND_SECONDS)
            return Link(source.host, connections[target].host, speed.round_trip_seconds, speed.bits_a_second)

        for senders in (range(0, count - 1, 2), range(1, count - 1, 2), [count - 1]):
            outcome.links += on_each(senders, measure)
        on_each(connections, lambda each: each.call(stop_serving))
        outcome.links.sort(key=lambda link: hosts.index(link.source))
        usual = sorted(outcome.links, key=lambda link: link.bits_a_second)[len(outcome.links) // 2]
        for link in outcome.links:
            if link.bits_a_second < _SLOW * usual.bits_a_second:
                fact = f"it sends {link.rate} to {link.target}, where {usual.rate} is usual"
                fix = "the slowest link sets the pace: compare the two interfaces' speeds (ethtool), and their cables"
                outcome.record("links", [], [warning(link.source, fact, fix)])


def allreduce(outcome: Report, job: JobSpec, workers: Sequence[Worker], key: KeyPair | None) -> None:
    """Run an allreduce with a known answer. Do this last: like any job, it ends the connections to the workers."""
    packages = workers[0].facts.packages
    if "horovod" not in packages and "torch" not in packages and choice.installed(workers[0].facts):
        fact = "no allreduce was run, since that takes Horovod or PyTorch"
        outcome.record(
            "allreduce", [each.label for each in workers], [Finding((), fact, "try a short job of your own")]
        )
        return
    command = bundle.command("allreduce", _ONE_SUM)
    job = replace(job, launcher="torch", torchrun=None) if job.torchrun else job
    with_gpus = [each.label for each in workers if each.facts.gpus]
    env = {**(gpus.NCCL_LOGGING if with_gpus else {}), **job.env}
    job = replace(job, env=env, command=command, skipped_checks=frozenset(checks.NAMES), stall_timeout=_STALL_SECONDS)
    streams, hosts = {"stdout": io.BytesIO(), "stderr": io.BytesIO()}, [worker.label for worker in workers]
    with outcome.trying("allreduce", hosts):
        result = attempt(planning.for_workers(job, workers), workers, key, streams)
        topology = result.plan.topology
        by_rank = {rank: each.placement.host for each in topology.hosts for rank in each.placement.ranks}
        printed = streams["stdout"].getvalue().decode(errors="replace")
        gpus.record_transports(outcome, printed, by_rank, bool(topology.rdma) and len(topology.hosts) > 1)
        if error := result.error:
            said = streams["stderr"].getvalue().decode(errors="replace").splitlines()
            error.detail = error.detail or "\n".join(said[-15:])
            if "above" in (error.fix or ""):
                error.fix = "see its words above; try --tcp, which does without RDMA, or another -mca pml"
            raise error
        if wrong := bench.report("allreduce", result.notes, [topology.ranks], {})[1]:
            raise as_error(wrong[0])
        outcome.record("allreduce", hosts, note=f"right on {topology.ranks} ranks")
        if any(note.get("about", {}).get("device") == "CPU" for note in result.notes):
            fix = f"mend what the gpus check has found, or see why with -x TF_CPP_MIN_LOG_LEVEL=0; {ON_CPUS}"
            fact = "the allreduce ran on CPUs: the framework sees none of the GPUs"
            outcome.record("allreduce", [], [refusal(host, fact, fix) for host in with_gpus])
