"""The quick checks. Each judges what was found in the containers, and touches no machine."""

import collections
import functools
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from hvdctr.core.report import printable, size_text
from hvdctr.launch import rdma
from hvdctr.launch.checks import gpus
from hvdctr.launch.findings import Finding, refusal, warning
from hvdctr.launch.launchers import LAUNCHERS
from hvdctr.launch.launchers.base import Needs
from hvdctr.launch.placement import Placement
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.workers import Worker
from hvdctr.remote.common.files import is_within

_LEAST_SHARED_MEMORY = 256_000_000
_LEAST_MEMLOCK = 1 << 30
_MOST_CLOCK_SECONDS = 60


@dataclass(frozen=True)
class CheckContext:
    job: JobSpec
    workers: Sequence[Worker]  # the primary is first
    ranks: Mapping[str, int]  # how many each host runs

    @classmethod
    def of(cls, job: JobSpec, workers: Sequence[Worker], placements: Sequence[Placement]) -> "CheckContext":
        return cls(job, workers, {each.host: each.slots if job.elastic else len(each.ranks) for each in placements})

    @property
    def needs(self) -> Needs:
        return LAUNCHERS[self.job.launcher].needs(self.job)

    @functools.cached_property
    def working(self) -> list[Worker]:
        return [worker for worker in self.workers if self.ranks[worker.label]]


def _odd_ones(values: Mapping[str, str | None]) -> Iterator[tuple[str, str, str, str]]:
    """For each host whose value is known and not the commonest: (host, value, a host with the commonest, that)."""
    known = {host: value for host, value in values.items() if value is not None}
    for usual, _ in collections.Counter(known.values()).most_common(1):
        example = next(host for host, value in known.items() if value == usual)
        yield from ((host, value, example, usual) for host, value in known.items() if value != usual)


def _names(context: CheckContext) -> Iterator[Finding]:
    """Refuse hosts whose names are equal up to the first dot, on which Open MPI crashes."""
    first: dict[str, Worker] = {}
    for worker in context.working if context.needs.open_mpi else []:
        whole = worker.facts.name
        name = whole if whole.replace(".", "").isdigit() else whole.partition(".")[0]
        other = first.setdefault(name, worker)
        if worker.member.stack != other.member.stack:
            fact = f"it has the same host name as {other.label}, {name}, and Open MPI would confuse them"
            yield refusal(worker.label, fact, "have one renamed, or use --gloo")
        elif other is not worker and context.ranks[worker.label] + context.ranks[other.label] > 2:
            yield refusal(worker.label, f"it is the same machine as {other.label}", "name it once, with all its slots")


def _is_stranger(worker: Worker) -> bool:
    return worker.port is not None and "HVDCTR_WORKER" not in worker.facts.variables


def _container(context: CheckContext) -> Iterator[Finding]:
    for worker in context.workers:
        if _is_stranger(worker) and not worker.facts.in_container:
            fact = f"the sshd on port {worker.port} is the host's own, and not a container's"
            yield refusal(worker.label, fact, "give the worker's port with -p, or name an --image")


def _programs(context: CheckContext) -> Iterator[Finding]:
    job, needs, primary = context.job, context.needs, context.workers[0]
    without_mpi = [worker for worker in context.workers if needs.open_mpi and not worker.facts.programs["mpirun"]]
    for worker in without_mpi:
        if _is_stranger(worker):
            fact = f"a login on port {worker.port} finds no mpirun: that may be the host's own sshd"
            yield refusal(worker.label, fact, "give the worker's port with -p, or use an image with Open MPI")
        else:
            yield refusal(worker.label, "there is no mpirun on the container's PATH", "use an image with Open MPI")
    program = job.command[0]
    for worker in context.working:
        left_to_script_check = program == job.script and not worker.facts.script
        if not worker.facts.runnable and not left_to_script_check:
            fix = "check its spelling; it must be in the image, or in a folder that the worker has mounted"
            if worker.facts.program_is_file:
                fix = f"put its interpreter first (python {program}), or make it executable and write ./{program}"
            yield refusal(worker.label, f"the worker cannot run {program!r}", fix)
    version = re.match(r"0\.(\d+).*", primary.facts.packages.get("horovod", ""))
    if not primary.facts.programs[needs.program] and primary not in without_mpi:
        fact = f"there is no {needs.program} on the container's PATH"
        yield refusal(primary.label, fact, f"use an image with {needs.package}")
    elif version and int(version[1]) < needs.least_horovod:
        fact = f"its {needs.program} is of Horovod {version[0]}, and this job needs 0.{needs.least_horovod} or later"
        yield refusal(primary.label, fact, f"use a newer image, or leave out the options that need {needs.program}")
    if needs.ssh and len(context.workers) > 1 and not primary.facts.programs["ssh"]:
        fix = "install openssh-client in it, or use --image or start-worker, which lend it the host's"
        yield refusal(primary.label, "the container has no ssh client, with which to reach the others", fix)


