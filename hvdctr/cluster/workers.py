"""Starting and stopping workers."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from hvdctr import runtimes
from hvdctr.cluster import workerplan
from hvdctr.cluster.connection import Connection
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.folders import Copy
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.keys import KeyPair, Keys
from hvdctr.cluster.login import Login, Worker, log_in
from hvdctr.cluster.ssh import Ssh
from hvdctr.cluster.staging import Stager
from hvdctr.cluster.workerplan import Layout, WorkerOptions
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images.config import ImageConfig
from hvdctr.images.store import LocalImage
from hvdctr.node.keys import AUTHORIZED
from hvdctr.runtimes.spec import Node

# What a runtime or sshd says as it fails, and what that means.
_CAUSES = {
    workerplan.NO_SSHD: (
        "the image has no sshd",
        "add it: `hvdctr build ngc-tf2 --base IMAGE` installs OpenSSH on any Debian or Ubuntu image",
    ),
    "Address already in use": ("another program took the port just now", "try again, or choose another with --port"),
    "could not select device driver": (
        "Docker cannot hand out GPUs",
        "have the NVIDIA Container Toolkit installed there, or pass --gpus 0",
    ),
    "nvidia-container-cli": (
        "enroot cannot hand out GPUs",
        "have libnvidia-container-tools installed there, or pass --runtime bwrap or --gpus 0",
    ),
    "cd: ": ("the working folder does not exist in the container", "mount it with --mount, or change --workdir"),
}


@dataclass(frozen=True)
class Started:
    worker: Worker
    runtime: str
    fresh: bool  # False if it was running already
    connection: Connection  # to its host
    folder: str | None  # where the host has the user's folder, or a copy of it
    login: Login | None  # to the worker itself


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
    ) -> None:
        self._fleet, self._keys, self._options, self._tied, self._copied = fleet, keys, options, tied, copied
        self._stager = Stager(image) if image else None

    def start_all(self, hosts: Sequence[Host], port: int) -> list[Started]:
        """With port 0, each worker takes a free one."""
        return on_each(hosts, lambda host: self.start(host, port))

    def start(self, host: Host, port: int) -> Started:
        try:
            return self._start(self._fleet.to_host(host), host, port)
        except HvdctrError as error:
            error.host = error.host or host.label
            raise

    def _start(self, connection: Connection, host: Host, port: int) -> Started:
        options = self._options
        wanted = runtimes.AUTO_ORDER if options.runtime == "auto" else [options.runtime]
        survey = connection.call("facts.survey", runtimes=wanted, paths=options.host_paths)
        node = Node.from_facts(survey["node"])
        lacking = options.folder in survey["missing"]
        copy = self._copied.send(connection) if self._copied and lacking else None
        layout = workerplan.choose_layout(options, node, survey["missing"], copy)
        settings = workerplan.settings(options, node, layout, self._stager.digest if self._stager else "", self._keys)
        claim = connection.call("workers.claim", port=port, within=options.port_range)
        worker = Worker(host, claim["port"])
        keys = self._keys
        if claim["running"]:
            self._require_same(worker, claim["running"], settings)
        else:
            # A node that was only sent keys lacks the one that logs in. It tries a worker with one made for that.
            keys = keys if keys.identity else replace(keys, identity=KeyPair.generate())
            folder = f"{survey['run_folder']}/workers/{worker.port}"
            self._launch(connection, worker, node, layout, folder, keys, settings)
        login = self._try_login(connection, worker, keys) if keys.identity else None
        connection.call("workers.release", port=worker.port, authorized=self._keys.authorized, keep=not self._tied)
        return Started(
            worker, node.runtime, not claim["running"], connection, copy if lacking else options.folder, login
        )

    def _require_same(self, worker: Worker, running: dict[str, str], wanted: dict[str, str]) -> None:
        where = "" if worker.host.is_local else f" -H {worker.host.label}"
        fix = f"stop it with `hvdctr stop-worker{where} --port {worker.port}`, or choose another port"
        if differing := [name for name, value in wanted.items() if running.get(name, value) != value]:
            raise HvdctrError(f"the worker that runs on port {worker.port} differs in: {', '.join(differing)}", fix)

    def _launch(
        self,
        connection: Connection,
        worker: Worker,
        node: Node,
        layout: Layout,
        folder: str,
        keys: Keys,
        settings: dict[str, str],
    ) -> None:
        assert keys.identity
        root = self._stager.stage(connection, node) if self._stager else ""
        config = self._stager.image.info.config if self._stager else ImageConfig()
        key_files = keys.worker_files() | {AUTHORIZED: keys.identity.public}
        for unlimited in (True, False):
            plan = workerplan.plan(self._options, node, layout, folder, worker.port, root, config, unlimited)
            try:
                connection.call(
                    "workers.start",
                    port=worker.port,
                    command=asdict(plan.command),
                    files={**plan.files, **key_files},
                    settings=settings,
                    tree=root if node.runtime in ("enroot", "bwrap") else None,
                    mounts=[[mount.source, mount.target] for mount in layout.mounts],
                    tied=self._tied,
                    timeout=self._fleet.ssh.timeout,
                )
                return
            except HvdctrError as error:
                # A rootless or nested Docker daemon may not raise limits, and says so only when it is asked to.
                if not (unlimited and "error setting rlimit" in error.detail):
                    raise _explained(error) from None
                if node.rdma_devices:
                    fact = f"{worker.host.label}: Docker may not lift the memlock limit, which RDMA needs"
                    report.warn(fact, "have the daemon started with LimitMEMLOCK=infinity")

    def _try_login(self, connection: Connection, worker: Worker, keys: Keys) -> Login:
        try:
            return log_in(self._fleet, worker, replace(keys, chosen=False))
        except HvdctrError as error:
            said = connection.call("workers.log", port=worker.port)
            detail = "\n".join(filter(None, (error.detail, said)))
            raise HvdctrError(f"the worker's sshd is up, but {error.fact}", error.fix, detail=detail) from None


def _explained(error: HvdctrError) -> HvdctrError:
    for words, (fact, fix) in _CAUSES.items():
        if words in error.detail:
            return HvdctrError(fact, fix, detail=error.detail.replace(workerplan.NO_SSHD, "").strip())
    error.fix = error.fix or "see the runtime's words above; another --runtime may work"
    return error


def stop(hosts: Sequence[Host], port: int | None, ssh: Ssh) -> list[list[int]]:
    """Stop the workers on a port, or with None all of the user's. For each host, the ports that had one."""
    with Fleet(ssh) as fleet:
        return on_each(hosts, lambda host: fleet.to_host(host).call("workers.stop", port=port))
