"""Reaching a job's results from another command, while the job runs or long after."""

import os
import socket
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import LOCAL, Host
from hvdctr.cluster.results import collector, records
from hvdctr.cluster.results.delivery import Outcome
from hvdctr.cluster.results.records import HostResults, JobResults, Waiting
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.transport.connection import Connection
from hvdctr.remote.common.files import locked
from hvdctr.remote.host import results
from hvdctr.remote.host.jobfolder import JobFolder
from hvdctr.remote.host.results import Place

_ENDING_SECONDS = 20  # for the workers of a controller that has just died
_LEASE_SECONDS = 60
_REMEMBERED_SECONDS = 7 * 86400  # a job whose results have all come, so that collecting it again is no error


def _fleet(job: JobResults, running: bool) -> Fleet:
    config = Path(job.ssh_config) if job.ssh_config else None
    return Fleet(ConnectOptions(config, lease=_LEASE_SECONDS, allocation=job.allocation if running else None))


def _has_ended(folder: JobFolder) -> bool:
    """Whether its worker has ended, after a wait for that: Slurm may call a job ended while processes are left."""
    deadline = time.monotonic() + _ENDING_SECONDS
    while (in_use := folder.is_in_use()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return not in_use


def _reach(fleet: Fleet, job: JobResults, host: HostResults, running: bool) -> tuple[Connection, Place]:
    """In a shared home, an ended job's results are read from here: Slurm's nodes may be closed to the user by now."""
    is_here = host.visible and not host.watched and os.path.isdir(os.path.dirname(host.path))
    if is_here and not running and _has_ended(JobFolder(Path(host.path))):
        return fleet.to_host(LOCAL), Place(socket.gethostname(), host.path)
    target = Host(job.controller) if host.login == LOCAL else host.login
    return fleet.to_host(target), Place(host.machine, host.path)


def collect(job: JobResults, wanted: Sequence[str], folder: Path | None = None) -> list[Outcome]:
    """With nothing wanted, this only brings the record of what is waiting up to date."""
    running = job.is_running
    with _fleet(job, running) as fleet:
        wait = 0 if running else _ENDING_SECONDS
        return collector.collect(job, lambda host: _reach(fleet, job, host, running), wanted, running, folder, wait)


def discard(job: JobResults) -> None:
    """Delete an ended job's results from its hosts."""
    with _fleet(job, running=False) as fleet:

        def one(host: HostResults) -> None:
            connection, place = _reach(fleet, job, host, running=False)
            connection.begin(results.discard, place).result()

        on_each(job.pending(), one, named=lambda host: host.host)


def forget_finished() -> None:
    for job in records.load_all():
        if time.time() > job.home.stat().st_mtime + _REMEMBERED_SECONDS and not job.is_running and not job.pending():
            job.remove()


def note_removal(paths: Collection[str]) -> None:
    """Record that these folders on the hosts were deleted on purpose."""
    for job in records.load_all():
        with locked(job.lock):
            for host in (each for each in job.pending() if each.path in paths):
                job.save_host(replace(host, waiting=Waiting(0, 0, [], [])))


def adopt(name: str, places: Sequence[tuple[str, Place]], ssh_config: Path | None) -> JobResults:
    """Make a record for the files that stopped workers have left, by their hosts, so that they can be collected."""
    config = os.path.abspath(ssh_config) if ssh_config else None
    job = JobResults(name, ["start-worker"], os.getcwd(), ssh_config=config, ended=time.time(), exit_status=0)
    job.save()
    for host, place in places:
        job.save_host(HostResults(host, *place))
    collect(job, [])
    return job
