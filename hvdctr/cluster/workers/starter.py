"""Starting and stopping workers."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.keys import KeyPair, Keys
from hvdctr.cluster.staging import Stager, Target, survey
from hvdctr.cluster.sync import Copy
from hvdctr.cluster.transport.connection import Connection
from hvdctr.cluster.transport.relayed import Relayed
from hvdctr.cluster.transport.ssh import ConnectOptions
from hvdctr.cluster.workers import workerplan
from hvdctr.cluster.workers.login import Login, WorkerAddress, log_in
from hvdctr.cluster.workers.workerplan import Contents, Layout, LentSsh, WorkerOptions
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images.store import LocalImage
from hvdctr.remote.host.keys import AUTHORIZED
from hvdctr.runtimes.base import Node

_TREE_LOCKED = "Could not acquire rootfs lock"
# What a runtime or sshd says as it fails, and what that means.
_CAUSES = {
    workerplan.NO_SSHD: (
        "the container has no sshd",
        "install openssh-server in it, or run start-worker --image on its host, which lends the host's",
    ),
    "Address already in use": ("another program took the port just now", "try again, or choose another with --port"),
    "could not select device driver": (
        "Docker cannot hand out GPUs",
        "have the NVIDIA Container Toolkit installed there, or pass --gpus 0",
    ),
    "requirement error": (
        "its NVIDIA driver is too old for the image",
        "have it upgraded, or use an older image; --env NVIDIA_DISABLE_REQUIRE=1 tries regardless",
    ),
    "nvidia-container-cli: ": ("NVIDIA's hook has failed", "see its words above, and whether nvidia-smi works there"),
    "Command not found: nvidia-container-cli": (
        "enroot cannot hand out GPUs",
        "have libnvidia-container-tools installed there, or pass --runtime bwrap or --gpus 0",
    ),
    _TREE_LOCKED: (
        "enroot cannot lock the image's folder: too many hosts share it, or its file system has no locks",
        "set HVDCTR_HOME to a folder on the hosts' own disks, or raise --start-timeout",
    ),
    "cd: ": ("the working folder does not exist in the container", "mount it with --mount, or change --workdir"),
}


@dataclass(frozen=True)
class Started:
    worker: WorkerAddress
    runtime: str
    fresh: bool  # False if it was running already
    connection: Connection  # to its host
    folder: str | None  # where the host has the user's folder, or a copy of it
    login: Login | None  # to the worker itself

    def host_agent(self) -> Connection:
        """The connection to the host, once it no longer carries the worker's."""
        if self.login:
            self.login.connection.close()
        return self.connection


@dataclass(frozen=True)
class _Surveyed:
    host: Host
    connection: Connection
    node: Node
    run_folder: str
    layout: Layout
    folder: str | None
    settings: dict[str, str]
    target: Target | None
    lent: LentSsh | None


