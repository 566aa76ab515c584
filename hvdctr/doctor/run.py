"""The order of a doctor's checks."""

from collections.abc import Sequence
from dataclasses import replace

from hvdctr.cluster import network
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.keys import KeyPair
from hvdctr.cluster.workers.login import NoWorker
from hvdctr.core import report
from hvdctr.core.errors import HostErrors, HvdctrError, UsageError
from hvdctr.doctor import deep, machines
from hvdctr.doctor.report import Report
from hvdctr.launch import execute, placement
from hvdctr.launch.checks import quick
from hvdctr.launch.findings import Finding
from hvdctr.launch.lifecycle import OnOwnWorkers, OnRunning
from hvdctr.launch.placement import Placement
from hvdctr.launch.spec import JobSpec, Launch
from hvdctr.launch.workers import Worker


class DoctorRun:
    def __init__(self, asked: Launch, runtime: str, thorough: bool) -> None:
        self._asked, self._runtime, self._thorough = asked, runtime, thorough
        self.result = Report({host.label: {} for host in asked.hosts})

    def of_hosts(self) -> None:
        """The hosts alone, with no container."""
        asked, result = self._asked, self.result
        with Fleet(asked.ssh) as fleet:
            connections = machines.examine(result, fleet, asked.hosts, self._runtime, gpus=True)
            if all(host.slots for host in asked.hosts):
                self._lay_out(asked.job, [(host.label, host.slots or 0) for host in asked.hosts])
            if len(connections) > 1 and asked.job.network.tried:
                with result.trying("network", [each.host for each in connections]):
                    chosen = network.choose(on_each(connections, network.member_at), connections, asked.job.network)
                    result.record("network", [each.host for each in connections], note=str(chosen.subnet))
                    if self._thorough:
                        deep.measure_links(result, connections, chosen, asked.job.network)
        if self._thorough:
            report.warn("no allreduce was run, since that needs containers", "name an --image")

    def of_own_workers(self) -> None:
        asked, own = self._asked, self._asked.own_workers
        assert own
        with Fleet(asked.ssh) as fleet:
            machines.examine(self.result, fleet, asked.hosts, self._runtime, gpus=own.options.gpu_count != 0)
        self._in_containers([host for host in asked.hosts if not self.result.is_refused(host.label)], optional=False)

    def of_running_workers(self, optional: bool) -> None:
        """With `optional`, hosts of which none has a worker are checked themselves."""
        if not self._in_containers(self._asked.hosts, optional):
            report.note(
                f"no worker is up on port {self._asked.port}, so these are the hosts' own checks; --image adds more"
            )
            self.of_hosts()

    def _in_containers(self, hosts: Sequence[Host], optional: bool) -> bool:
        """A host whose container cannot be reached is left out, and the rest are tried again."""
        asked = self._asked
        while hosts:
            labels = [host.label for host in hosts]
            with Fleet(asked.ssh) as fleet:
                workers = (
                    OnOwnWorkers(fleet, asked, asked.own_workers) if asked.own_workers else OnRunning(fleet, asked)
                )
                try:
                    found = workers.reach(hosts)
                except HvdctrError as error:
                    parts = error.parts if isinstance(error, HostErrors) else []
                    if optional and (
                        not parts or [isinstance(each, NoWorker) for each in parts] == [True] * len(hosts)
                    ):
                        return False
                    check = "network" if isinstance(error, network.Unconnected) else "worker"
                    blamed = self.result.fail(check, error, labels)
                    hosts = [host for host in hosts if host.label not in blamed] if blamed & {*labels} else []
                    optional = False
                else:
                    self.result.record("worker", labels)
                    self._examine(found, workers.key, whole=len(hosts) == len(asked.hosts))
                    break
        return True

    def _lay_out(self, job: JobSpec, slots: Sequence[tuple[str, int]]) -> list[Placement]:
        try:
            placements = placement.place(slots, job.ranks, job.map_by)
        except UsageError as error:
            self.result.fail("slots", error, [label for label, _ in slots])
            return []
        if idle := placement.idle(placements, job.map_by):
            self.result.record("idle", idle, [Finding(idle, f"-np {job.ranks} leaves it idle", placement.IDLE_FIX)])
        return placements

    def _examine(self, found: Sequence[Worker], key: KeyPair | None, whole: bool) -> None:
        result, job = self.result, self._asked.job if whole else replace(self._asked.job, ranks=None)
        if not (placements := self._lay_out(job, [(worker.label, worker.slots) for worker in found])):
            job = replace(job, ranks=None)
            placements = self._lay_out(job, [(worker.label, worker.slots) for worker in found])
        labels = [worker.label for worker in found]
        findings = quick.judge(execute.context_of(job, found, placements))
        for check in (name for name in quick.CHECKS if name not in job.skipped_checks):
            if check != "script" or job.script:
                result.record(check, labels, [each for each in findings if each.check == check])
        with result.trying("network", labels):
            chosen = execute.choose_network(job, found)
            result.record("network", labels, note=str(chosen.subnet))
            if self._thorough and len(found) > 1:
                deep.measure_links(result, [worker.connection for worker in found], chosen, job.network)
        if self._thorough and not any(map(result.is_refused, labels)):
            deep.allreduce(result, job, found, sum(len(each.ranks) for each in placements), key, self._asked.ssh)
