"""Starting workers."""

import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hvdctr import runtimes
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.keys import KeyPair, Keys
from hvdctr.cluster.staging import Stager, Target, form_for
from hvdctr.cluster.sync import JobFiles, OnHost
from hvdctr.cluster.transport.connection import Connection
from hvdctr.cluster.transport.relayed import Relayed
from hvdctr.cluster.workers import image_workdir, scripts, workerplan
from hvdctr.cluster.workers.added import Packages
from hvdctr.cluster.workers.login import Login, WorkerAddress, log_in
from hvdctr.cluster.workers.options import WorkerOptions
from hvdctr.cluster.workers.workerplan import DOWNLOADS, Contents, Layout
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images.config import ImageConfig
from hvdctr.images.software import has_mpirun, missing_ssh_programs
from hvdctr.images.startup import Startup, survey
from hvdctr.images.store import LocalImage
from hvdctr.remote.common.containers import TREE
from hvdctr.remote.common.files import is_within
from hvdctr.remote.host import machine, mountpoints, openssh, results, workers
from hvdctr.remote.host.images import Form
from hvdctr.remote.host.jobfolder import HOME, WORK, WORKDIR
from hvdctr.remote.host.keys import AUTHORIZED
from hvdctr.remote.squashfs.reader import Image
from hvdctr.runtimes.base import ContainerSpec

# What a worker says as it fails under any runtime, what that means, and the fix.
_FAILURES = {
    scripts.NO_SSHD: (
        "the container has no sshd",
        "install openssh-server in it, or run start-worker --image on its host, which lends the host's",
    ),
    "Address already in use": ("another program took the port just now", "try again, or choose another with --port"),
    "cd: ": ("the working folder does not exist in the container", "mount it with --mount, or change --workdir"),
}
_FAILURES_ON_HOST = _FAILURES | {
    scripts.NO_SSHD: ("it has no sshd program, which MPI needs", "have openssh-server installed; it need not run"),
    "cd: ": ("it lacks the working folder", "make it there, or change --workdir"),
}


@dataclass
class Started:
    worker: WorkerAddress
    runtime: str
    fresh: bool  # False if it was running already
    connection: Connection  # to its host
    has_folder: bool  # the host has the user's folder, or a copy of it
    files: OnHost | None
    login: Login | None  # to the worker itself
    copy: str | None = None  # where it sees the copy of the user's folder, if not at that folder's own path

    def host_agent(self) -> Connection:
        """The connection to the host, once it no longer carries the worker's."""
        if self.login:
            self.login.connection.close()
        return self.connection


@dataclass(frozen=True)
class _Surveyed:
    host: Host
    connection: Connection
    found: machine.Survey
    layout: Layout
    has_folder: bool
    files: OnHost | None
    settings: dict[str, str]
    target: Target | None
    packages: Target | None
    lent: openssh.LentSsh | None


