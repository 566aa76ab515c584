"""Running a job on workers that are up."""

import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import BinaryIO

from hvdctr.cluster import network
from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.keys import KeyPair
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch import layout, mpirun
from hvdctr.launch.output import Printer
from hvdctr.launch.request import Job
from hvdctr.launch.sites import Site
from hvdctr.launch.watch import watch


def run(job: Job, found: Sequence[Site], key: KeyPair | None, streams: Mapping[str, BinaryIO] | None = None) -> int:
    """Returns the job's exit status. mpirun runs at the first site, and logs in to the others with the key."""
    placements = layout.place([(site.label, site.slots) for site in found], job.ranks, job.map_by)
    layout.warn_of_idle(placements)
    placements = [each for each in placements if each.ranks or not each.slots]
    used = found[: len(placements)]  # the idle hosts are the last ones
    on_each(used, lambda site: _require_programs(site, needs_ssh=site is used[0] and len(used) > 1))
    workdirs = _workdirs(job, used)
    members = on_each(used, lambda site: network.limited_to(site.member, job.networks))
    connections = [site.connection for site in used]
    chosen = network.choose(members, connections, job.port_range)
    ranged = job.port_range if not chosen.subnet.is_loopback else None
    control_port = network.common_port(connections, ranged) if ranged else None

    def prepare(index: int) -> mpirun.Peer:
        site, interface = used[index], chosen.interfaces[index]
        daemon_command = site.connection.call(
            "job.prepare",
            slots=placements[index].slots,
            rank_script=mpirun.rank_script(job.command, job.env, workdirs[index], interface.name),
            program=job.command[0],
            workdir=workdirs[index],
            path=job.env.get("PATH"),
        )
        address = str(interface.address.ip)
        return mpirun.Peer(mpirun.alias(index), address, site.port or 0, site.user, site.host_keys, daemon_command)

    peers = on_each(range(len(used)), prepare)[1:]
    argv = mpirun.command(job, placements, str(chosen.subnet), all(site.rdma for site in used), control_port)
    if job.verbose:
        for site, interface, workdir in zip(used, chosen.interfaces, workdirs, strict=True):
            report.note(f"{site.label}: {interface.address} on {interface.name}, in {workdir}")
        report.note(f"{used[0].label}: {shlex.join(argv)}")
    for site in used[1:]:
        site.connection.request("job.run", mpirun=None, files={})
    files = mpirun.login_files(peers, key.private) if peers and key else {}
    streams = streams or {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
    printer = Printer(streams, _with_real_names(used), job.timestamps, job.output_folder)
    used[0].connection.request("job.run", mpirun=argv, files=files)
    return watch(connections, printer)


def _require_programs(site: Site, needs_ssh: bool) -> None:
    if "mpirun" in site.missing_programs:
        raise HvdctrError("there is no mpirun on the container's PATH", "use an image with Open MPI", site.label)
    if needs_ssh and "ssh" in site.missing_programs:
        fix = "add it: `hvdctr build ngc-tf2 --base IMAGE` installs OpenSSH on any Debian or Ubuntu image"
        raise HvdctrError("the container has no ssh client, which mpirun needs to reach the others", fix, site.label)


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


def _with_real_names(used: Sequence[Site]) -> Callable[[bytes], bytes]:
    names = {mpirun.alias(index).encode(): site.label.encode() for index, site in enumerate(used) if index}
    pattern = re.compile(mpirun.ALIAS.encode() + rb"\d+")
    return lambda text: pattern.sub(lambda alias: names.get(alias[0], alias[0]), text)
