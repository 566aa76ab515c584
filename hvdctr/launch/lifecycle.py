"""A launch from beginning to end."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hvdctr.cluster import keys
from hvdctr.cluster.fleet import Fleet
from hvdctr.cluster.hosts import LOCAL, Host
from hvdctr.cluster.login import Worker
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch import discovery, layout, sites
from hvdctr.launch.request import Launch, OwnWorkers
from hvdctr.launch.run import run
from hvdctr.launch.sites import Site


def launch(asked: Launch) -> int:
    """Returns the job's exit status."""
    job = asked.job
    if job.elastic and job.elastic.script:
        found = discovery.first_hosts(job.elastic, job.ranks, least_hosts=1 if job.network.names else 2)
        asked = replace(asked, hosts=tuple(found))
    if all(host.slots for host in asked.hosts):  # then too high an -np can be refused before any login
        layout.place([(host.label, host.slots or 0) for host in asked.hosts], job.ranks, job.map_by)
    with Fleet(asked.ssh) as fleet:
        return _on_own_workers(fleet, asked, asked.own_workers) if asked.own_workers else _on_running(fleet, asked)


def _on_running(fleet: Fleet, asked: Launch) -> int:
    """In place, the job is started here, and a local first host needs no worker."""
    hosts, found = asked.hosts, []
    if asked.in_place:
        local_first = hosts[0].resolves_here()
        found.append(sites.in_place(fleet, hosts[0] if local_first else replace(LOCAL, slots=0), asked.job))
        hosts = hosts[local_first:]
    if not hosts and not asked.job.elastic:
        return run(asked.job, found, None)
    login_keys = keys.for_login(asked.ssh_dir, asked.identity_file)

    def reach(some: Sequence[Host]) -> list[Site]:
        return sites.at_workers(fleet, [Worker(host, asked.port) for host in some], login_keys, asked.job)

    return run(asked.job, found + reach(hosts), login_keys.identity, reach=lambda host: reach([host])[0])


def _on_own_workers(fleet: Fleet, asked: Launch, own: OwnWorkers) -> int:
    # Loaded here, so that a launch on running workers does not wait for the image libraries.
    from hvdctr.cluster import folders
    from hvdctr.cluster.workers import Started, Starter
    from hvdctr.images.resolve import resolve

    folder = Path(asked.job.folder or ".")
    copied = folders.Copy(folder) if own.sync else None
    job_keys = keys.Keys.generate()
    starter = Starter(fleet, resolve(own.image), job_keys, own.options, tied=True, copied=copied)
    started: list[Started] = []

    def reach(some: Sequence[Host]) -> list[Site]:
        new = starter.start_all(some, asked.port)
        started.extend(new)
        if lacking := [each.worker.host.label for each in new if not each.folder and not asked.job.workdir]:
            report.warn(f"{', '.join(lacking)}: there is no folder {folder}", "pass --sync to copy it there")
        return sites.at_started(new, asked.job)

    found = reach(asked.hosts)
    try:
        status = run(asked.job, found, job_keys.identity, reach=lambda host: reach([host])[0])
    except (HvdctrError, KeyboardInterrupt):
        # The checkpoints of a job that was cut short may be all that there is, and a copied folder is about to go.
        with contextlib.suppress(HvdctrError):
            folders.collect(started, own.collect, folder)
        raise
    folders.collect(started, own.collect, folder, may_lose_hosts=bool(asked.job.elastic))
    return status