class Starter:
    """Starts the same worker on several hosts. `tied` workers end when the fleet's connections do."""

    def __init__(
        self,
        fleet: Fleet,
        image: LocalImage | None,
        keys: Keys,
        options: WorkerOptions,
        tied: bool,
        files: JobFiles | None = None,
        packages: Packages | None = None,
    ) -> None:
        self._fleet, self._keys, self._options, self._tied, self._files = fleet, keys, options, tied, files
        self._stager = Stager(image, options.network, options.cache_limit) if image else None
        self._packages = packages and Stager(packages.image, options.network, options.cache_limit, packages.image.name)
        self._added = packages
        self._is_alone = True  # then nothing connects to the worker
        self._to_lend: list[str] = []
        self._has_mpirun, self._startup = False, Startup()
        if image:
            with Image(str(image.path)) as opened:
                self._to_lend = missing_ssh_programs(opened, image.info.config)
                self._has_mpirun = has_mpirun(opened, image.info.config)
                self._startup = survey(opened, image.info.config)
            _say_what_differs(image.info.config, self._startup)

    def start_all(self, hosts: Sequence[Host], port: int) -> list[Started]:
        """Start a worker on each host; with port 0, on any free one. No image is sent until all hosts pass."""
        self._is_alone = self._is_alone and len(hosts) == 1 and self._options.for_one_job
        surveyed = on_each(hosts, lambda host: self._survey(host, port), named=lambda host: host.label)
        if self._stager:
            self._stager.spread([each.target for each in surveyed if each.target], self._options.for_one_job)
        if self._packages:
            self._packages.spread([each.packages for each in surveyed if each.packages], need_network=False)
        return on_each(surveyed, lambda each: self._start(each, port), named=lambda each: each.host.label)

    def leave_running(self, started: Sequence[Started]) -> None:
        """Keep the Slurm steps in which these workers were started, each for as long as its worker runs."""
        for each in started:
            if each.fresh and self._fleet.transport(each.worker.host).ends_all_it_started:
                each.connection.begin(workers.exit_after, each.worker.port)
                self._fleet.leave_open(each.connection)

    def _survey(self, host: Host, port: int) -> _Surveyed:
        options, connection = self._options, self._fleet.to_host(host)
        probes = runtimes.probes(options.runtime, gpus=options.gpu_count != 0, network=not self._is_alone)
        found = connection.call(machine.survey, probes, options.host_paths)
        node, has_folder, files = found.node, options.folder not in found.missing, None
        form = form_for(node, options.writable or self._startup.has_closed_files)
        target = self._stager.look(connection, node, form) if self._stager else None
        packages = self._packages.look(connection, node, Form(TREE)) if self._packages else None
        if self._files:  # only now that the image is held, since copies make room for themselves
            files = self._files.put_on(host, connection, has_folder)
        layout = workerplan.choose_layout(
            options, node, found.missing, files.path(WORK) if files and files.has_copy else None
        )
        if files and options.environment:  # what is written in the job's own folder is kept
            layout = replace(layout, workdir=layout.workdir or files.path(HOME))
        elif self._files and files:
            code = self._files.code.place if self._files.code else None
            layout, points = workerplan.with_job_folder(layout, files.place.path, code)
            if points:
                connection.call(mountpoints.make, points)
        digests = " ".join(each.digest for each in (self._stager, self._packages) if each)
        settings = workerplan.settings(options, node, layout, digests, self._keys)
        if port and (running := connection.call(workers.look, port)):
            self._require_same(WorkerAddress(host, port), running, settings)
        lent = self._lend(connection) if self._to_lend else None
        has_folder = has_folder or bool(files and files.has_copy)
        return _Surveyed(host, connection, found, layout, has_folder, files, settings, target, packages, lent)

    def _lend(self, connection: Connection) -> openssh.LentSsh | None:
        """Where it is in doubt whether the launcher logs in, a host that has no OpenSSH is given its chance."""
        needed = self._options.needs_sshd
        try:
            return None if needed is False else connection.call(openssh.lend, self._to_lend)
        except HvdctrError:
            if needed or self._has_mpirun:
                raise
            return None

    def _start(self, place: _Surveyed, port: int) -> Started:
        connection, keys, contents = place.connection, self._keys, Contents()
        if self._stager and place.target:
            info, root = self._stager.image.info, self._stager.install(place.target)
            digest = info.digest or f"sha256:{self._stager.digest}"
            env, workdir, owned = info.config.environment, info.config.workdir, place.target.form.owned
            contents = Contents(root, digest, env, workdir, place.lent, self._startup, owned)
        if self._added and self._packages and place.packages:
            contents = replace(contents, packages=self._added.mounts(self._packages.install(place.packages)))
        if place.files and self._stager:
            contents = replace(contents, downloads=connection.call(results.downloads, self._startup.downloads))
        claimed = connection.call(workers.claim, port, self._options.network.port_range)
        worker = WorkerAddress(place.host, claimed.number)
        if claimed.running:
            self._require_same(worker, claimed.running, place.settings)
        else:
            # A host that was only sent keys lacks the one that logs in. It tries a worker with one made for that.
            keys = keys if keys.identity else replace(keys, identity=KeyPair.generate())
            self._launch(place, worker.port, contents, keys)
        if place.files:
            connection.begin(results.begin, place.files.watched).result()
        relayed = self._options.for_one_job
        login = self._try_login(connection, worker, keys) if keys.identity and not relayed else None
        connection.call(workers.release, worker.port, self._keys.authorized, keep=not self._tied)
        started = Started(
            worker, place.found.node.runtime, not claimed.running, connection, place.has_folder, place.files, login
        )
        if self._options.environment and place.files and place.files.has_copy:
            started.copy = place.files.path(WORK)
        if relayed:
            self.renew_agent(started)
        return started

    def renew_agent(self, started: Started) -> None:
        """Start an agent in a worker that is for one job. Each attempt has its own."""
        assert self._keys.host
        relayed = Relayed(started.host_agent(), started.worker.port, self._fleet.options)
        started.login = Login(relayed, (self._keys.host.bare_public,), self._fleet.patience_on(started.worker.host))

    def _require_same(self, worker: WorkerAddress, running: dict[str, str], wanted: dict[str, str]) -> None:
        where = "" if worker.host.is_local else f" -H {worker.host.label}"
        fix = f"stop it with `hvdctr stop-worker{where} --port {worker.port}`, or choose another port"
        if differing := [name for name, value in wanted.items() if running.get(name, value) != value]:
            raise HvdctrError(f"the worker that runs on port {worker.port} differs in: {', '.join(differing)}", fix)

    def _launch(self, place: _Surveyed, port: int, contents: Contents, keys: Keys) -> None:
        assert keys.identity
        node, layout, timeout = place.found.node, place.layout, self._fleet.options.timeout
        runtime, deadline = runtimes.RUNTIMES[node.runtime], time.monotonic() + timeout
        folder = f"{place.found.run_folder}/workers/{port}"
        contents = replace(contents, workdir_copy=self._copy_workdir(place, folder))
        spec, files = workerplan.plan(self._options, node, layout, folder, port, contents)
        files |= keys.worker_files() | {AUTHORIZED: keys.identity.public}
        tree = contents.root if runtime.image_form == TREE else None
        mounts = [(mount.source, mount.target) for mount in (*layout.mounts, *contents.packages)]
        mounts += [(contents.workdir_copy, contents.workdir)] if contents.workdir_copy else []
        while True:
            try:
                command = runtime.command(spec, node)
                place.connection.call(
                    workers.start,
                    port,
                    command,
                    files,
                    place.settings,
                    tree,
                    mounts,
                    spec.root != contents.root,
                    self._tied,
                    timeout,
                    self._fleet.patience_on(place.host) if self._tied else 0,
                )
                break
            except HvdctrError as error:
                again = runtime.retry(spec, error.detail) or _without_kept_home(place, spec, error.detail)
                if again is None or (again == spec and time.monotonic() > deadline):
                    ours = _FAILURES_ON_HOST if self._options.environment else _FAILURES
                    raise _explained(error, {**runtime.failures, **ours}) from None
                spec = again
                if not place.files:  # the copy was in the worker's folder, which has gone
                    self._copy_workdir(place, folder)
        if not spec.unlimited_memlock and node.rdma_devices and not self._options.for_one_job:  # whose checks say so
            fact = f"{place.host.label}: Docker may not lift the memlock limit, which RDMA needs"
            report.warn(
                fact, "have the daemon started with LimitMEMLOCK=infinity; a launch with --tcp does without RDMA"
            )

    def _copy_workdir(self, place: _Surveyed, folder: str) -> str | None:
        """Returns where on the host the copy of the image's working folder is, if there is one."""
        target = f"{place.files.path(HOME) if place.files else f'{folder}/shared/home'}/{WORKDIR}"
        image, writable = self._stager and self._stager.image, self._options.writable
        return target if image and image_workdir.copy(image, place.layout, place.connection, target, writable) else None

    def _try_login(self, connection: Connection, worker: WorkerAddress, keys: Keys) -> Login:
        try:
            return log_in(self._fleet, worker, replace(keys, chosen=False))
        except HvdctrError as error:
            said = connection.call(workers.log, worker.port)
            detail = "\n".join(filter(None, (error.detail, said)))
            raise HvdctrError(f"the worker's sshd is up, but {error.fact}", error.fix, detail=detail) from None