def _image(context: CheckContext) -> Iterator[Finding]:
    yield from _entrypoints(context)
    yield from _differing_images(context)


def _entrypoints(context: CheckContext) -> Iterator[Finding]:
    for worker in context.working:
        if failure := worker.facts.variables.get("HVDCTR_ENTRYPOINT"):
            status, _, said = failure.partition(" ")
            ending = {"0": "ended", "137": "was stopped as too slow"}.get(status, f"failed with status {status}")
            fact = f"the image's entrypoint {ending} before it ran its command, so ranks lack what it sets up"
            fix = "it runs as you, and not as root; if it writes to the image, pass --writable"
            yield warning(worker.label, fact + (f": {printable(said.strip())}" if said.strip() else ""), fix)


def _differing_images(context: CheckContext) -> Iterator[Finding]:
    """Refuse workers whose images differ: by digest if we started them, else by the versions that matter."""
    traits = {
        worker.label: {
            "digest": worker.facts.variables.get("HVDCTR_IMAGE", "")[:19],
            "NGC build": worker.facts.variables.get("NVIDIA_BUILD_ID"),
            "Open MPI": worker.facts.programs["mpirun"] and str(worker.facts.open_mpi),
            **worker.facts.packages,
        }
        for worker in context.workers
    }
    fix = "start all workers from one image: `hvdctr start-worker -H` and `launch --image` send each host the same"
    told = set()
    for trait in dict.fromkeys(name for each in traits.values() for name in each):
        for host, value, other, usual in _odd_ones({host: each.get(trait) or None for host, each in traits.items()}):
            if host not in told:
                yield refusal(host, f"its image differs from {other}'s: its {trait} is {value}, not {usual}", fix)
            told.add(host)


def _mounts(context: CheckContext) -> Iterator[Finding]:
    """Refuse a worker that lacks a mount that another has. The script check covers the working folder."""
    ours = [worker for worker in context.working if "HVDCTR_MOUNTS" in worker.facts.variables]
    mounts = {worker.label: worker.facts.variables["HVDCTR_MOUNTS"].splitlines() for worker in ours}
    owners = {
        path: worker.label
        for worker in reversed(ours)
        for path in mounts[worker.label]
        if path != worker.facts.start_folder
    }
    for host, paths in mounts.items():
        for path, owner in owners.items():
            if not is_within(path, *paths):
                fact = f"its worker lacks the mount {path}, which {owner}'s has"
                yield refusal(host, fact, f"stop it, and start it again with --mount {path}")


def _script(context: CheckContext) -> Iterator[Finding]:
    script, folder = context.job.script, context.job.workdir or context.job.folder
    for worker in context.working:
        if not script or worker.facts.script:
            continue
        if script.startswith("/"):
            yield refusal(worker.label, f"the container cannot read {script}", "put it on that host, and --mount it")
        elif worker.facts.has_workdir:
            fix = "check its spelling and its mode, or copy it to that host"
            yield refusal(worker.label, f"the container cannot read {script} in {folder}", fix)
        else:
            fact = f"there is no {script}, since the container does not see {folder}"
            yield refusal(worker.label, fact, "use --image with --sync, or start the worker from that folder")
    for host, _, other, _ in _odd_ones({worker.label: worker.facts.script for worker in context.working}):
        yield warning(host, f"its {script} differs from {other}'s", "copy the same version to all hosts")


def _shared_memory(context: CheckContext) -> Iterator[Finding]:
    for worker in context.working:
        if worker.facts.shared_memory < _LEAST_SHARED_MEMORY:
            fact = f"/dev/shm has only {size_text(worker.facts.shared_memory)} free, and ranks may die of a bus error"
            fix = "start the container with --ipc=host or --shm-size=1g; if it has the host's, make room in that"
            yield warning(worker.label, fact, fix)


