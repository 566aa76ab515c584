"""A job's attempts, one after another: between two, the hosts are checked, and spares take the place of bad ones."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from hvdctr.cluster.hosts import Host
from hvdctr.cluster.network import Unconnected
from hvdctr.core import report, signals
from hvdctr.core.errors import HostErrors, HvdctrError
from hvdctr.launch import planning
from hvdctr.launch.elastic import discovery
from hvdctr.launch.execute import Result, Running, Streams, attempt
from hvdctr.launch.inside import running
from hvdctr.launch.plan import Plan
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.workers import Provider, Worker
from hvdctr.remote.monitor.restarts import STOPPED, Restarts

_LONGEST_PAUSE_SECONDS = 15.0
_CLEARING_SECONDS = 3


def run(
    job: JobSpec,
    provider: Provider,
    workers: Sequence[Worker],
    started: Callable[[Running], None],
    streams: Streams | None,
) -> Result:
    """Run the job until an attempt succeeds. If no more may follow, the last one's first cause is raised."""
    restarts = Restarts(job.max_restarts, job.attempts_file)
    first = restarts.next_number
    plan = planning.for_workers(replace(job, attempt=first), workers)
    spares = provider.stand_by(job.spares)

    def has_started(now: Running) -> None:
        provider.begin()
        restarts.begin([each.host for each in now.placements if each.slots])
        started(replace(now, commit=provider.commit))

    with running.announced(job.name or "", job) as announced:
        hosts = _Hosts(plan, workers, spares, provider, announced)
        while True:
            try:
                result = attempt(plan, workers, provider.key, streams, has_started, provider.joining, announced)
            except BaseException:
                restarts.end(STOPPED)
                raise
            if result.error and restarts.next_number == plan.job.attempt:  # no rank was started
                if plan.job.attempt == first:
                    raise result.error
                restarts.begin([each.label for each in workers])
            restarts.end(str(result.error) if result.error else None, result.troubled_at)
            if not result.error:
                signals.overlook_time_limit()  # what is left to do is to collect
                return result
            replaced = hosts.replace(result.lost_hosts) | hosts.replace({restarts.suspect(result.symptom)})
            restarts.allow(result.error, result.symptom, on_other_hosts=replaced)
            if result.outlived_lease:  # then the ranks there are having their grace, and may be saving
                announced.stop_asked.wait(job.connect.grace + _CLEARING_SECONDS)
            plan, workers = hosts.recover(restarts.next_number, restarts.attempts[-1].troubled or 0)


class _Hosts:
    """The job's hosts and its spares. Each host keeps its ranks, so a checkpoint in shards still fits."""

    def __init__(
        self, plan: Plan, workers: Sequence[Worker], spares: list[Host], provider: Provider, job: running.Announced
    ) -> None:
        self._job, self._spares, self._provider, self._announced = plan.job, spares, provider, job
        self._hosts = [each.host for each in workers]
        self._fixed = {each.label for each in workers if each.port is None}  # the container that we are in
        self._news: list[str] = []
        if not plan.job.elastic:
            rows = zip(self._hosts, plan.topology.slots, strict=False)  # idle hosts are left out
            self._hosts = [replace(host, slots=slots, slots_are_cpus=False) for host, slots in rows]
            self._job = replace(plan.job, ranks=plan.topology.ranks)

    def replace(self, labels: Collection[str | None]) -> bool:
        """Put spares in the place of these hosts, as far as there are any. Returns whether one was."""
        before = list(self._hosts)
        for at, host in enumerate(before):
            fitting = [each for each in self._spares if each.slots is None or each.slots >= (host.slots or 0)]
            if host.label in labels and host.label not in self._fixed and fitting:
                self._spares.remove(fitting[0])
                self._hosts[at] = replace(fitting[0], slots=host.slots)
                self._news.append(f"{fitting[0].label} takes the place of {host.label}, which stays out")
        return self._hosts != before

    def recover(self, number: int, troubled: float) -> tuple[Plan, list[Worker]]:
        """Reach and check the hosts for this attempt. One that fails and has no spare is waited for."""
        patience, began, told = self._job.connect.lease or 0, time.monotonic(), ""
        left_out: set[str] = set()
        while not self._announced.stop_asked.is_set():
            while self._news:
                report.note(self._news.pop(0))
            try:
                return self._plan(number, troubled, left_out)
            except HvdctrError as error:
                blamed, waited = _blamed(error), time.monotonic() - began
                is_general = len(self._hosts) > 1 and blamed >= {each.label for each in self._hosts}
                goes_on = not is_general and (self.replace(blamed) or (self._job.elastic and blamed - left_out))
                left_out = left_out | blamed if goes_on and self._job.elastic else set()
                if goes_on:
                    report.warn(str(error), error.fix)
                    continue
                if waited > patience:
                    raise
                if str(error) != told:
                    fact = f"{error}; the restart waits for this to be mended, for up to {patience} s (--lease)"
                    report.warn(fact, error.fix)
                told = str(error)
                self._announced.stop_asked.wait(min(1 + waited / 10, _LONGEST_PAUSE_SECONDS))
        raise signals.Stopped

    def _plan(self, number: int, troubled: float, left_out: Collection[str]) -> tuple[Plan, list[Worker]]:
        job, hosts = replace(self._job, attempt=number), self._hosts
        if elastic := job.elastic:
            job = replace(job, ranks=None)  # it starts with what there is, from --min-np on
            if elastic.script:
                with contextlib.suppress(HvdctrError):
                    hosts = discovery.discover(elastic.script, elastic.slots_per_host) or hosts
            hosts = [each for each in hosts if each.label not in left_out] or hosts
        workers = self._provider.reach_again(hosts, troubled)
        return planning.for_workers(job, workers), workers


def _blamed(error: HvdctrError) -> set[str]:
    if isinstance(error, Unconnected):
        return set(error.hosts[:1] if len(error.hosts) < 3 else error.hosts)
    parts = error.errors if isinstance(error, HostErrors) else [error]
    return {label for each in parts if each.host for label in each.host.split(", ")}
