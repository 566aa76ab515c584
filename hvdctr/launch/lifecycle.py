"""A launch from beginning to end."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from hvdctr import runtimes
from hvdctr.cluster import allocations, keys
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import LOCAL, Host, merged
from hvdctr.cluster.transport import connection
from hvdctr.cluster.workers.login import Login, WorkerAddress, log_in
from hvdctr.core import report
from hvdctr.core.errors import HostErrors, HvdctrError, UsageError, exit_status_of
from hvdctr.core.names import new_name
from hvdctr.launch import placement, restart
from hvdctr.launch.elastic import discovery
from hvdctr.launch.execute import Result, Running, Streams
from hvdctr.launch.launchers import LAUNCHERS
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.workers import Provider, Worker, ready_spares, survey
from hvdctr.remote.common.facts import in_container

HERE = replace(LOCAL, slots=0)  # the primary of a job that starts in place, and whose ranks all run elsewhere


def located(job: JobSpec) -> JobSpec:
    """Fill in the hosts and `in_place` from an allocation, DNS and the PATH. No host is contacted."""
    hosts = list(job.hosts)
    if not hosts and not (job.elastic and job.elastic.script):
        hosts = allocations.slurm(os.environ) or _allocated_or_local(job)
    if job.elastic and len(hosts) == 1:
        raise UsageError("an elastic job needs two hosts or more", "name more, or give --host-discovery-script")
    could_run_here = job.runtime == runtimes.AUTO and not job.own_workers and hosts and in_container()
    if could_run_here and shutil.which(LAUNCHERS[job.launcher].needs(job).program) and hosts[0].resolves_here():
        job = replace(job, in_place=True)
    return replace(job, hosts=tuple(hosts[:1] if job.first_host_only else hosts))


def _allocated_or_local(job: JobSpec) -> list[Host]:
    """On this machine alone, -np is not bound by slots."""
    found = allocations.without_slurm(os.environ)
    if not found or (job.ranks and len(found) == 1 and found[0].is_local):
        return merged([replace(LOCAL, slots=job.ranks)])
    return [replace(host, slots_are_cpus=True) for host in found]


def discovered(job: JobSpec) -> JobSpec:
    """Fill in the hosts from the job's discovery script, if it has one."""
    if not job.elastic or not job.elastic.script:
        return job
    least = 1 if job.network.names else 2
    return replace(job, hosts=tuple(discovery.first_hosts(job.elastic, job.ranks, least_hosts=least)))


def with_primary(job: JobSpec, hosts: Sequence[Host]) -> list[Host]:
    return [HERE, *hosts] if job.in_place and hosts and not hosts[0].resolves_here() else list(hosts)


def launch(job: JobSpec, started: Callable[[Running], None] = lambda _: None, streams: Streams | None = None) -> Result:
    """Run a job that has been `located`. One that fails raises its first cause, whose `exit_status` is the job's."""
    job = discovered(replace(job, name=job.name or new_name(job.title)))
    if all(host.slots for host in job.hosts):  # then too high an -np can be refused before any login
        placement.place(placement.slots_of(job, job.hosts), job.ranks, job.map_by)
    with Fleet(job.connect) as fleet:
        provider = provider_for(job, fleet)
        workers = provider.reach(job.hosts)
        try:
            result = restart.run(job, provider, workers, started, streams)
        except BaseException as ending:
            for error in provider.finish(exit_status_of(ending)):
                report.warn(str(error), error.fix)
            raise
        if errors := provider.finish(0):
            raise HostErrors(errors)
    return result


def provider_for(job: JobSpec, fleet: Fleet) -> Provider:
    if not job.own_workers:
        return RunningWorkers(fleet, job)
    fleet.begin_logins(job.hosts)
    from hvdctr.launch.own_workers import NewWorkers  # only now, since the image libraries are slow to load

    return NewWorkers(fleet, job, job.own_workers)


class RunningWorkers(Provider):
    """Reaches workers that are up. If the job starts in place, this container is its primary."""

    def __init__(self, fleet: Fleet, job: JobSpec) -> None:
        self._fleet, self._job = fleet, job
        self.key: keys.KeyPair | None = None
        self.commit: str | None = None

    def reach(self, hosts: Sequence[Host]) -> list[Worker]:
        found = []
        if self._job.in_place:
            here, *hosts = with_primary(self._job, hosts)
            found.append(
                survey(self._job, here, None, Login(self._fleet.open(here.label, connection.local_command()), ()))
            )
        return found + (self._log_in(hosts) if hosts or self._job.elastic else [])

    def reach_again(self, hosts: Sequence[Host], troubled: float) -> list[Worker]:
        self._fleet.close_all()
        return self.reach(hosts)

    def stand_by(self, spares: Sequence[Host]) -> list[Host]:
        return ready_spares(spares, lambda host: self._log_in([host])[0].connection.close())

    def _log_in(self, hosts: Sequence[Host]) -> list[Worker]:
        job, login_keys = self._job, keys.for_login(self._job.ssh_dir, self._job.identity_file)
        self.key = login_keys.identity

        def enter(host: Host) -> Worker:
            port = host.port or job.port
            return survey(job, host, port, log_in(self._fleet, WorkerAddress(host, port), login_keys))

        return on_each(hosts, enter)

    @contextlib.contextmanager
    def joining(self, host: Host) -> Iterator[Worker]:
        with self._fleet.on_trial(host):
            yield self._log_in([host])[0]

    def begin(self) -> None:
        """Nothing: these workers outlive the job, and so do its files."""

    def finish(self, exit_status: int) -> list[HvdctrError]:
        return []
