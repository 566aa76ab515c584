"""An attempt: carrying a Plan out on its workers."""

import base64
import contextlib
import functools
import math
import posixpath
import re
import secrets
import shlex
import socket
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import BinaryIO

from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.keys import KeyPair
from hvdctr.cluster.network import peers_of
from hvdctr.core import report, signals
from hvdctr.core.errors import HvdctrError
from hvdctr.launch import bundle, planning
from hvdctr.launch.elastic.membership import Membership, Participant
from hvdctr.launch.inside.running import Announced
from hvdctr.launch.launchers import LAUNCHERS, rsh
from hvdctr.launch.monitor.hosts import Watch
from hvdctr.launch.placement import Placement
from hvdctr.launch.plan import HostPlan, Plan
from hvdctr.launch.workers import Worker
from hvdctr.remote.common import etc_hosts
from hvdctr.remote.common.network import Endpoint
from hvdctr.remote.job import liveness, runner
from hvdctr.remote.monitor import stalls
from hvdctr.remote.monitor.job import Monitor, Settings
from hvdctr.remote.monitor.printer import Printer
from hvdctr.remote.monitor.restarts import Symptom
from hvdctr.workloads.notes import Note

Streams = Mapping[str, BinaryIO]  # where the ranks' stdout and stderr go
Reach = Callable[[Host], AbstractContextManager[Worker]]
_ALIAS = re.compile(rsh.ALIAS.encode() + rb"\d+")
_NOISE = re.compile(
    rb"(?m)^.*Warning: setpgid\(\d+,\d+\) failed in parent.*\n"  # a harmless race within mpirun
    # On a routed network each host lacks the others' subnets.
    rb"|^-+\nWARNING: An invalid value was given for (?:.*\n){1,8}.*Did not find interface matching this subnet\n-+\n"
    rb"|^.* more process(?:es)? ha\w+ sent help message \S+ / invalid if_inexclude\n(?:.*to see all help.*\n)?"
)


@dataclass(frozen=True)
class Running:
    """A job that has just started."""

    placements: Sequence[Placement]
    ports: Sequence[int | None]  # of their workers
    digest: str | None
    tensorboard: str | None
    commit: str | None = None
    connect: Callable[[], socket.socket] = socket.socket  # to its controller, for an inside.client.Client


@dataclass(frozen=True)
class Result:
    plan: Plan
    error: HvdctrError | None  # the first cause of its failure, with the job's exit status
    notes: Sequence[Note] = ()  # what one of our workloads has found
    troubled_at: float = math.inf  # when its failure began, by the monotonic clock
    lost_hosts: Collection[str] = ()
    symptom: Symptom | None = None
    outlived_lease: bool = False  # hosts were given up that no other had lost


def attempt(
    plan: Plan,
    workers: Sequence[Worker],
    key: KeyPair | None,
    streams: Streams | None = None,
    started: Callable[[Running], None] = lambda _: None,
    reach: Reach | None = None,
    announced: Announced | None = None,
) -> Result:
    """Run the job once, to its end. The connections to the workers end with it.

    The primary logs in to the others with `key`. An elastic job calls `reach` for each host that joins it.
    """
    try:
        return _Attempt(plan, workers[: len(plan.hosts)], reach, announced or Announced()).run(key, streams, started)
    except signals.Stopped:
        raise
    except HvdctrError as error:
        return Result(plan, error)
    finally:
        for each in workers:
            with contextlib.suppress(HvdctrError):
                each.connection.hang_up()


