"""A job's results while its controller lives: recording where they are, and collecting during the job and after."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from hvdctr.cluster.fleet import FAN_OUT, Fleet
from hvdctr.cluster.results import collector, names, summary
from hvdctr.cluster.results.records import HostResults, JobResults
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.transport.connection import Connection
from hvdctr.core import pulse, report
from hvdctr.core.errors import HvdctrError, from_os_error
from hvdctr.core.parallel import run_all
from hvdctr.remote.common import patterns
from hvdctr.remote.host.results import Place


class Tracker:
    """`begin` comes just before the ranks start, so a job that is refused leaves no record."""

    def __init__(self, job: JobResults, options: ConnectOptions, interval: int) -> None:
        self._job, self._periodic = job, _Periodic(job, options, interval) if job.collect and interval else None
        self._agents: dict[tuple[str, str], Callable[[], Connection]] = {}
        self._until_the_end = contextlib.ExitStack()
        self._has_begun = False

    def begin(self) -> None:
        self._job.save()
        self._until_the_end.enter_context(pulse.beating(self._job.pulse))
        self._has_begun = True

    def add(self, host: HostResults, agent: Callable[[], Connection]) -> None:
        """Record a host before a rank runs there. `agent` gives the job's connection to it, once the job is over."""
        host.visible = os.path.isdir(host.path)
        self._agents[host.host, host.path] = agent
        self._job.save_host(host)

    def collect_meanwhile(self, log_in_now: bool) -> None:
        if self._periodic:
            self._periodic.start(log_in_now)

    def finish(self, exit_status: int) -> list[HvdctrError]:
        """Collect what was asked for, and say what is kept. Returns the reasons why a collection is incomplete."""
        job = self._job
        if not self._has_begun:
            return []
        try:
            job.exit_status = exit_status
            if self._periodic:
                self._periodic.stop()
            outcomes = collector.collect(job, self._reach, job.collect, running=False)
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

    def __init__(self, job: JobResults, options: ConnectOptions, interval: int) -> None:
        self._job, self._fleet, self._interval = job, Fleet(options), interval
        self._connections: dict[str, Connection] = {}
        self._complaints: set[tuple[str | None, str]] = set()
        self._over, self._thread = threading.Event(), threading.Thread(target=self._run, daemon=True)

    def start(self, log_in_now: bool) -> None:
        """A detached job logs in now, while the user's ssh-agent is there."""

        def log_in(host: HostResults) -> None:
            with contextlib.suppress(HvdctrError):  # the first round will tell
                self._reach(host)

        self._thread.start()
        if log_in_now and self._is_needed():
            run_all(log_in, self._job.hosts(), FAN_OUT)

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
            self._connections[key] = self._fleet.to_host(host.login)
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
        outcomes = collector.collect(self._job, self._reach, self._job.collect, running=True, progress=False)
        for host in (each.host for each in outcomes if each.error):
            self._fleet.drop(host.host)
            self._connections.pop(f"{host.host} {host.path}", None)
        return [error for each in outcomes for error in summary.errors(each, self._job)]