def _say_what_differs(config: ImageConfig, startup: Startup) -> None:
    """Tell the user how the worker differs from `docker run IMAGE`."""
    if startup.skipped:
        entrypoint = report.printable(shlex.join(startup.skipped))
        fact = f"the image's entrypoint is not run, since it seems to be a program of its own: {entrypoint}"
        report.note(f"{fact}; if it only sets things up, put it before your command")
    if linked := [f"~/{report.printable(name)}" for name in startup.home_links if not name.startswith(".")]:
        report.note(f"these lead into the image, so nothing can be saved there: {', '.join(linked[:8])}")
    if config.user.partition(":")[0] not in ("", "0", "root") or "HOME" in config.env:
        user, home = (report.printable(each) for each in (config.user or "root", startup.home))
        report.note(f"ranks run as you and not as {user}, and their HOME is not {home}, but has its files")


def _without_kept_home(place: _Surveyed, spec: ContainerSpec, said: str) -> ContainerSpec | None:
    """The container without the lasting downloads, or with a temporary ~, if the runtime could not mount ours.

    Docker cannot from a home on NFS with root_squash. Returns None if it has failed for another reason.
    """
    home = place.files and place.files.path(HOME)
    if downloads := next((each for each in spec.mounts if each.target == DOWNLOADS and each.source in said), None):
        return replace(spec, mounts=tuple(each for each in spec.mounts if each != downloads))
    mounts = tuple(each for each in spec.mounts if not (home and is_within(each.source, home)))
    if not home or home not in said or mounts == spec.mounts:
        return None
    fact = f"{place.host.label}: {place.found.node.runtime} cannot mount {home}, so files under ~ cannot be collected"
    report.warn(fact, "write results to the working folder, or set HVDCTR_HOME to a folder on a local disk")
    return replace(spec, mounts=mounts)


def _explained(error: HvdctrError, failures: Mapping[str, tuple[str, str]]) -> HvdctrError:
    for words, (fact, fix) in failures.items():
        if words in error.detail:
            return HvdctrError(fact, fix, detail=error.detail.replace(scripts.NO_SSHD, "").strip())
    error.fix = error.fix or "see the runtime's words above; another --runtime may work"
    return error
