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
from hvdctr.cluster.transport.ssh import Ssh
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch import bundle, findings, placement, rank_script, rdma
from hvdctr.launch.checks import quick
from hvdctr.launch.elastic.membership import Roster, Seat
from hvdctr.launch.launchers import horovodrun, mpirun, rsh
from hvdctr.launch.monitor.hosts import watch
from hvdctr.launch.monitor.job import Inquest
from hvdctr.launch.monitor.liveness import Lookout
from hvdctr.launch.output.printer import Printer
from hvdctr.launch.placement import Placement
from hvdctr.launch.plan import Ground
from hvdctr.launch.spec import Job, Running
from hvdctr.launch.workers import Site
from hvdctr.workloads.notes import Note

_LOOK_SECONDS = 5.0  # between an agent's looks at the state of its ranks
_NOISE = re.compile(rb"(?m)^.*Warning: setpgid\(\d+,\d+\) failed in parent.*\n")  # a harmless race within mpirun


def run(
    job: Job,
    found: Sequence[Site],
    key: KeyPair | None,
    ssh: Ssh,
    streams: Mapping[str, BinaryIO] | None = None,
    reach: Callable[[Host], AbstractContextManager[Site]] | None = None,
    started: Callable[[Running], None] = lambda _: None,
) -> list[Note]:
    """The job is started at the first site, which logs in to the others with the key. If it fails, that is raised.

    An elastic job uses `reach` for each host that joins it later. Returns the notes of one of our workloads.
    """
    placements = lay_out(job, found)
    used = found[: len(placements)]
    workdirs = _workdirs(job, used)
    findings.enforce(quick.judge(scene_of(job, used, placements)))
    chosen = choose_network(job, used)
    ground = _ground(job, used, placements, chosen)
    start = (horovodrun if job.launcher == "horovodrun" else mpirun).start(job, ground)
    lookout = Lookout(job, used, chosen, ssh.host_timeout)
    labels = {rsh.alias(index): site.label for index, site in enumerate(used)}
    look_every = min(_LOOK_SECONDS, job.stall_warning / 2)
    workloads = base64.b64encode(bundle.content(job.audit)).decode() if job.needs_workloads else None

    def seat(site: Site, index: int, slots: int, interface: Interface, workdir: str) -> Seat:
        if job.gloo:
            site.connection.call("common.etc_hosts.point_at", address=str(interface.address.ip))
        defaults = rdma.defaults(job, site, interface.name, ground.rdma)
        command = site.connection.call(
            "job.runner.prepare",
            slots=slots,
            rank_script=rank_script.script(job, workdir, interface.name, defaults, start.rank_prologue),
            daemon=not job.gloo,
            workloads=workloads,
        )
        lookout.add(site, index)
        if job.verbose:
            report.note(f"{site.label}: {interface.address} on {interface.name}, in {workdir}")
        peer = rsh.Peer(index, str(interface.address.ip), site.port or 0, site.found.user, site.host_keys, command)
        return Seat(site, peer, slots)

    def join(host: Host, index: int) -> Seat:
        assert reach
        with reach(host) as site:
            scene = quick.Scene(job, [used[0], site], {used[0].label: ground.slots[0], site.label: site.slots})
            findings.enforce([each for each in quick.judge(scene) if site.label in each.hosts])
            joined = seat(site, index, site.slots, network.place_in(chosen, site.member), *_workdirs(job, [site]))
        labels[joined.peer.alias] = site.label
        site.connection.request("job.runner.run", start=None, files={}, look_every=look_every)
        return joined

    def login_files(peers: Sequence[rsh.Peer]) -> dict[str, str]:
        return rsh.files(peers, used[0].found.programs["ssh"], ssh.host_timeout if job.elastic else None)

    rows = list(zip(used, range(len(used)), ground.slots, chosen.interfaces, workdirs, strict=True))
    seats = on_each(rows, lambda row: seat(*row))
    if job.verbose:
        report.note(f"{used[0].label}: {shlex.join(start.argv)}")
    board = _start_tensorboard(job, used[0], workdirs[0], chosen) if job.tensorboard else None
    started(Running(placements, used[0].found.variables.get("HVDCTR_IMAGE"), board))
    streams = streams or {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
    reword = _with_real_names(labels)
    printer = Printer(streams, reword, job.timestamps, job.output_folder)
    files = {**start.files, **login_files([each.peer for each in seats]), "key": key.private if key else ""}
    for site in used[1:]:
        site.connection.request("job.runner.run", start=None, files={}, look_every=look_every)
    process = {"argv": start.argv, "inherits": start.inherits}
    used[0].connection.request("job.runner.run", start=process, files=files, look_every=look_every)
    roster = Roster(job.elastic, seats, join, login_files) if job.elastic else None
    inquest = Inquest(job, printer, reword, {number: each.host for each in placements for number in each.ranks})
    with roster.following() if roster else contextlib.nullcontext():
        watch(seats, inquest, roster, ssh, _start_seconds(job, ssh, len(used)) + look_every)
    return inquest.notes


def _start_seconds(job: Job, ssh: Ssh, hosts: int) -> float:
    """horovodrun first imports TensorFlow, and an elastic job may wait for hosts."""
    return math.inf if job.elastic else ssh.timeout * (4 if job.launcher == "horovodrun" else 1) + hosts / 10


def _start_tensorboard(job: Job, primary: Site, workdir: str, chosen: Network) -> str:
    """It has no login, so its address is the secret."""
    path = f"/{secrets.token_hex(16)}"
    logdir = posixpath.join(workdir, job.logdir)
    port = primary.connection.call("job.tensorboard.start", logdir=logdir, path=path, within=job.network.port_range)
    address = chosen.interfaces[0].address
    host = primary.found.name if address.is_loopback and primary.host.is_local else primary.host.name
    url = f"http://{host if address.is_loopback else address.ip}:{port}{path}/"
    report.note(f"TensorBoard is starting at {url}")
    return url


def lay_out(job: Job, found: Sequence[Site]) -> list[Placement]:
    """For the sites that take part. The idle ones are the last, and are left out."""
    slots = [(site.label, site.slots) for site in found]
    placements = placement.place(slots, job.ranks, job.map_by)
    if job.elastic:  # which uses all slots, and takes -np for the least that it starts with
        placement.place(slots, job.elastic.least, flag="--min-np")
    if job.elastic or not placement.is_foreseeable(job.map_by):
        return placements
    placement.warn_of_idle(placements, job)
    return [each for each in placements if each.ranks or not each.slots]


def scene_of(job: Job, used: Sequence[Site], placements: Sequence[Placement]) -> quick.Scene:
    return quick.Scene(job, used, {each.host: each.slots if job.elastic else len(each.ranks) for each in placements})


def choose_network(job: Job, used: Sequence[Site]) -> Network:
    members, connections = [site.member for site in used], [site.connection for site in used]
    return network.choose(members, connections, job.network, [site.port for site in used])


def _ground(job: Job, used: Sequence[Site], placements: Sequence[Placement], chosen: Network) -> Ground:
    ranged = job.network.port_range if not chosen.subnet.is_loopback else None
    ranks = sum(len(each.ranks) for each in placements)
    if job.elastic and not job.ranks:
        ranks = min(ranks, job.elastic.most or ranks)
    names = {each.name for site in used for each in site.member.interfaces}
    return Ground(
        slots=tuple(each.slots for each in placements),
        ranks=ranks,
        subnet=str(chosen.subnet),
        interface=chosen.interfaces[0].name,
        rdma=rdma.uses_rdma(job, used),
        control_port=network.common_port([site.connection for site in used], ranged) if ranged else None,
        open_mpi=used[0].found.open_mpi,
        excluding=frozenset(layer for site in used for layer in site.found.excluding),
        other_interfaces=tuple(sorted(names - {each.name for each in chosen.interfaces})),
    )


def _workdirs(job: Job, used: Sequence[Site]) -> list[str]:
    wanted = job.workdir or job.folder
    blind = [site for site in used if not site.found.has_workdir]
    if blind and job.workdir:
        fix = f"start the worker with --mount {job.workdir}, or change --workdir"
        raise HvdctrError(f"the worker has no folder {job.workdir}", fix, ", ".join(site.label for site in blind))
    for folder in dict.fromkeys(
        site.found.start_folder for site in blind if wanted and site.found.start_folder != wanted
    ):
        hosts = ", ".join(site.label for site in blind if site.found.start_folder == folder)
        report.note(f"{hosts}: the worker does not see {wanted}, so its ranks run in {folder}")
    return [wanted if wanted and site.found.has_workdir else site.found.start_folder for site in used]


def _with_real_names(labels: Mapping[str, str]) -> Callable[[bytes], bytes]:
    pattern = re.compile(rsh.ALIAS.encode() + rb"\d+")

    def reword(text: bytes) -> bytes:
        return pattern.sub(
            lambda found: labels.get(found[0].decode(), found[0].decode()).encode(), _NOISE.sub(b"", text)
        )

    return reword
