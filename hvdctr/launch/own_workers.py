"""The workers of `launch --image`, which are started for one job, and what that job leaves on their hosts."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from hvdctr.cluster import keys, sync
from hvdctr.cluster.copies import Copy
from hvdctr.cluster.fleet import Fleet
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.packages import cache
from hvdctr.cluster.results import records, summary
from hvdctr.cluster.results.records import HostResults, JobResults
from hvdctr.cluster.results.tracking import Tracker
from hvdctr.cluster.transport import srun
from hvdctr.cluster.workers.starter import Started, Starter
from hvdctr.cluster.workers.workerplan import SYSTEM_FOLDER
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.core.names import new_name
from hvdctr.images.resolve import resolve
from hvdctr.launch.spec import JobSpec, OwnWorkers
from hvdctr.launch.workers import Worker, survey_started
from hvdctr.remote.common import patterns
from hvdctr.remote.common.files import is_within


class NewWorkers:
    """Starts workers for this job alone. They end with the fleet's connections."""

    def __init__(self, fleet: Fleet, job: JobSpec, own: OwnWorkers) -> None:
        self._fleet, self._job, self._own, self._folder = fleet, job, own, job.folder or os.getcwd()
        if own.sync and SYSTEM_FOLDER.fullmatch(self._folder):
            raise UsageError(f"a copy of {self._folder} would hide the image's own", "launch from your code's folder")
        copy = Copy(Path(self._folder), uncounted=own.collect) if own.sync else None
        job_keys = keys.Keys.generate()
        self.key = job_keys.identity
        self.commit, code = None, None
        if own.source:
            clone = Path(fleet.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hvdctr-clone-")))
            self.commit = own.source.check_out(clone)
            code = Copy(clone, f"{own.source.name} at {self.commit[:12]}", f"code/{own.source.name}")
        if copy:
            _mention_waiting_results(self._folder)
        files = sync.JobFiles(
            job.name or new_name(job.title), self._folder, own.collect, copy, code, own.options.cache_limit
        )
        image = resolve(own.image)
        packages = cache.resolve(own.packages, image, own.options) if own.packages else None
        self._starter = Starter(fleet, image, job_keys, own.options, True, files, packages)
        self._tracker = Tracker(_record(job, own, files), job.connect, own.collect_every)
        self._started: list[Started] = []

    def _start(self, hosts: Sequence[Host]) -> list[Started]:
        started = self._starter.start_all(hosts, self._job.port)
        if lacking := [each.worker.host.label for each in started if not each.has_folder and not self._job.workdir]:
            fact = f"{', '.join(lacking)}: there is no folder {self._folder}"
            report.warn(fact, "pass --sync to copy it there; without it, only files under ~ or a --mount are kept")
        if any(each.files and each.files.has_copy for each in started):
            self._mention_mounts()
        return started

    def _mention_mounts(self) -> None:
        for mount in (each for each in self._own.options.mounts if not each.read_only):
            name = os.path.relpath(mount.target, self._folder)
            if is_within(mount.target, self._folder) and name != "." and patterns.leads_to(name, self._own.collect):
                fact = f"--collect does not look into the mount {name}: what is written there stays in {mount.source}"
                report.warn(fact, "to have it collected, leave that --mount out")

    def reach(self, hosts: Sequence[Host]) -> list[Worker]:
        self._started = self._start(hosts)
        return survey_started(self._job, self._started)

    @contextlib.contextmanager
    def joining(self, host: Host) -> Iterator[Worker]:
        with self._fleet.on_trial(host):
            started = self._start([host])
            yield survey_started(self._job, started)[0]
            self._track(started[0])

    def begin(self) -> None:
        """The ranks are about to start."""
        self._tracker.begin()
        for each in self._started:
            self._track(each)
        self._tracker.collect_meanwhile(log_in_now=self._job.detach)

    def _track(self, started: Started) -> None:
        files, host = started.files, started.worker.host
        assert files
        record = HostResults(host.label, *files.place, host.port, watched=bool(files.watched), shares=files.shares)
        self._tracker.add(record, started.host_agent)

    def finish(self, exit_status: int) -> list[HvdctrError]:
        return self._tracker.finish(exit_status)


def _record(job: JobSpec, own: OwnWorkers, files: sync.JobFiles) -> JobResults:
    in_allocation = job.hosts and all(srun.Srun().reaches(each, job.connect) for each in job.hosts)
    return JobResults(
        name=files.name,
        command=list(job.command),
        folder=files.folder,
        image=own.image,
        collect=list(own.collect),
        code=files.code.place if files.code else "",
        ssh_config=os.path.abspath(job.connect.ssh_config) if job.connect.ssh_config else None,
        allocation=os.environ["SLURM_JOB_ID"] if in_allocation else None,
    )


def _mention_waiting_results(folder: str) -> None:
    """A job that is meant to resume would start without them."""
    waiting = [each for each in records.load_all() if each.folder == folder and not each.is_running and each.pending()]
    for job in waiting[-1:]:
        others = f", and {len(waiting) - 1} more from this folder have some" if waiting[1:] else ""
        fact = f"this job does not get the results that {job.name} has left: {summary.total(job.pending())}{others}"
        report.warn(
            fact, f"to go on from them, first run `hvdctr collect {job.name}`; `hvdctr delete --force` drops them"
        )
