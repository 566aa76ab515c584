"""Running a job on workers that are up."""

import base64
import contextlib
import math
import posixpath
import re
import secrets
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO

from hvdctr.cluster import network
from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.keys import KeyPair
from hvdctr.cluster.network import Interface, Network
from hvdctr.cluster.transport.ssh import ConnectOptions
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch import bundle, findings, placement, rdma
from hvdctr.launch.checks import quick
from hvdctr.launch.elastic.membership import Membership, Participant
from hvdctr.launch.launchers import horovodrun, mpirun, rsh
from hvdctr.launch.monitor.hosts import watch
from hvdctr.launch.monitor.liveness import Liveness
from hvdctr.launch.placement import Placement
from hvdctr.launch.plan import Topology
from hvdctr.launch.spec import JobSpec, Running
from hvdctr.launch.workers import Worker
from hvdctr.remote.job import rank_script
from hvdctr.remote.monitor.job import Monitor
from hvdctr.remote.monitor.printer import Printer
from hvdctr.workloads.notes import Note

_LOOK_SECONDS = 5.0  # between an agent's looks at the state of its ranks
_NOISE = re.compile(rb"(?m)^.*Warning: setpgid\(\d+,\d+\) failed in parent.*\n")  # a harmless race within mpirun


def run(
    job: JobSpec,
    found: Sequence[Worker],
    key: KeyPair | None,
    ssh: ConnectOptions,
    streams: Mapping[str, BinaryIO] | None = None,
    reach: Callable[[Host], AbstractContextManager[Worker]] | None = None,
    started: Callable[[Running], None] = lambda _: None,
) -> list[Note]:
    """The job is started at the first worker, which logs in to the others with the key. If it fails, that is raised.

    An elastic job uses `reach` for each host that joins it later. Returns the notes of one of our workloads.
    """
    placements = lay_out(job, found)
    used = found[: len(placements)]
    workdirs = _workdirs(job, used)
    findings.enforce(quick.judge(context_of(job, used, placements)))
    chosen = choose_network(job, used)
    topology = _ground(job, used, placements, chosen)
    start = (horovodrun if job.launcher == "horovodrun" else mpirun).start(job, topology)
    watchers = Liveness(job, used, chosen, ssh.host_timeout)
    labels = {rsh.alias(index): worker.label for index, worker in enumerate(used)}
    look_every = min(_LOOK_SECONDS, job.stall_warning / 2)
    workloads = base64.b64encode(bundle.content(job.audit)).decode() if job.needs_workloads else None

    def seat(worker: Worker, index: int, slots: int, interface: Interface, workdir: str) -> Participant:
        if job.gloo:
            worker.connection.call("common.etc_hosts.point_at", address=str(interface.address.ip))
        defaults = rdma.defaults(job, worker, interface.name, topology.rdma)
        command = worker.connection.call(
            "job.runner.prepare",
            slots=slots,
            rank_script=rank_script.script(job, workdir, interface.name, defaults, start.rank_prologue),
            daemon=not job.gloo,
            workloads=workloads,
        )
        watchers.add(worker, index)
        if job.verbose:
            report.note(f"{worker.label}: {interface.address} on {interface.name}, in {workdir}")
        peer = rsh.Peer(
            index, str(interface.address.ip), worker.port or 0, worker.facts.user, worker.host_keys, command
        )
        return Participant(worker, peer, slots)

    def join(host: Host, index: int) -> Participant:
        assert reach
        with reach(host) as worker:
            context = quick.CheckContext(
                job, [used[0], worker], {used[0].label: topology.slots[0], worker.label: worker.slots}
            )
            findings.enforce([each for each in quick.judge(context) if worker.label in each.hosts])
            joined = seat(
                worker, index, worker.slots, network.place_in(chosen, worker.member), *_workdirs(job, [worker])
            )
        labels[joined.peer.alias] = worker.label
        worker.connection.request("job.runner.run", start=None, files={}, look_every=look_every)
        return joined

    def login_files(peers: Sequence[rsh.Peer]) -> dict[str, str]:
        return rsh.files(peers, used[0].facts.programs["ssh"], ssh.host_timeout if job.elastic else None)

    rows = list(zip(used, range(len(used)), topology.slots, chosen.interfaces, workdirs, strict=True))
    seats = on_each(rows, lambda row: seat(*row))
    if job.verbose:
        report.note(f"{used[0].label}: {shlex.join(start.argv)}")
    board = _start_tensorboard(job, used[0], workdirs[0], chosen) if job.tensorboard else None
    started(Running(placements, used[0].facts.variables.get("HVDCTR_IMAGE"), board))
    streams = streams or {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
    reword = _with_real_names(labels)
    printer = Printer(streams, reword, job.timestamps, job.output_folder)
    files = {**start.files, **login_files([each.peer for each in seats]), "key": key.private if key else ""}
    for worker in used[1:]:
        worker.connection.request("job.runner.run", start=None, files={}, look_every=look_every)
    process = {"argv": start.argv, "inherits": start.inherits}
    used[0].connection.request("job.runner.run", start=process, files=files, look_every=look_every)
    membership = Membership(job.elastic, seats, join, login_files) if job.elastic else None
    monitor = Monitor(job, printer, reword, {number: each.host for each in placements for number in each.ranks})
    with membership.following() if membership else contextlib.nullcontext():
        watch(seats, monitor, membership, ssh, _start_seconds(job, ssh, len(used)) + look_every)
    return monitor.notes


def _start_seconds(job: JobSpec, ssh: ConnectOptions, hosts: int) -> float:
    """horovodrun first imports TensorFlow, and an elastic job may wait for hosts."""
    return math.inf if job.elastic else ssh.timeout * (4 if job.launcher == "horovodrun" else 1) + hosts / 10


def _start_tensorboard(job: JobSpec, primary: Worker, workdir: str, chosen: Network) -> str:
    """It has no login, so its address is the secret."""
    path = f"/{secrets.token_hex(16)}"
    logdir = posixpath.join(workdir, job.logdir)
    port = primary.connection.call("job.tensorboard.start", logdir=logdir, path=path, within=job.network.port_range)
    address = chosen.interfaces[0].address
    host = primary.facts.name if address.is_loopback and primary.host.is_local else primary.host.name
    url = f"http://{host if address.is_loopback else address.ip}:{port}{path}/"
    report.note(f"TensorBoard is starting at {url}")
    return url


def lay_out(job: JobSpec, found: Sequence[Worker]) -> list[Placement]:
    """For the workers that take part. The idle ones are the last, and are left out."""
    slots = [(worker.label, worker.slots) for worker in found]
    placements = placement.place(slots, job.ranks, job.map_by)
    if job.elastic:  # which uses all slots, and takes -np for the least that it starts with
        placement.place(slots, job.elastic.least, flag="--min-np")
    if job.elastic or not placement.is_foreseeable(job.map_by):
        return placements
    placement.warn_of_idle(placements, job)
    return [each for each in placements if each.ranks or not each.slots]


def context_of(job: JobSpec, used: Sequence[Worker], placements: Sequence[Placement]) -> quick.CheckContext:
    return quick.CheckContext(
        job, used, {each.host: each.slots if job.elastic else len(each.ranks) for each in placements}
    )


def choose_network(job: JobSpec, used: Sequence[Worker]) -> Network:
    members, connections = [worker.member for worker in used], [worker.connection for worker in used]
    return network.choose(members, connections, job.network, [worker.port for worker in used])


def _ground(job: JobSpec, used: Sequence[Worker], placements: Sequence[Placement], chosen: Network) -> Topology:
    ranged = job.network.port_range if not chosen.subnet.is_loopback else None
    ranks = sum(len(each.ranks) for each in placements)
    if job.elastic and not job.ranks:
        ranks = min(ranks, job.elastic.most or ranks)
    names = {each.name for worker in used for each in worker.member.interfaces}
    return Topology(
        slots=tuple(each.slots for each in placements),
        ranks=ranks,
        subnet=str(chosen.subnet),
        interface=chosen.interfaces[0].name,
        rdma=rdma.uses_rdma(job, used),
        control_port=network.common_port([worker.connection for worker in used], ranged) if ranged else None,
        open_mpi=used[0].facts.open_mpi,
        excluding=frozenset(layer for worker in used for layer in worker.facts.excluding),
        other_interfaces=tuple(sorted(names - {each.name for each in chosen.interfaces})),
    )


def _workdirs(job: JobSpec, used: Sequence[Worker]) -> list[str]:
    wanted = job.workdir or job.folder
    blind = [worker for worker in used if not worker.facts.has_workdir]
    if blind and job.workdir:
        fix = f"start the worker with --mount {job.workdir}, or change --workdir"
        raise HvdctrError(f"the worker has no folder {job.workdir}", fix, ", ".join(worker.label for worker in blind))
    for folder in dict.fromkeys(
        worker.facts.start_folder for worker in blind if wanted and worker.facts.start_folder != wanted
    ):
        hosts = ", ".join(worker.label for worker in blind if worker.facts.start_folder == folder)
        report.note(f"{hosts}: the worker does not see {wanted}, so its ranks run in {folder}")
    return [wanted if wanted and worker.facts.has_workdir else worker.facts.start_folder for worker in used]


def _with_real_names(labels: Mapping[str, str]) -> Callable[[bytes], bytes]:
    pattern = re.compile(rsh.ALIAS.encode() + rb"\d+")

    def reword(text: bytes) -> bytes:
        return pattern.sub(
            lambda found: labels.get(found[0].decode(), found[0].decode()).encode(), _NOISE.sub(b"", text)
        )

    return reword
