"""The quick checks. Each judges what was found in the containers, and touches no machine."""

import collections
import functools
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from hvdctr.core.report import printable
from hvdctr.launch import rdma
from hvdctr.launch.launchers import LAUNCHERS
from hvdctr.launch.launchers.base import Needs
from hvdctr.launch.placement import Placement
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.workers import Worker
from hvdctr.remote.checks import containers, gpus, world
from hvdctr.remote.checks.findings import Checked, Finding, refusal, warning
from hvdctr.remote.common.files import is_within
from hvdctr.remote.launchers import choice

_MOST_CLOCK_SECONDS = 60
_SAME_IMAGE_FIX = (
    "start all workers from one image: `hvdctr start-worker -H` and `launch --image` send each host the same"
)
_RDMA_DEVICES_FIX = "start it with --device=/dev/infiniband --cap-add=IPC_LOCK; on the host, ib_uverbs must be loaded"
_GPUS_FIX = "see that the runtime's NVIDIA hook works there, or try --runtime bwrap"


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

    def checked(self, workers: Sequence[Worker] | None = None) -> list[Checked]:
        """By default, those that run ranks."""
        return [Checked(each.label, self.ranks[each.label], each.facts) for each in workers or self.working]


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
            fact = f"there is no mpirun on {worker.facts.place}'s PATH"
            yield refusal(worker.label, fact, choice.without_mpirun_fix(worker.facts))
    yield from containers.command(context.checked(), job.ranks_command[0], job.script)
    version = re.match(r"0\.(\d+).*", primary.facts.packages.get("horovod", ""))
    if needs.program and not primary.facts.programs[needs.program] and primary not in without_mpi:
        fact = f"there is no {needs.program} on {primary.facts.place}'s PATH"
        yield refusal(primary.label, fact, f"use an {choice.software(primary.facts)} with {needs.package}")
    elif version and int(version[1]) < needs.least_horovod:
        fact = f"its {needs.program} is of Horovod {version[0]}, and this job needs 0.{needs.least_horovod} or later"
        yield refusal(primary.label, fact, f"use a newer image, or leave out the options that need {needs.program}")
    if needs.ssh and len(context.workers) > 1 and not primary.facts.programs["ssh"]:
        fix = "install openssh-client in it, or use --image or start-worker, which lend it the host's"
        yield refusal(primary.label, "the container has no ssh client, with which to reach the others", fix)


def _image(context: CheckContext) -> Iterator[Finding]:
    yield from _entrypoints(context)
    workers, own = context.checked(context.workers), context.job.own_workers
    if all(each.facts.is_host for each in workers):
        environment = own and own.options.environment
        yield from containers.environments(workers, environment.versions if environment else None)
    else:
        yield from containers.images(workers, _SAME_IMAGE_FIX)


def _entrypoints(context: CheckContext) -> Iterator[Finding]:
    for worker in context.working:
        if failure := worker.facts.variables.get("HVDCTR_ENTRYPOINT"):
            status, _, said = failure.partition(" ")
            ending = {"0": "ended", "137": "was stopped as too slow"}.get(status, f"failed with status {status}")
            fact = f"the image's entrypoint {ending} before it ran its command, so ranks lack what it sets up"
            fix = "it runs as you, and not as root; if it writes to the image, pass --writable"
            yield warning(worker.label, fact + (f": {printable(said.strip())}" if said.strip() else ""), fix)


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
    return containers.scripts(context.checked(), context.job.script, context.job.workdir or context.job.folder)


def _rdma(context: CheckContext) -> Iterator[Finding]:
    if not any(rdma.forgoes_rdma(context.job, worker) for worker in context.working):
        yield from containers.rdma(context.checked(), _RDMA_DEVICES_FIX)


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
    "world": lambda context: world.judge(context.checked(), context.job.launcher),
    "gpus": lambda context: gpus.judge(context.checked(), context.job.oversubscribe, _GPUS_FIX),
    "shm": lambda context: containers.shared_memory(context.checked()),
    "rdma": _rdma,
    "nccl": _nccl,
    "clocks": lambda context: clock_findings({each.label: each.facts.clock for each in context.workers}),
}
NAMES = (*CHECKS, "idle", "network")  # the last two are made while the job is laid out


def judge(context: CheckContext) -> list[Finding]:
    """Run all checks that are not skipped. Of a host that proves to be no container, only that is reported."""
    found = [
        finding._replace(check=name)
        for name, check in CHECKS.items()
        if name not in context.job.skipped_checks
        for finding in check(context)
    ]
    bare = {each.hosts for each in found if each.check == "container"}
    return [each for each in found if each.check == "container" or each.hosts not in bare]
