"""The checks of a host itself: whether it could run a worker."""

import time
from collections.abc import Sequence

from hvdctr import runtimes
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.transport.connection import Connection
from hvdctr.core.report import size_text
from hvdctr.doctor.report import Report
from hvdctr.launch import checks
from hvdctr.remote.checks.findings import Finding, refusal, warning
from hvdctr.remote.common.facts import USER_NAMESPACES_FIX, driver_error
from hvdctr.remote.host import machine

_LEAST_CACHE_ROOM, _LEAST_RUN_ROOM = 5 * 10**9, 10**8


def examine(outcome: Report, fleet: Fleet, hosts: Sequence[Host], runtime: str, gpus: bool) -> list[Connection]:
    """Check each host. Returns the connections to those that could be reached."""
    probes = runtimes.probes(runtime, gpus=gpus, network=len(hosts) > 1)
    reached: dict[str, tuple[Connection, machine.Health]] = {}

    def survey(host: Host) -> None:
        connection = fleet.to_host(host)
        found = connection.call(machine.examine, probes)
        reached[host.label] = (connection, found._replace(clock=found.clock - time.time()))

    with outcome.trying("login", [host.label for host in hosts]):
        on_each(hosts, survey, named=lambda host: host.label)
    for host in (host for host in hosts if host.label in reached):
        _judge(outcome, host, reached[host.label][1], gpus)
    if len(reached) > 1:
        outcome.record(
            "clocks", reached, checks.clock_findings({host: each[1].clock for host, each in reached.items()})
        )
    return [reached[host.label][0] for host in hosts if host.label in reached]


def _judge(outcome: Report, host: Host, found: machine.Health, gpus: bool) -> None:
    label, problems = host.label, {name: problem for name, (problem, _) in found.runtime_problems.items()}
    outcome.facts[label] = {"runtimes": problems}

    def record(check: str, *findings: Finding, note: str = "") -> None:
        outcome.record(check, [label], findings, note)

    if host.is_local and not found.has_ssh:
        record("login", refusal(label, "there is no ssh command", "install it: apt install openssh-client"))
    working = [name for name, problem in problems.items() if not problem]
    fixes = [fix for _, fix in found.runtime_problems.values() if fix]
    record("runtime", note=", ".join(working))
    if not working:
        said = "\n".join(f"{name}: {problem}" for name, problem in problems.items())
        fix = fixes[-1] if fixes else machine.INSTALL_FIX
        record("runtime", Finding((label,), "no container runtime works", fix, True, said))

    record("userns", note="not allowed" if found.user_namespace_problem else "allowed")
    if found.user_namespace_problem and USER_NAMESPACES_FIX in fixes:
        fact = f"enroot and bwrap need user namespaces, and making one fails: {found.user_namespace_problem}"
        record("userns", warning(label, fact, USER_NAMESPACES_FIX))

    record("space", note=f"{size_text(found.cache_room[1])} free for {found.cache_room[0]}")
    for (folder, free), least, use in (
        (found.cache_room, _LEAST_CACHE_ROOM, "images"),
        (found.run_room, _LEAST_RUN_ROOM, "workers' files"),
    ):
        if free < least:
            fix = "free some space (`hvdctr images prune`), or set HVDCTR_HOME to a folder on a larger disk"
            record("space", warning(label, f"{folder} has only {size_text(free)} free for {use}", fix))

    record("gpus", note=str(found.gpus or "none"))
    if found.gpu_problem and gpus:
        outcome.fail("gpus", driver_error(found.gpu_problem), [label])
