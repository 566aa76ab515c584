"""A job's results while its controller lives: recording where they are, and collecting during the job and after."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from hvdctr.cluster.fleet import FAN_OUT, Fleet
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.results import collector, names, summary
from hvdctr.cluster.results.delivery import Outcome
from hvdctr.cluster.results.records import HostResults, JobResults
from hvdctr.cluster.results.resuming import Receiver, Resumer
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.transport.connection import Connection
from hvdctr.core import pulse, report
from hvdctr.core.errors import HvdctrError, from_os_error
from hvdctr.core.parallel import run_all
from hvdctr.remote.common import patterns
from hvdctr.remote.common.files import locked
from hvdctr.remote.host.results import Place


class Tracker:
    """`begin` comes just before the ranks start, so a job that is refused leaves no record."""

    def __init__(self, job: JobResults, options: ConnectOptions, interval: int) -> None:
        self._job, self._resumer = job, Resumer(job)
        self._lost: set[str] = set()  # the job's folders on hosts that it has lost, from which nothing is taken
        self._periodic = _Periodic(job, options, interval, self._collect) if job.collect and interval else None
        self._agents: dict[tuple[str, str], Callable[[], Connection]] = {}
        self._until_the_end = contextlib.ExitStack()
        self._has_begun = False

    def begin(self, paths: Collection[str]) -> None:
        """An attempt starts, in these folders on its hosts."""
        if leaving := {path for _, path in self._agents} - {*paths}:
            with locked(self._job.lock):
                for host in (each for each in self._job.hosts() if each.path in leaving):
                    self._job.save_host(replace(host, has_left=True))
        if not self._has_begun:
            self._job.save()
            self._until_the_end.enter_context(pulse.beating(self._job.pulse))
            self._has_begun = True

    def add(self, host: HostResults, agent: Callable[[], Connection]) -> None:
        """Record a host before a rank runs there. `agent` gives the job's connection to it, once the job is over."""
        host.visible = os.path.isdir(host.path)
        if not self.knows(host):
            self._job.save_host(host)
        self._agents[host.host, host.path] = agent
        self._lost.discard(host.path)

    def knows(self, host: HostResults) -> bool:
        return (host.host, host.path) in self._agents

    def lose(self, host: HostResults) -> None:
        """Take nothing more from this host until it is added again: its files may be older than the job's by then."""
        self._lost.add(host.path)
        if self._periodic:
            self._periodic.cut(host.host)

    def _collect(self, reach: collector.Reach, paused: bool = False) -> list[Outcome]:
        job = self._job
        outcomes = collector.collect(job, reach, job.collect, True, progress=paused, paused=paused, without=self._lost)
        self._resumer.note(outcomes)
        return outcomes

    def hand_over(self, receivers: Sequence[Receiver], troubled: float) -> None:
        """Between two attempts, collect what is new, and give the next one's hosts what they lack of it."""
        if not self._has_begun or not self._job.collect:
            return
        staying = {each.place.path for each in receivers}
        for outcome in self._collect(self._reach, paused=True):
            if outcome.error and outcome.host.path in staying:
                raise outcome.error
            if outcome.error:
                self.lose(outcome.host)
            for error in summary.errors(outcome, self._job):
                report.warn(str(error))
        with locked(self._job.lock):
            self._resumer.send(receivers, troubled)

    def collect_meanwhile(self, log_in_now: bool) -> None:
        if self._periodic:
            self._periodic.start(log_in_now)

    def log_in_to_spare(self, host: Host) -> None:
        if self._periodic:
            self._periodic.log_in_to_spare(host)

    def finish(self, exit_status: int) -> list[HvdctrError]:
        """Collect what was asked for, and say what is kept. Returns the reasons why a collection is incomplete."""
        job = self._job
        if not self._has_begun:
            return []
        try:
            job.exit_status = exit_status
            if self._periodic:
                self._periodic.stop()
            outcomes = collector.collect(job, self._reach, job.collect, running=False, without=self._lost)
        finally:
            self._conclude()
        for outcome in outcomes:
            summary.tell(outcome)
        for pattern in summary.unmatched(job.collect, outcomes, Path(job.folder)):
            report.warn(f"no host has {pattern} to collect")
        return [error for each in outcomes if job.collect for error in summary.errors(each, job)]

    def _reach(self, host: HostResults) -> tuple[Connection, Place]:
        return self._agents[host.host, host.path](), Place(host.machine, host.path)

    def _conclude(self) -> None:
        self._job.ended, lines = time.time(), summary.kept(self._job)
        with self._until_the_end, contextlib.suppress(OSError):
            if lines:
                # After the job's error, unless all that can be said is that a lost host may have something.
                say = report.at_the_end if any(each.waiting for each in self._job.pending()) else report.note
                say("\n".join(lines))
                self._job.save()
        if not lines:
            self._job.remove()


class _Periodic:
    """Collects in a thread, over connections of its own, so that a large file never holds the job's output up."""

    def __init__(
        self,
        job: JobResults,
        options: ConnectOptions,
        interval: int,
        collect: Callable[[collector.Reach], list[Outcome]],
    ) -> None:
        self._job, self._fleet, self._interval, self._collect = job, Fleet(options), interval, collect
        self._connections: dict[str, Connection] = {}
        self._unused: dict[str, Connection] = {}  # to spares
        self._complaints: set[tuple[str | None, str]] = set()
        self._over, self._thread = threading.Event(), threading.Thread(target=self._run, daemon=True)

    def start(self, log_in_now: bool) -> None:
        """A detached job logs in now, while the user's ssh-agent is there."""

        def log_in(host: HostResults) -> None:
            with contextlib.suppress(HvdctrError):  # the first round will tell
                self._reach(host)

        if not self._thread.ident:
            self._thread.start()
            if log_in_now and self._is_needed():
                run_all(log_in, self._job.hosts(), FAN_OUT)

    def log_in_to_spare(self, host: Host) -> None:
        with contextlib.suppress(HvdctrError):
            self._unused[host.label] = self._fleet.to_host(host)

    def cut(self, label: str) -> None:
        self._fleet.cut(label)

    def stop(self) -> None:
        self._over.set()
        while self._thread.is_alive():
            self._fleet.cut()
            self._thread.join(0.05)

    def _is_needed(self) -> bool:
        outside = [names.HOME_FOLDER, *filter(None, [self._job.code])]
        wants_outside = any(patterns.leads_to(each, self._job.collect) for each in outside)
        return wants_outside or not all(each.shares for each in self._job.hosts())

    def _reach(self, host: HostResults) -> tuple[Connection, Place]:
        key = f"{host.host} {host.path}"
        if key not in self._connections:
            opened = self._unused.pop(host.host, None)
            self._connections[key] = opened or self._fleet.to_host(host.login)
        return self._connections[key], Place(host.machine, host.path)

    def _run(self) -> None:
        with self._fleet:
            while not self._over.wait(self._interval):
                try:
                    errors = self._round() if self._is_needed() else []
                except OSError as error:
                    errors = [from_os_error(error)]
                for each in errors:
                    if (each.host, each.fact) not in self._complaints and not self._over.is_set():
                        report.warn(f"{each}; this is tried again every {self._interval} s")
                self._complaints = {(each.host, each.fact) for each in errors}

    def _round(self) -> list[HvdctrError]:
        outcomes = self._collect(self._reach)
        for host in (each.host for each in outcomes if each.error):
            self._fleet.drop(host.host)
            self._connections.pop(f"{host.host} {host.path}", None)
        return [error for each in outcomes for error in summary.errors(each, self._job)]
