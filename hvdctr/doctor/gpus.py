"""What `doctor` reports of a container's GPU software, and what NCCL says that it has chosen."""

import re
from collections.abc import Mapping

from hvdctr.doctor.report import Report
from hvdctr.launch.workers import Worker
from hvdctr.remote.checks.findings import warning

NCCL_LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET,P2P,SHM"}
_LOG_LINE = re.compile(r"(?m)^\[(\d+)\] .*?NCCL (?:INFO|WARN) (.*)$")
_TELLING = re.compile(r"NCCL version|Using network|NET/|Bootstrap| via ")
_MOST_LINES = 40


def for_a_bug_report(worker: Worker) -> dict[str, object]:
    facts = worker.facts
    return {
        "kernel": facts.kernel,
        "gpus": [each._asdict() for each in facts.gpus],
        "cuda": facts.cuda and facts.cuda._asdict(),
        "frameworks_cuda": facts.frameworks,
        "packages": facts.packages,
        "open_mpi": facts.open_mpi if facts.programs["mpirun"] else None,
        "variables": facts.variables,
        "rdma": {"devices": facts.rdma_devices, "ports": facts.rdma_ports, "links": facts.rdma_links},
        "memlock_bytes": facts.memlock,
        "shared_memory_bytes": facts.shared_memory,
        "addresses": [f"{each.name} {each.address}" for each in worker.member.interfaces],
    }


def record_transports(outcome: Report, output: str, hosts: Mapping[int, str], expects_rdma: bool) -> None:
    """Read NCCL's log out of a job's tagged output. `hosts` has the host of each rank."""
    logged: dict[str, list[str]] = {}
    for rank, line in _LOG_LINE.findall(output):
        logged.setdefault(hosts[int(rank)], []).append(line.strip())
    for host, lines in logged.items():
        text = "\n".join(lines)
        used = sorted(_ways(text) or {f"NET/{name}" for name in re.findall(r"Using network (.+)", text)})
        outcome.record("transport", [host], note=", ".join(used))
        telling = [line for line in dict.fromkeys(lines) if _TELLING.search(line)]
        outcome.facts.setdefault(host, {})["nccl_log"] = telling[:_MOST_LINES]
        if expects_rdma and "NET/Socket" in used:
            fix = "see nccl_log in --json, and that the image has libibverbs and the card's driver; --tcp accepts this"
            outcome.record("transport", [], [warning(host, "NCCL uses TCP sockets, though there are RDMA cards", fix)])


def _ways(log: str) -> set[str]:
    """From the lines on NCCL's channels."""
    found = re.findall(r" via (NET/[^/\n]+|P2P|SHM)(\S*)", log.replace("direct shared memory", "SHM"))
    return {f"{way}/GDRDMA" if "/GDRDMA" in rest else way for way, rest in found}
