"""Whether the containers are alike, and have the job's command, shared memory and working RDMA."""

import collections
import re
from typing import Iterator, Mapping, Optional, Sequence, Set, Tuple

from ..messages import size_text
from .findings import Checked, Finding, refusal, warning

_LEAST_SHARED_MEMORY = 256_000_000
_LEAST_MEMLOCK = 1 << 30
_VITAL = re.compile(r"Python|(tensorflow|horovod|keras|torch|jax|jaxlib|mpi4py)(_[cg]pu)?")
_OR_TCP = "--tcp does without RDMA"


def _odd_ones(values: Mapping[str, Optional[str]]) -> Iterator[Tuple[str, str, str, str]]:
    """For each host whose value is known and not the commonest: (host, value, a host with the commonest, that)."""
    known = {host: value for host, value in values.items() if value is not None}
    for usual, _ in collections.Counter(known.values()).most_common(1):
        example = next(host for host, value in known.items() if value == usual)
        yield from ((host, value, example, usual) for host, value in known.items() if value != usual)


def command(workers: Sequence[Checked], program: str, script: Optional[str]) -> Iterator[Finding]:
    for worker in workers:
        left_to_script_check = program == script and not worker.facts.script
        if not worker.facts.runnable and not left_to_script_check:
            fix = "check its spelling; it must be in the image, or in a folder that the worker has mounted"
            if worker.facts.is_host:
                fix = "check its spelling, and activate the environment or load the module that has it"
            if worker.facts.program_is_file:
                fix = f"put its interpreter first (python {program}), or make it executable and write ./{program}"
            yield refusal(worker.label, f"the worker cannot run {program!r}", fix)


def images(workers: Sequence[Checked], fix: str) -> Iterator[Finding]:
    """Refuse workers whose images differ: by digest if we started them, else by the versions that matter."""
    traits = {
        worker.label: {
            "digest": worker.facts.variables.get("HVDCTR_IMAGE", "")[:19],
            "NGC build": worker.facts.variables.get("NVIDIA_BUILD_ID"),
            "Open MPI": worker.facts.programs["mpirun"] and str(worker.facts.open_mpi),
            **worker.facts.packages,
        }
        for worker in workers
    }
    told: Set[str] = set()
    for trait in dict.fromkeys(name for each in traits.values() for name in each):
        for host, value, other, usual in _odd_ones({host: each.get(trait) or None for host, each in traits.items()}):
            if host not in told:
                yield refusal(host, f"its image differs from {other}'s: its {trait} is {value}, not {usual}", fix)
            told.add(host)


def environments(workers: Sequence[Checked], ours: Optional[Mapping[str, str]]) -> Iterator[Finding]:
    """Compare hosts that have no containers: with `ours`, the user's own environment, or else with each other.

    Another Python, framework or Open MPI is refused. Other packages get a warning.
    """
    fix = "install the same versions on every host, or keep the environment in a folder that they share"
    first = workers[0]
    whose, wanted = ("yours", ours) if ours else (f"{first.label}'s", first.facts.installed or {})
    for worker in workers:
        found = worker.facts.installed or {}
        differing = {
            name: f"{name} {found[name]}" if name in found else f"no {name}"
            for name, version in wanted.items()
            if _release(name, found.get(name, "")) != _release(name, version)
        }
        vital = [name for name in differing if _VITAL.fullmatch(name)]
        if differing:
            name, more = (vital or list(differing))[0], len(differing) - 1
            fact = f"its environment has {differing[name]}, and {whose} has {name} {wanted[name]}"
            yield (refusal if vital else warning)(worker.label, fact + (f"; {more} more differ" if more else ""), fix)
        if worker.facts.open_mpi != first.facts.open_mpi and all(x.facts.programs["mpirun"] for x in (worker, first)):
            fact = f"it has Open MPI {worker.facts.open_mpi}, and {first.label} has {first.facts.open_mpi}"
            yield refusal(worker.label, fact, fix)


def _release(name: str, version: str) -> str:
    """Pythons that differ only in their last number work together."""
    return version.rpartition(".")[0] if name == "Python" else version


def scripts(workers: Sequence[Checked], script: Optional[str], folder: Optional[str]) -> Iterator[Finding]:
    for worker in workers:
        if not script or worker.facts.script:
            continue
        place, is_host = worker.facts.place, worker.facts.is_host
        if script.startswith("/"):
            fix = "put it on that host" + ("" if is_host else ", and --mount it")
            yield refusal(worker.label, f"{place} cannot read {script}", fix)
        elif worker.facts.has_workdir:
            fix = "check its spelling and its mode, or copy it to that host"
            yield refusal(worker.label, f"{place} cannot read {script} in {folder}", fix)
        else:
            fact = f"there is no {script}, since {place} does not see {folder}"
            fix = "pass --sync" if is_host else "use --image with --sync, or start the worker from that folder"
            yield refusal(worker.label, fact, fix)
    for host, _, other, _ in _odd_ones({worker.label: worker.facts.script for worker in workers}):
        yield warning(host, f"its {script} differs from {other}'s", "copy the same version to all hosts")


def shared_memory(workers: Sequence[Checked]) -> Iterator[Finding]:
    for worker in workers:
        if worker.facts.shared_memory < _LEAST_SHARED_MEMORY:
            fact = f"/dev/shm has only {size_text(worker.facts.shared_memory)} free, and ranks may die of a bus error"
            fix = "start the container with --ipc=host or --shm-size=1g; if it has the host's, make room in that"
            yield warning(worker.label, fact, fix)


def rdma(workers: Sequence[Checked], devices_fix: str) -> Iterator[Finding]:
    able = next((worker for worker in workers if worker.facts.has_rdma), None)
    for worker in workers if len(workers) > 1 else ():
        found = worker.facts
        if found.rdma_ports and not found.rdma_devices:
            fact = "the host has RDMA cards, but the container has no /dev/infiniband, so the job falls back on TCP"
            yield warning(worker.label, fact, f"{devices_fix}; {_OR_TCP}")
        elif able and not found.rdma_ports:
            fact = f"it has no RDMA port that is up, as {able.label} has, so the job falls back on TCP"
            yield warning(worker.label, fact, f"see what `ibstat` says there, or leave it out; {_OR_TCP}")
        elif found.has_rdma and found.memlock is not None and found.memlock < _LEAST_MEMLOCK:
            fact = f"the memlock limit is {size_text(found.memlock)}, which is too low for RDMA"
            fix = "have it set to unlimited in /etc/security/limits.conf; for Docker, pass --ulimit memlock=-1"
            yield warning(worker.label, fact, f"{fix}; {_OR_TCP}")
        elif able and found.rdma_links and set(found.rdma_links).isdisjoint(able.facts.rdma_links):
            theirs = " and ".join(able.facts.rdma_links)
            fact = (
                f"its RDMA ports are {found.rdma_links[0]} and {able.label}'s {theirs}, which cannot reach each other"
            )
            yield warning(worker.label, fact, f"leave it out; {_OR_TCP}")
