"""The workers that `launch` starts for one job, and what that job leaves on their hosts."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from hvdctr.cluster import keys, sync
from hvdctr.cluster.copies import Copy
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.packages import cache
from hvdctr.cluster.results import records, summary
from hvdctr.cluster.results.records import HostResults, JobResults
from hvdctr.cluster.results.resuming import Receiver
from hvdctr.cluster.results.tracking import Tracker
from hvdctr.cluster.transport import srun
from hvdctr.cluster.workers.starter import Started, Starter
from hvdctr.cluster.workers.workerplan import SYSTEM_FOLDER
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.core.names import new_name
from hvdctr.images.resolve import resolve
from hvdctr.launch.spec import JobSpec, OwnWorkers
from hvdctr.launch.workers import Provider, Worker, ready_spares, survey, survey_started
from hvdctr.remote.common import patterns
from hvdctr.remote.common.files import is_within
from hvdctr.remote.host import results, workers
from hvdctr.remote.host.jobfolder import CODE, HOME, WORK

_WORKERS_END_SECONDS = 10


class NewWorkers(Provider):
    """Starts workers for this job alone. They end with the fleet's connections."""

    def __init__(self, fleet: Fleet, job: JobSpec, own: OwnWorkers) -> None:
        self._fleet, self._job, self._own, self._folder = fleet, job, own, job.folder or os.getcwd()
        if own.sync and SYSTEM_FOLDER.fullmatch(self._folder):
            raise UsageError(f"a copy of {self._folder} would hide the image's own", "launch from your code's folder")
        copy = Copy(Path(self._folder), uncounted=own.collect) if own.sync else None
        if copy and job.max_restarts:
            copy.freeze(Path(fleet.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hvdctr-code-"))))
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
        image = resolve(own.image) if own.image else None
        packages = cache.resolve(own.packages, image, own.options) if own.packages and image else None
        self._starter = Starter(fleet, image, job_keys, own.options, True, files, packages)
        self._tracker = Tracker(_record(job, own, files), job.connect, own.collect_every)
        self._started: dict[str, Started] = {}  # the workers that run, those of spares too
        self._current: list[str] = []  # the hosts of the attempt
        self._folders: dict[int, str] = {}  # the job's own, in the attempt that ran last, by their hosts' positions
        self._lost: dict[str, HostResults] = {}
        fleet.cleanup.callback(self._remove_unused, files)

    def _remove_unused(self, files: sync.JobFiles) -> None:
        """A folder in which no rank has run has no record, so nobody else would remove it if its agent was killed."""
        for host, link, place in files.made:
            if link.was_broken and not self._tracker.knows(HostResults(host.label, *place, host.port)):
                with contextlib.suppress(HvdctrError), Fleet(self._job.connect) as fleet:
                    again = fleet.to_host(host)
                    again.call(results.look, place, [], _WORKERS_END_SECONDS)
                    again.call(results.discard, place)

    def _start(self, hosts: Sequence[Host]) -> list[Started]:
        started = self._starter.start_all(hosts, self._job.port)
        if lacking := [each.worker.host.label for each in started if not each.has_folder and not self._job.workdir]:
            fact = f"{', '.join(lacking)}: there is no folder {self._folder}"
            kept = "; without it, only files under ~ or a --mount are kept" if self._own.image else ""
            report.warn(fact, f"pass --sync to copy it there{kept}")
        if any(each.files and each.files.has_copy for each in started):
            self._mention_mounts()
        self._started.update({each.worker.host.label: each for each in started})
        return started

    def _mention_mounts(self) -> None:
        for mount in (each for each in self._own.options.mounts if not each.read_only):
            name = os.path.relpath(mount.target, self._folder)
            if is_within(mount.target, self._folder) and name != "." and patterns.leads_to(name, self._own.collect):
                fact = f"--collect does not look into the mount {name}: what is written there stays in {mount.source}"
                report.warn(fact, "to have it collected, leave that --mount out")

    def reach(self, hosts: Sequence[Host]) -> list[Worker]:
        self._current = [each.label for each in hosts]
        return survey_started(self._job, self._start(hosts))

    def stand_by(self, spares: Sequence[Host]) -> list[Host]:
        """A spare gets its image, its copy of the code and its worker now, so that all is as on the others."""

        def prepare(host: Host) -> None:
            with self._fleet.on_trial(host):
                self._start([host])[0].host_agent()
            if self._job.detach:  # while the user's ssh-agent is there
                self._tracker.log_in_to_spare(host)

        return ready_spares(spares, prepare)

    def reach_again(self, hosts: Sequence[Host], troubled: float) -> list[Worker]:
        labels = [each.label for each in hosts]
        on_each([x for label, x in self._started.items() if label in {*labels, *self._current}], self._check)
        self._current = labels

        def start_anew(host: Host) -> None:
            started = self._start([host])[0]
            if earlier := self._lost.pop(host.label, None):  # no attempt has run since, so its files are the newest
                self._tracker.add(earlier, functools.cache(lambda: self._fleet.to_host(started.worker.host)))

        on_each([each for each in hosts if each.label not in self._started], start_anew, named=lambda each: each.label)
        if self._own.collect:
            self._tracker.hand_over(on_each(range(len(labels)), self._receiver), troubled)

        def enter(host: Host) -> Worker:
            started = self._started[host.label]
            self._starter.renew_agent(started)
            assert started.login
            return survey(self._job, host, started.worker.port, started.login, started.copy)

        return on_each(hosts, enter)

    def _check(self, started: Started) -> None:
        """Forget a worker that has ended, or whose host does not answer."""
        label = started.worker.host.label
        try:
            if started.host_agent().call(workers.is_running, started.worker.port):
                return
        except HvdctrError:
            self._fleet.drop(label)
            if self._tracker.knows(_results_of(started)):
                self._lost[label] = _results_of(started)
                self._tracker.lose(self._lost[label])
        del self._started[label]

    def _receiver(self, position: int) -> Receiver:
        started = self._started[self._current[position]]
        assert started.files
        parts = [HOME, *([WORK] if started.files.has_copy else []), *([CODE] if self._own.source else [])]
        return Receiver(started.host_agent(), started.files.place, parts, self._folders.get(position))

    @contextlib.contextmanager
    def joining(self, host: Host) -> Iterator[Worker]:
        with self._fleet.on_trial(host):
            started = self._start([host])
            yield survey_started(self._job, started)[0]
            self._tracker.add(_results_of(started[0]), started[0].host_agent)
            self._current.append(host.label)

    def begin(self) -> None:
        current = [self._started[each] for each in self._current]
        self._lost.clear()
        self._folders = {at: _results_of(each).path for at, each in enumerate(current)}
        self._tracker.begin(self._folders.values())
        for label, each in list(self._started.items()):  # a worker that misses an attempt has stale files
            if label not in self._current and self._tracker.knows(_results_of(each)):
                del self._started[label]
        for each in current:
            self._tracker.add(_results_of(each), each.host_agent)
        self._tracker.collect_meanwhile(log_in_now=self._job.detach)

    def finish(self, exit_status: int) -> list[HvdctrError]:
        return self._tracker.finish(exit_status)


def _results_of(started: Started) -> HostResults:
    files, host = started.files, started.worker.host
    assert files
    return HostResults(host.label, *files.place, host.port, watched=bool(files.watched), shares=files.shares)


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