class Starter:
    """Starts workers that are alike. Tied ones end with the fleet's connections, however those end."""

    def __init__(
        self,
        fleet: Fleet,
        image: LocalImage | None,
        keys: Keys,
        options: WorkerOptions,
        tied: bool,
        copied: Copy | None = None,
        code: Copy | None = None,
    ) -> None:
        self._fleet, self._keys, self._options, self._tied, self._copied = fleet, keys, options, tied, copied
        self._code = code
        self._stager = Stager(image, options.network) if image else None
        self._to_lend = self._stager.missing_ssh_programs if self._stager else []

    def start_all(self, hosts: Sequence[Host], port: int) -> list[Started]:
        """With port 0, each worker takes a free one. No image is sent until all hosts have proved fit."""
        surveyed = on_each(hosts, lambda host: self._survey(host, port), named=lambda host: host.label)
        if self._stager:
            self._stager.spread([each.target for each in surveyed if each.target], self._options.for_one_job)
        return on_each(surveyed, lambda each: self._start(each, port), named=lambda each: each.host.label)

    def _survey(self, host: Host, port: int) -> _Surveyed:
        options, connection = self._options, self._fleet.to_host(host)
        node, found = survey(connection, options.runtime, options.host_paths)
        lacking = options.folder in found["missing"]
        copy = self._copied.send(connection) if self._copied and lacking else None
        if self._code and lacking and not copy:
            copy = connection.call("host.transfer.receive_folder", entries=[])
        layout = workerplan.choose_layout(options, node, found["missing"], copy)
        if self._code:
            layout, point = workerplan.with_code(layout, self._code.send(connection), self._code.place)
            if point:
                connection.call("host.mountpoints.make", path=point)
        settings = workerplan.settings(options, node, layout, self._stager.digest if self._stager else "", self._keys)
        if port and (running := connection.call("host.workers.look", port=port)):
            self._require_same(WorkerAddress(host, port), running, settings)
        target = self._stager.look(connection, node) if self._stager else None
        lent = LentSsh(**connection.call("host.openssh.lend", names=self._to_lend)) if self._to_lend else None
        folder = copy if lacking else options.folder
        return _Surveyed(host, connection, node, found["run_folder"], layout, folder, settings, target, lent)

    def _start(self, place: _Surveyed, port: int) -> Started:
        connection, keys, contents = place.connection, self._keys, Contents()
        if self._stager and place.target:
            info = self._stager.image.info
            root = self._stager.install(place.target)
            contents = Contents(root, info.config, place.lent, info.digest or f"sha256:{self._stager.digest}")
        claim = connection.call("host.workers.claim", port=port, within=self._options.network.port_range)
        worker = WorkerAddress(place.host, claim["port"])
        if claim["running"]:
            self._require_same(worker, claim["running"], place.settings)
        else:
            # A node that was only sent keys lacks the one that logs in. It tries a worker with one made for that.
            keys = keys if keys.identity else replace(keys, identity=KeyPair.generate())
            self._launch(place, worker, contents, keys)
        relayed = self._options.for_one_job
        login = self._try_login(connection, worker, keys) if keys.identity and not relayed else None
        connection.call("host.workers.release", port=worker.port, authorized=self._keys.authorized, keep=not self._tied)
        if relayed and keys.host:
            login = Login(Relayed(connection, worker.port, self._fleet.ssh.timeout), (keys.host.bare_public,))
        return Started(worker, place.node.runtime, not claim["running"], connection, place.folder, login)

    def _require_same(self, worker: WorkerAddress, running: dict[str, str], wanted: dict[str, str]) -> None:
        where = "" if worker.host.is_local else f" -H {worker.host.label}"
        fix = f"stop it with `hvdctr stop-worker{where} --port {worker.port}`, or choose another port"
        if differing := [name for name, value in wanted.items() if running.get(name, value) != value]:
            raise HvdctrError(f"the worker that runs on port {worker.port} differs in: {', '.join(differing)}", fix)

    def _launch(self, place: _Surveyed, worker: WorkerAddress, contents: Contents, keys: Keys) -> None:
        assert keys.identity
        node, layout, folder = place.node, place.layout, f"{place.run_folder}/workers/{worker.port}"
        key_files = keys.worker_files() | {AUTHORIZED: keys.identity.public}
        unlimited, by_runtime, deadline = True, False, time.monotonic() + self._fleet.ssh.timeout
        while True:
            plan = workerplan.plan(self._options, node, layout, folder, worker.port, contents, unlimited, by_runtime)
            try:
                place.connection.call(
                    "host.workers.start",
                    port=worker.port,
                    command=asdict(plan.command),
                    files={**plan.files, **key_files},
                    settings=place.settings,
                    tree=contents.root if node.runtime in ("enroot", "bwrap") else None,
                    mounts=[[mount.source, mount.target] for mount in layout.mounts],
                    tied=self._tied,
                    timeout=self._fleet.ssh.timeout,
                )
                return
            except HvdctrError as error:
                if _TREE_LOCKED in error.detail and time.monotonic() < deadline:
                    continue  # hosts that share a tree start it in turn, and enroot waits only 30 s for its own
                if not by_runtime and "--runtime=nvidia" in error.detail:
                    by_runtime = True
                    continue
                # A rootless or nested Docker daemon may not raise limits, and says so only when it is asked to.
                if not (unlimited and "error setting rlimit" in error.detail):
                    raise _explained(error) from None
                unlimited = False
                if node.rdma_devices and not self._options.for_one_job:  # whose checks say so
                    fact = f"{worker.host.label}: Docker may not lift the memlock limit, which RDMA needs"
                    report.warn(fact, "have the daemon started with LimitMEMLOCK=infinity")

    def _try_login(self, connection: Connection, worker: WorkerAddress, keys: Keys) -> Login:
        try:
            return log_in(self._fleet, worker, replace(keys, chosen=False))
        except HvdctrError as error:
            said = connection.call("host.workers.log", port=worker.port)
            detail = "\n".join(filter(None, (error.detail, said)))
            raise HvdctrError(f"the worker's sshd is up, but {error.fact}", error.fix, detail=detail) from None


def _explained(error: HvdctrError) -> HvdctrError:
    for words, (fact, fix) in _CAUSES.items():
        if words in error.detail:
            return HvdctrError(fact, fix, detail=error.detail.replace(workerplan.NO_SSHD, "").strip())
    error.fix = error.fix or "see the runtime's words above; another --runtime may work"
    return error


def stop(hosts: Sequence[Host], port: int | None, ssh: ConnectOptions) -> list[list[int]]:
    """Stop the workers on a port, or with None all of the user's. For each host, the ports that had one."""
    with Fleet(ssh) as fleet:
        return on_each(hosts, lambda host: fleet.to_host(host).call("host.workers.stop", port=port))
