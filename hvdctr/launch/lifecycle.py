"""A launch from beginning to end."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hvdctr import runtimes
from hvdctr.cluster import hostfiles, keys, sync
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import LOCAL, Host, merged
from hvdctr.cluster.transport import connection
from hvdctr.cluster.workers.login import Login, WorkerAddress, log_in
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.launch import placement, planning
from hvdctr.launch.elastic import discovery
from hvdctr.launch.execute import Result, Running, Streams, attempt
from hvdctr.launch.launchers import LAUNCHERS
from hvdctr.launch.spec import JobSpec, OwnWorkers
from hvdctr.launch.workers import Worker, survey, survey_started
from hvdctr.remote.common.facts import in_container

HERE = replace(LOCAL, slots=0)  # the primary of a job that starts in place, and whose ranks all run elsewhere


def located(job: JobSpec) -> JobSpec:
    """Fill in the hosts and `in_place` from Slurm, DNS and the PATH. No host is contacted."""
    hosts = list(job.hosts)
    if not hosts and not (job.elastic and job.elastic.script):
        hosts = hostfiles.slurm_allocation(os.environ) or merged([replace(LOCAL, slots=job.ranks)])
    if job.elastic and len(hosts) == 1:
        raise UsageError("an elastic job needs two hosts or more", "name more, or give --host-discovery-script")
    could_run_here = job.runtime == runtimes.AUTO and not job.own_workers and hosts and in_container()
    if could_run_here and shutil.which(LAUNCHERS[job.launcher].needs(job).program) and hosts[0].resolves_here():
        job = replace(job, in_place=True)
    return replace(job, hosts=tuple(hosts[:1] if job.first_host_only else hosts))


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
    job = discovered(job)
    if all(host.slots for host in job.hosts):  # then too high an -np can be refused before any login
        placement.place([(host.label, host.slots or 0) for host in job.hosts], job.ranks, job.map_by)
    with Fleet(job.connect) as fleet:
        provider = provider_for(job, fleet)
        workers = provider.reach(job.hosts)

        def has_started(running: Running) -> None:
            started(replace(running, commit=provider.commit))

        try:
            plan = planning.for_workers(job, workers)
            result = attempt(plan, workers, provider.key, streams, has_started, provider.joining)
            if result.error:
                raise result.error
        except (HvdctrError, OSError, KeyboardInterrupt, SystemExit):
            # The checkpoints of a job that was cut short may be all that there is, and a copied folder is about to go.
            provider.collect(may_lose_hosts=True)
            raise
        provider.collect(may_lose_hosts=bool(job.elastic))
    return result


def provider_for(job: JobSpec, fleet: Fleet) -> "RunningWorkers | NewWorkers":
    return NewWorkers(fleet, job, job.own_workers) if job.own_workers else RunningWorkers(fleet, job)


class RunningWorkers:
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

    def _log_in(self, hosts: Sequence[Host]) -> list[Worker]:
        job, login_keys = self._job, keys.for_login(self._job.ssh_dir, self._job.identity_file)
        self.key = login_keys.identity

        def enter(host: Host) -> Worker:
            return survey(job, host, job.port, log_in(self._fleet, WorkerAddress(host, job.port), login_keys))

        return on_each(hosts, enter)

    @contextlib.contextmanager
    def joining(self, host: Host) -> Iterator[Worker]:
        with self._fleet.on_trial(host):
            yield self._log_in([host])[0]

    def collect(self, may_lose_hosts: bool) -> None:
        """Nothing: --collect needs --image."""


class NewWorkers:
    """Starts workers for this job alone. They end with the fleet's connections."""

    def __init__(self, fleet: Fleet, job: JobSpec, own: OwnWorkers) -> None:
        # Loaded here, so that a launch on running workers does not wait for the image libraries.
        from hvdctr.cluster.workers.starter import Started, Starter
        from hvdctr.images.resolve import resolve

        self._fleet, self._job, self._own = fleet, job, own
        self._folder = Path(job.folder or ".")
        copied = sync.Copy(self._folder) if own.sync else None
        job_keys = keys.Keys.generate()
        self.key = job_keys.identity
        self.commit, code = None, None
        if own.source:
            clone = Path(fleet.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hvdctr-clone-")))
            self.commit = own.source.check_out(clone)
            code = sync.Copy(clone, f"{own.source.name} at {self.commit[:12]}", f"code/{own.source.name}")
        self._starter = Starter(fleet, resolve(own.image), job_keys, own.options, True, copied, code)
        self._started: list[Started] = []

    def reach(self, hosts: Sequence[Host]) -> list[Worker]:
        started = self._starter.start_all(hosts, self._job.port)
        self._started += started
        if lacking := [each.worker.host.label for each in started if not each.folder and not self._job.workdir]:
            report.warn(f"{', '.join(lacking)}: there is no folder {self._folder}", "pass --sync to copy it there")
        if not self._own.collect and self._own.sync and any(each.folder != str(self._folder) for each in started):
            report.note(
                "what the job writes to a copy of the folder is deleted with it; --collect PATH brings that back"
            )
        return survey_started(self._job, started)

    @contextlib.contextmanager
    def joining(self, host: Host) -> Iterator[Worker]:
        try:
            with self._fleet.on_trial(host):
                yield self.reach([host])[0]
        except HvdctrError:
            self._started = [each for each in self._started if each.worker.host.label != host.label]
            raise

    def collect(self, may_lose_hosts: bool) -> None:
        sync.collect(self._started, self._own.collect, self._folder, may_lose_hosts)
