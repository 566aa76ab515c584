"""The checks that take seconds: the speed of the links, and an allreduce."""

import io
import secrets
import statistics
from collections.abc import Sequence
from dataclasses import replace

from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.keys import KeyPair
from hvdctr.cluster.network import Network, NetworkOptions
from hvdctr.cluster.transport.connection import Connection
from hvdctr.cluster.transport.ssh import ConnectOptions
from hvdctr.core.errors import HvdctrError
from hvdctr.doctor.report import Link, Report
from hvdctr.launch import bundle
from hvdctr.launch.checks import quick
from hvdctr.launch.execute import run
from hvdctr.launch.findings import as_error, warning
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.workers import Worker
from hvdctr.workloads.reports import bench

_SEND_SECONDS = 0.5
_SLOW = 0.2  # of the median link
_STALL_SECONDS = 120
_ONE_SUM = {"min_size": 4 << 20, "max_size": 4 << 20, "iterations": 1, "links": False, "seconds": 180}


def measure_links(result: Report, connections: Sequence[Connection], chosen: Network, wishes: NetworkOptions) -> None:
    """From each host to the next, as in a ring allreduce. No host takes part in two at once."""
    count, token = len(connections), secrets.token_hex(16)
    hosts = [each.host for each in connections]
    with result.trying("links", hosts):
        on_each(connections, lambda each: each.call("common.network.stop_serving"))
        ports = on_each(
            connections, lambda each: each.call("common.links.answer", token=token, within=wishes.port_range)
        )

        def measure(index: int) -> Link:
            source, target = connections[index], (index + 1) % count
            address = str(chosen.interfaces[target].address.ip)
            found = source.call(
                "common.links.measure", address=address, port=ports[target], token=token, seconds=_SEND_SECONDS
            )
            return Link(source.host, connections[target].host, found["round_trip"], found["bits_a_second"])

        for senders in (range(0, count - 1, 2), range(1, count - 1, 2), [count - 1]):
            result.links += on_each(senders, measure)
        on_each(connections, lambda each: each.call("common.network.stop_serving"))
        result.links.sort(key=lambda link: hosts.index(link.source))
        usual = statistics.median_high(link.bits_a_second for link in result.links)
        for link in (link for link in result.links if link.bits_a_second < _SLOW * usual):
            fact = f"it sends {rate_text(link.bits_a_second)} to {link.target}, where {rate_text(usual)} is usual"
            fix = "the slowest link sets the pace: compare the two interfaces' speeds (ethtool), and their cables"
            result.record("links", [], [warning(link.source, fact, fix)])


def rate_text(bits: float) -> str:
    return f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.0f} Mbit/s"


def allreduce(
    result: Report, job: JobSpec, found: Sequence[Worker], ranks: int, key: KeyPair | None, ssh: ConnectOptions
) -> None:
    """This uses the workers up."""
    command = bundle.command("allreduce", _ONE_SUM)
    job = replace(job, command=command, skipped_checks=frozenset(quick.NAMES), stall_timeout=_STALL_SECONDS)
    streams, hosts = {"stdout": io.BytesIO(), "stderr": io.BytesIO()}, [worker.label for worker in found]
    with result.trying("allreduce", hosts):
        try:
            notes = run(job, found, key, ssh, streams)
        except HvdctrError as error:
            said = streams["stderr"].getvalue().decode(errors="replace").splitlines()
            error.detail = error.detail or "\n".join(said[-15:])
            if "above" in (error.fix or ""):
                error.fix = "see its words above; -x NCCL_DEBUG=INFO or another -mca pml may tell more"
            raise
        for each in bench.report("allreduce", notes, [ranks], {})[1]:
            raise as_error(each)
        result.record("allreduce", hosts, note=f"right on {ranks} ranks")
