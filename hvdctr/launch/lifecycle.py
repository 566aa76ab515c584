"""A launch from beginning to end."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from hvdctr.cluster import keys, sync
from hvdctr.cluster.fleet import Fleet
from hvdctr.cluster.hosts import LOCAL, Host
from hvdctr.cluster.workers.login import WorkerAddress
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch import placement, workers
from hvdctr.launch.elastic import discovery
from hvdctr.launch.execute import run
from hvdctr.launch.spec import Launch, OwnWorkers, Running
from hvdctr.launch.workers import Worker
from hvdctr.workloads.notes import Note


def launch(
    asked: Launch, started: Callable[[Running], None] = lambda _: None, streams: Mapping[str, BinaryIO] | None = None
) -> list[Note]:
    """A job that fails raises its first cause, whose `exit_status` is the job's."""
    asked, job = with_hosts(asked), asked.job
    if all(host.slots for host in asked.hosts):  # then too high an -np can be refused before any login
        placement.place([(host.label, host.slots or 0) for host in asked.hosts], job.ranks, job.map_by)
    with Fleet(asked.ssh) as fleet:
        workers = OnOwnWorkers(fleet, asked, asked.own_workers) if asked.own_workers else OnRunning(fleet, asked)
        found = workers.reach(asked.hosts)
        try:
            notes = run(
                job,
                found,
                workers.key,
                asked.ssh,
                streams,
                reach=workers.joining,
                started=lambda running: started(replace(running, commit=workers.commit)),
            )
        except (HvdctrError, OSError, KeyboardInterrupt, SystemExit):
            # The checkpoints of a job that was cut short may be all that there is, and a copied folder is about to go.
            workers.collect(may_lose_hosts=True)
            raise
        workers.collect(may_lose_hosts=bool(job.elastic))
    return notes


def with_hosts(asked: Launch) -> Launch:
    """Those that a discovery script names first, if there is one."""
    job = asked.job
    if not job.elastic or not job.elastic.script:
        return asked
    least = 1 if job.network.names else 2
    return replace(asked, hosts=tuple(discovery.first_hosts(job.elastic, job.ranks, least_hosts=least)))


class OnRunning:
    """Workers that are up. In place, the job is started here, and a local first host needs no worker."""

    def __init__(self, fleet: Fleet, asked: Launch) -> None:
        self._fleet, self._asked = fleet, asked
        self.key: keys.KeyPair | None = None
        self.commit: str | None = None

    def reach(self, hosts: Sequence[Host]) -> list[Worker]:
        found = []
        if self._asked.in_place:
            local_first = hosts[0].resolves_here()
            here = hosts[0] if local_first else replace(LOCAL, slots=0)
            found.append(workers.in_place(self._fleet, here, self._asked.job))
            hosts = hosts[local_first:]
        return found + (self._log_in(hosts) if hosts or self._asked.job.elastic else [])

    def _log_in(self, hosts: Sequence[Host]) -> list[Worker]:
        asked = self._asked
        login_keys = keys.for_login(asked.ssh_dir, asked.identity_file)
        self.key = login_keys.identity
        return workers.at_workers(
            self._fleet, [WorkerAddress(host, asked.port) for host in hosts], login_keys, asked.job
        )

    @contextlib.contextmanager
    def joining(self, host: Host) -> Iterator[Worker]:
        with self._fleet.on_trial(host):
            yield self._log_in([host])[0]

    def collect(self, may_lose_hosts: bool) -> None:
        """Only workers of a job's own have anything to bring back."""


class OnOwnWorkers:
    def __init__(self, fleet: Fleet, asked: Launch, own: OwnWorkers) -> None:
        # Loaded here, so that a launch on running workers does not wait for the image libraries.
        from hvdctr.cluster.workers.starter import Started, Starter
        from hvdctr.images.resolve import resolve

        self._fleet, self._asked, self._own = fleet, asked, own
        self._folder = Path(asked.job.folder or ".")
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
        started = self._starter.start_all(hosts, self._asked.port)
        self._started += started
        if lacking := [each.worker.host.label for each in started if not each.folder and not self._asked.job.workdir]:
            report.warn(f"{', '.join(lacking)}: there is no folder {self._folder}", "pass --sync to copy it there")
        if not self._own.collect and self._own.sync and any(each.folder != str(self._folder) for each in started):
            report.note("what the job writes to a copy of the folder goes with it; --collect PATH brings that back")
        return workers.at_started(started, self._asked.job)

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