class _Attempt:
    def __init__(self, plan: Plan, workers: Sequence[Worker], reach: Reach | None, announced: Announced) -> None:
        self._switchboard, self._announced = announced.switchboard, announced
        self._plan, self._job, self._workers, self._reach = plan, plan.job, workers, reach
        self._needs = LAUNCHERS[plan.job.launcher].needs(plan.job)
        self._listening = self._listen_for_peers()
        self._labels: dict[bytes, bytes] = {}  # by the alias under which the launcher knows each host
        self._look_every = stalls.look_seconds(plan.job.stall_timeout, plan.job.progress_timeout)

    @functools.cached_property
    def _workloads(self) -> str:
        return base64.b64encode(bundle.content(self._job.audit)).decode()

    def run(self, key: KeyPair | None, streams: Streams | None, started: Callable[[Running], None]) -> Result:
        job, plan, workers = self._job, self._plan, self._workers
        participants = on_each(range(len(workers)), lambda at: self._prepare(workers[at], plan.hosts[at], at))
        starts = {index: each.start for index, each in enumerate(plan.hosts) if each.start}
        if job.verbose:
            for index, start in starts.items():
                report.note(f"{workers[index].label}: {shlex.join(start.argv)}")
        placements = [host.placement for host in plan.topology.hosts]
        url = self._start_tensorboard() if job.tensorboard else None
        digest = workers[0].facts.variables.get("HVDCTR_IMAGE")
        started(Running(placements, [each.port for each in workers], digest, url, connect=self._switchboard.connect))

        streams = streams or {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
        planned = {number: each.host for each in placements for number in each.ranks}
        settings = Settings(len(planned), job.launcher, job.verbose, bool(job.elastic), job.audit, job.stall_timeout)
        settings = settings._replace(
            on_gpus=plan.topology.on_gpus,
            progress_timeout=job.progress_timeout,
            stdin=job.stdin,
            launcher_recovers=job.launcher_recovers,
        )
        printer = Printer(streams, self._with_real_names, job.timestamps, job.output_folder, job.attempt > 1)
        monitor = Monitor(settings, printer, planned, self._switchboard, self._announced.hang_file)
        if job.forwards_input:
            from hvdctr.launch.inside.client import feed_rank_0

            feed_rank_0(self._switchboard.connect())
        if self._needs.ssh:
            logins = self._login_files([each.peer for each in participants]) | {"key": key.private if key else ""}
            starts[0] = starts[0]._replace(files={**starts[0].files, **logins})
        for index in reversed(range(len(workers))):  # the primary last, since it logs in to the others
            workers[index].connection.begin(runner.run, starts.get(index))

        membership = Membership(job.elastic, participants, self._join, self._elastic_files) if job.elastic else None
        # An elastic job may wait for hosts.
        patience = math.inf if job.elastic else job.connect.timeout * self._needs.start_timeouts + len(workers) / 10
        with membership.following() if membership else contextlib.nullcontext():
            watch = Watch(participants, starts.keys(), monitor, membership, job.connect, self._announced.stop_asked)
            error = watch.run(patience + self._look_every)
        troubled_at, symptom = min(monitor.troubled_at, watch.troubled_at), monitor.symptom(error) if error else None
        return Result(plan, error, monitor.notes, troubled_at, watch.lost_hosts, symptom, watch.outlived_lease)

    def _prepare(self, worker: Worker, planned: HostPlan, index: int) -> Participant:
        address, slots = planned.host.address, planned.host.placement.slots
        # JAX's Gloo takes no interface.
        if self._needs.own_name_on_network or "jax.distributed" in self._plan.topology.uses:
            worker.connection.call(etc_hosts.point_at, address, must=self._job.gloo)
        command = worker.connection.call(
            runner.prepare,
            in_place=worker.port is None,
            slots=slots,
            script=planned.rank_script,
            daemon=self._needs.open_mpi,
            workloads=self._workloads if planned.needs_workloads else "",
            conduct=runner.Conduct(
                position=index,
                look_every=self._look_every,
                terminal=self._job.terminal,
                stdin=self._job.stdin,
                grace=self._job.connect.grace,
                launcher_recovers=self._job.launcher_recovers,
                replaceable=self._job.attempt <= self._job.max_restarts,
                patience=worker.patience,
            ),
        )
        self._watch_peers(worker, index)
        peer = rsh.Peer(index, address, worker.port or 0, worker.facts.user, worker.host_keys, command)
        self._labels[rsh.alias(index).encode()] = worker.label.encode()
        return Participant(worker, peer, slots)

    def _listen_for_peers(self) -> list[liveness.Peer]:
        """The pairs on which the network was tried watch each other; in an elastic job, each host and the primary."""
        job, topology, token = self._job, self._plan.topology, secrets.token_hex(16)

        def listen(index: int) -> liveness.Peer:
            worker = self._workers[index]
            port = worker.connection.call(
                liveness.receive_peers, token, job.network.port_range, job.connect.host_timeout, vital=not job.elastic
            )
            return liveness.Peer(index, worker.label, Endpoint(topology.hosts[index].address, port, token))

        listeners = 1 if job.elastic else len(self._workers) - 1
        return on_each(range(listeners), listen)

    def _watch_peers(self, worker: Worker, index: int) -> None:
        """Connect a worker to those of its peers that come before it."""
        wanted = [0] if self._job.elastic else peers_of(index, len(self._workers))
        try:
            if peers := [self._listening[other] for other in wanted if other < min(index, len(self._listening))]:
                worker.connection.call(liveness.join, peers, index, self._job.connect.host_timeout)
        except HvdctrError as error:
            if self._job.network.tried:
                raise
            report.warn(f"{error}, so its loss may go unnoticed", error.fix)

    def _join(self, host: Host, index: int) -> Participant:
        assert self._reach
        with self._reach(host) as worker:
            joined = self._prepare(worker, planning.for_newcomer(self._plan, self._workers[0], worker), index)
        worker.connection.begin(runner.run, start=None)
        return joined

    def _login_files(self, peers: Sequence[rsh.Peer]) -> dict[str, str]:
        give_up_after = self._job.connect.host_timeout if self._job.elastic else None
        return rsh.files(peers, self._workers[0].facts.programs["ssh"], give_up_after)

    def _elastic_files(self, peers: Sequence[rsh.Peer], slots: dict[int, int]) -> dict[str, str]:
        return {**self._login_files(peers), **LAUNCHERS[self._job.launcher].host_files(slots)}

    def _with_real_names(self, text: bytes) -> bytes:
        return _ALIAS.sub(lambda found: self._labels.get(found[0], found[0]), _NOISE.sub(b"", text))

    def _start_tensorboard(self) -> str:
        """Start it on the primary, and return its URL. It has no login, so the URL holds a secret."""
        job, primary, host = self._job, self._workers[0], self._plan.topology.hosts[0]
        logdir, path = posixpath.join(host.workdir, job.logdir), f"/{secrets.token_hex(16)}"
        port = primary.connection.call(runner.start_tensorboard, logdir, path, job.network.port_range)
        name = primary.facts.name if primary.host.is_local else primary.host.name
        url = f"http://{name if IPv4Address(host.address).is_loopback else host.address}:{port}{path}/"
        report.note(f"TensorBoard is starting at {url}")
        return url
