"""The order of `hvdctr doctor`'s checks."""

from collections.abc import Sequence
from dataclasses import replace

from hvdctr.cluster import network
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.keys import KeyPair
from hvdctr.cluster.workers.login import NoWorker
from hvdctr.core import report
from hvdctr.core.errors import HostErrors, HvdctrError, UsageError
from hvdctr.doctor import deep, gpus, machines
from hvdctr.doctor.report import Report
from hvdctr.launch import checks, lifecycle, mpi_tcp, placement, planning
from hvdctr.launch.placement import Placement
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.workers import Worker
from hvdctr.remote.checks.findings import Finding


class DoctorRun:
    def __init__(self, job: JobSpec, thorough: bool) -> None:
        self._job, self._thorough = job, thorough
        self._outcome = Report({host.label: {} for host in job.hosts})

    def run(self, port_given: bool) -> Report:
        """Check the job's own workers, or else those that are up, or else the hosts."""
        job = self._job
        if job.own_workers:
            with Fleet(job.connect) as fleet:
                wants_gpus = job.own_workers.options.gpu_count != 0
                machines.examine(self._outcome, fleet, job.hosts, job.runtime, wants_gpus)
            self._in_containers([host for host in job.hosts if not self._outcome.is_refused(host.label)])
        elif not port_given and not job.in_place and all(host.is_local for host in job.hosts):
            self._on_hosts()
        elif not self._in_containers(job.hosts, optional=not port_given):
            report.note(f"no worker is up on port {job.port}, so these are the hosts' own checks; --image adds more")
            self._on_hosts()
        return self._outcome.without(job.skipped_checks)

    def _on_hosts(self) -> None:
        """Check the hosts alone, with no container."""
        job, outcome = self._job, self._outcome
        with Fleet(job.connect) as fleet:
            connections = machines.examine(outcome, fleet, job.hosts, job.runtime, gpus=True)
            if all(host.slots for host in job.hosts):
                self._lay_out(job, placement.slots_of(job, job.hosts))
            if len(connections) > 1 and job.network.tried:
                with outcome.trying("network", [each.host for each in connections]):
                    chosen = network.choose(on_each(connections, network.member_at), connections, job.network)
                    outcome.record("network", [each.host for each in connections], note=str(chosen))
                    if self._thorough:
                        deep.measure_links(outcome, connections, chosen, job.network)
        if self._thorough:
            report.warn("no allreduce was run, since that needs containers", "name an --image")

    def _in_containers(self, hosts: Sequence[Host], optional: bool = False) -> bool:
        """Check the workers that can be reached. Returns False if they are optional and there is none."""
        job = self._job
        while hosts:
            labels = [host.label for host in hosts]
            with Fleet(job.connect) as fleet:
                provider = lifecycle.provider_for(job, fleet)
                try:
                    found = provider.reach(hosts)
                except HvdctrError as error:
                    parts = error.parts if isinstance(error, HostErrors) else []
                    if optional and (not parts or sum(isinstance(each, NoWorker) for each in parts) == len(hosts)):
                        return False
                    check = "network" if isinstance(error, network.Unconnected) else "worker"
                    blamed = self._outcome.fail(check, error, labels)
                    hosts = [host for host in hosts if host.label not in blamed] if blamed & {*labels} else []
                    optional = False
                else:
                    self._outcome.record("worker", labels)
                    self._examine(found, provider.key, whole=len(hosts) == len(job.hosts))
                    break
        return True

    def _lay_out(self, job: JobSpec, slots: Sequence[tuple[str, int]]) -> list[Placement]:
        try:
            placements = placement.place(slots, job.ranks, job.map_by, job.rank_by)
        except UsageError as error:
            self._outcome.fail("slots", error, [label for label, _ in slots])
            return []
        if idle := placement.idle(placements, job.map_by):
            self._outcome.record("idle", idle, [Finding(idle, f"-np {job.ranks} leaves it idle", placement.IDLE_FIX)])
        return placements

    def _examine(self, found: Sequence[Worker], key: KeyPair | None, whole: bool) -> None:
        outcome, job = self._outcome, self._job if whole else replace(self._job, ranks=None)
        job = planning.with_launcher(job, found)
        if not (placements := self._lay_out(job, planning.slots_of(job, found))):
            job = replace(job, ranks=None)
            placements = self._lay_out(job, planning.slots_of(job, found))
        labels = [worker.label for worker in found]
        for worker in found:
            outcome.facts.setdefault(worker.label, {}).update(gpus.for_a_bug_report(worker))
        findings = checks.judge(checks.CheckContext.of(job, found, placements))
        for check in (name for name in checks.CHECKS if name not in job.skipped_checks):
            if check not in ("script", "world") or job.script:
                outcome.record(check, labels, [each for each in findings if each.check == check])
        with outcome.trying("network", labels):
            chosen = planning.choose_network(job, found)
            mpi_tcp.needs_ucx(job, found, chosen)
            outcome.record("network", labels, note=str(chosen))
            if self._thorough and len(found) > 1:
                deep.measure_links(outcome, [worker.connection for worker in found], chosen, job.network)
        if self._thorough and not any(map(outcome.is_refused, labels)):
            deep.allreduce(outcome, job, found, key)
