"""The checks of a host itself: whether it could run a worker."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from hvdctr import runtimes
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.transport.connection import Connection
from hvdctr.core.report import size_text
from hvdctr.doctor.report import Report
from hvdctr.launch.checks import quick
from hvdctr.launch.findings import Finding, refusal, warning
from hvdctr.remote.common.facts import DRIVER_FIX, USER_NAMESPACES_FIX

_LEAST_ROOM = {"cache": (5 * 10**9, "images"), "run": (10**8, "workers' files")}


def examine(result: Report, fleet: Fleet, hosts: Sequence[Host], runtime: str, gpus: bool) -> list[Connection]:
    """Returns the connections to the hosts that could be reached."""
    reached: dict[str, tuple[Connection, Any]] = {}

    def visit(host: Host) -> None:
        connection = fleet.to_host(host)
        found = connection.call("host.machine.survey", runtimes=runtimes.AUTO_ORDER if runtime == "auto" else [runtime])
        reached[host.label] = (connection, found | {"clock": found["clock"] - time.time()})

    with result.trying("login", [host.label for host in hosts]):
        on_each(hosts, visit, named=lambda host: host.label)
    for host in (host for host in hosts if host.label in reached):
        _judge(result, host, reached[host.label][1], gpus)
    if len(reached) > 1:
        result.record(
            "clocks", reached, quick.clock_findings({host: each[1]["clock"] for host, each in reached.items()})
        )
    return [reached[host.label][0] for host in hosts if host.label in reached]


def _judge(result: Report, host: Host, found: Mapping[str, Any], gpus: bool) -> None:
    label, problems = host.label, found["runtimes"]
    if host.is_local:
        lack = refusal(label, "there is no ssh command", "install it: apt install openssh-client")
        result.record("login", [label], [] if found["ssh"] else [lack])
    working = [name for name, problem in problems.items() if not problem]
    installed = [name for name, problem in problems.items() if not problem or "not installed" not in problem[0]]
    result.record("runtime", [label], note=", ".join(working))
    if not working:
        said = "\n".join(problem[0] for problem in problems.values())
        fix = problems[(installed or list(problems))[-1]][1]
        result.record("runtime", [label], [Finding((label,), "no container runtime works", fix, True, said)])
    result.record("userns", [label], note="not allowed" if found["user_namespaces"] else "allowed")
    if found["user_namespaces"] and {"enroot", "bwrap"} & {*installed} - {*working}:
        fact = f"enroot and bwrap need user namespaces, and making one fails: {found['user_namespaces']}"
        result.record("userns", [label], [warning(label, fact, USER_NAMESPACES_FIX)])
    result.record("space", [label], note=f"{size_text(found['cache'][1])} free for {found['cache'][0]}")
    for kind, (least, use) in _LEAST_ROOM.items():
        if found[kind][1] < least:
            fact = f"{found[kind][0]} has only {size_text(found[kind][1])} free for {use}"
            fix = "free some space (`hvdctr images prune`), or set HVDCTR_HOME to a folder on a larger disk"
            result.record("space", [label], [warning(label, fact, fix)])
    result.record("gpus", [label], note=str(found["gpus"] or "none"))
    if found["gpu_problem"] and gpus:
        broken = Finding((label,), "nvidia-smi cannot list the GPUs", DRIVER_FIX, True, found["gpu_problem"])
        result.record("gpus", [label], [broken])
