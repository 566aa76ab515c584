"""Running a job on workers that are up."""

import contextlib
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import BinaryIO

from hvdctr.cluster import network
from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.keys import KeyPair
from hvdctr.cluster.network import Interface, Network
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch import horovodrun, layout, mpirun, rank, rsh
from hvdctr.launch.output import Printer
from hvdctr.launch.plan import Ground
from hvdctr.launch.request import Job
from hvdctr.launch.roster import Roster, Seat
from hvdctr.launch.sites import Site
from hvdctr.launch.watch import watch

_SILENT_RANK_SECONDS = 20  # after which an elastic job goes on without it
_NOISE = re.compile(rb"(?m)^.*Warning: setpgid\(\d+,\d+\) failed in parent.*\n")  # a harmless race within mpirun


def run(
    job: Job,
    found: Sequence[Site],
    key: KeyPair | None,
    streams: Mapping[str, BinaryIO] | None = None,
    reach: Callable[[Host], Site] | None = None,
) -> int:
    """Returns the job's exit status. It is started at the first site, which logs in to the others with the key.

    An elastic job calls `reach` for each host that joins it later.
    """
    used, ground, chosen = _settle(job, found)
    start = (horovodrun if job.launcher == "horovodrun" else mpirun).start(job, ground)
    labels = {rsh.alias(index): site.label for index, site in enumerate(used)}

    def seat(site: Site, index: int, slots: int, interface: Interface, workdir: str) -> Seat:
        if job.gloo:
            site.connection.call("ownname.point_at", address=str(interface.address.ip))
        command = site.connection.call(
            "job.prepare",
            slots=slots,
            rank_script=rank.script(job, workdir, interface.name, start.rank_prologue),
            program=job.command[0],
            workdir=workdir,
            path=job.env.get("PATH"),
            daemon=not job.gloo,
        )
        if job.verbose:
            report.note(f"{site.label}: {interface.address} on {interface.name}, in {workdir}")
        peer = rsh.Peer(index, str(interface.address.ip), site.port or 0, site.user, site.host_keys, command)
        return Seat(site, peer, slots)

    def join(host: Host, index: int) -> Seat:
        assert reach
        site = reach(host)
        try:
            joined = seat(site, index, site.slots, network.place_in(chosen, site.member), *_workdirs(job, [site]))
        except HvdctrError:
            site.connection.close()
            raise
        labels[joined.peer.alias] = site.label
        site.connection.request("job.run", start=None, files={})
        return joined

    def login_files(peers: Sequence[rsh.Peer]) -> dict[str, str]:
        return rsh.files(peers, used[0].programs["ssh"], _SILENT_RANK_SECONDS if job.elastic else None)

    rows = list(zip(used, range(len(used)), ground.slots, chosen.interfaces, _workdirs(job, used), strict=True))
    seats = on_each(rows, lambda row: seat(*row))
    if job.verbose:
        report.note(f"{used[0].label}: {shlex.join(start.argv)}")
    streams = streams or {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
    printer = Printer(streams, _with_real_names(labels), job.timestamps, job.output_folder)
    files = {**start.files, **login_files([each.peer for each in seats]), "key": key.private if key else ""}
    for site in used[1:]:
        site.connection.request("job.run", start=None, files={})
    used[0].connection.request("job.run", start={"argv": start.argv, "inherits": start.inherits}, files=files)
    roster = Roster(job.elastic, seats, join, login_files) if job.elastic else None
    with roster.following() if roster else contextlib.nullcontext():
        return watch(used, printer, roster)


def _settle(job: Job, found: Sequence[Site]) -> tuple[Sequence[Site], Ground, Network]:
    """The sites that take part, and the network between them."""
    placements = layout.place([(site.label, site.slots) for site in found], job.ranks, job.map_by)
    if not job.elastic:  # which uses all slots, and takes -np for the least that it starts with
        layout.warn_of_idle(placements)
        placements = [each for each in placements if each.ranks or not each.slots]
    used = found[: len(placements)]  # the idle hosts are the last ones
    on_each(used, lambda site: _require_programs(job, site, site is used[0], len(used) > 1))
    connections = [site.connection for site in used]
    chosen = network.choose([site.member for site in used], connections, job.network)
    ranged = job.network.port_range if not chosen.subnet.is_loopback else None
    ranks = sum(len(each.ranks) for each in placements)
    if job.elastic and not job.ranks:
        ranks = min(ranks, job.elastic.most or ranks)
    names = {each.name for site in used for each in site.member.interfaces}
    ground = Ground(
        slots=tuple(each.slots for each in placements),
        ranks=ranks,
        subnet=str(chosen.subnet),
        interface=chosen.interfaces[0].name,
        rdma=all(site.rdma for site in used),
        control_port=network.common_port(connections, ranged) if ranged else None,
        open_mpi=used[0].open_mpi,
        excluding=frozenset(layer for site in used for layer in site.excluding),
        other_interfaces=tuple(sorted(names - {each.name for each in chosen.interfaces})),
    )
    return used, ground, chosen


def _require_programs(job: Job, site: Site, primary: bool, several: bool) -> None:
    if not job.gloo and not site.programs["mpirun"]:
        raise HvdctrError("there is no mpirun on the container's PATH", "use an image with Open MPI", site.label)
    if primary and job.launcher == "horovodrun" and not site.programs["horovodrun"]:
        raise HvdctrError("there is no horovodrun on the container's PATH", "use an image with Horovod", site.label)
    if primary and several and not site.programs["ssh"]:
        fix = "install openssh-client in it, or use --image or start-worker, which lend it the host's"
        raise HvdctrError("the container has no ssh client, with which to reach the others", fix, site.label)


def _workdirs(job: Job, used: Sequence[Site]) -> list[str]:
    wanted = job.workdir or job.folder
    blind = [site for site in used if not site.has_workdir]
    if blind and job.workdir:
        fix = f"start the worker with --mount {job.workdir}, or change --workdir"
        raise HvdctrError(f"the worker has no folder {job.workdir}", fix, ", ".join(site.label for site in blind))
    for folder in dict.fromkeys(site.start_folder for site in blind if wanted and site.start_folder != wanted):
        hosts = ", ".join(site.label for site in blind if site.start_folder == folder)
        report.note(f"{hosts}: the worker does not see {wanted}, so its ranks run in {folder}")
    return [wanted if wanted and site.has_workdir else site.start_folder for site in used]


def _with_real_names(labels: Mapping[str, str]) -> Callable[[bytes], bytes]:
    pattern = re.compile(rsh.ALIAS.encode() + rb"\d+")

    def reword(text: bytes) -> bytes:
        return pattern.sub(
            lambda found: labels.get(found[0].decode(), found[0].decode()).encode(), _NOISE.sub(b"", text)
        )

    return reword