def _rdma(context: CheckContext) -> Iterator[Finding]:
    if len(context.working) < 2 or any(rdma.forgoes_rdma(context.job, worker) for worker in context.working):
        return
    able = next((worker for worker in context.working if worker.facts.has_rdma), None)
    for worker in context.working:
        found = worker.facts
        if found.rdma_ports and not found.rdma_devices:
            fact = "the host has RDMA cards, but the container has no /dev/infiniband, so the job falls back on TCP"
            fix = "start it with --device=/dev/infiniband --cap-add=IPC_LOCK; on the host, ib_uverbs must be loaded"
            yield warning(worker.label, fact, fix)
        elif able and not found.rdma_ports:
            fact = f"it has no RDMA port that is up, as {able.label} has, so the job falls back on TCP"
            yield warning(worker.label, fact, "see what `ibstat` says there, or leave it out; --tcp accepts this")
        elif found.has_rdma and found.memlock is not None and found.memlock < _LEAST_MEMLOCK:
            fact = f"the memlock limit is {size_text(found.memlock)}, which is too low for RDMA"
            fix = "have it set to unlimited in /etc/security/limits.conf; for Docker, pass --ulimit memlock=-1"
            yield warning(worker.label, fact, fix)


def _nccl(context: CheckContext) -> Iterator[Finding]:
    """Warn of a bad NCCL_SOCKET_IFNAME. It lists prefixes; `=` asks for whole names, and `^` for all others."""
    fix = "unset it: hvdctr tells each host's NCCL the interface of the job's network"
    if len({worker.member.stack for worker in context.working}) < 2:
        return
    owners = collections.Counter(
        ip for worker in context.working for ip in {x.address.ip for x in worker.member.interfaces}
    )
    for worker in context.working:
        if worker.facts.gpus and context.job.network.port_range:
            fact = "--port-range does not hold for NCCL, which takes any port"
            yield warning(
                worker.label, fact, "if the job hangs, have net.ipv4.ip_local_port_range opened between the hosts"
            )
        if not (value := rdma.given(context.job, worker).get("NCCL_SOCKET_IFNAME")):
            continue
        listed = value.removeprefix("^")
        entries = [entry.partition(":")[0] for entry in listed.removeprefix("=").split(",") if entry]
        eligible = [
            each
            for each in worker.member.interfaces
            if value.startswith("^")
            != any(each.name == entry if listed.startswith("=") else each.name.startswith(entry) for entry in entries)
        ]
        if useless := [each.name for each in eligible if owners[each.address.ip] > 1]:
            fact = f"NCCL_SOCKET_IFNAME={value} lets NCCL choose {' or '.join(useless)}, which reaches no other host"
            yield warning(worker.label, fact, fix)
        elif not eligible and worker.facts.gpus:
            yield warning(worker.label, f"NCCL_SOCKET_IFNAME={value} matches none of its interfaces", fix)


def clock_findings(ahead: Mapping[str, float]) -> Iterator[Finding]:
    """Warn of hosts whose clocks differ from most. Our own clock only settles a tie."""
    usual = min(statistics.median_low(ahead.values()), statistics.median_high(ahead.values()), key=abs)
    for host, seconds in ahead.items():
        if abs(seconds - usual) > _MOST_CLOCK_SECONDS:
            fact = f"its clock is {abs(seconds - usual) / 60:.0f} min {'ahead' if seconds > usual else 'behind'}"
            yield warning(host, f"{fact}, which muddles logs and checkpoints", "have it keep time with NTP or chrony")


CHECKS: Mapping[str, Callable[[CheckContext], Iterator[Finding]]] = {
    "container": _container,
    "programs": _programs,
    "names": _names,
    "image": _image,
    "mounts": _mounts,
    "script": _script,
    "gpus": lambda context: gpus.judge(context.working, context.ranks, context.job.oversubscribe),
    "shm": _shared_memory,
    "rdma": _rdma,
    "nccl": _nccl,
    "clocks": lambda context: clock_findings({each.label: each.facts.clock for each in context.workers}),
}
NAMES = (*CHECKS, "idle", "network")  # the last two are made while the job is laid out


def judge(context: CheckContext) -> list[Finding]:
    """Run all checks that are not skipped. Of a host that proves to be no container, only that is reported."""
    found = [
        replace(finding, check=name)
        for name, check in CHECKS.items()
        if name not in context.job.skipped_checks
        for finding in check(context)
    ]
    bare = {each.hosts for each in found if each.check == "container"}
    return [each for each in found if each.check == "container" or each.hosts not in bare]
