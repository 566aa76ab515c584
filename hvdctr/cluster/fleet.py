"""Many hosts at once: bounded fan-out, failures grouped, and connections that all get closed."""

import contextlib
import os
import resource
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from hvdctr.cluster.hosts import MOST_HOSTS, Host
from hvdctr.cluster.transport import TRANSPORTS, connection, ssh
from hvdctr.cluster.transport.base import ConnectOptions, Transport
from hvdctr.cluster.transport.connection import Arguments, Connection, Direct, Operation, Unreachable
from hvdctr.core import report
from hvdctr.core.errors import HostErrors, HvdctrError
from hvdctr.core.parallel import run_all
from hvdctr.remote.common import folders, wire

FAN_OUT = 32
_FRESH_SECONDS = 10  # a login that has idled for longer, as during a build, may have been dropped
_OPEN_FILES = 5 * MOST_HOSTS  # up to two connections a host, of two descriptors each; a login starts with 1024

Item = TypeVar("Item")
Result = TypeVar("Result")


def on_each(
    items: Sequence[Item], work: Callable[[Item], Result], named: Callable[[Item], str] | None = None
) -> list[Result]:
    """Do the work for all hosts in parallel. Failures are raised together, so that one run shows them all."""

    def attempt(item: Item) -> Result | HvdctrError:
        try:
            return work(item)
        except HvdctrError as error:
            error.host = error.host or (named(item) if named else None)
            return error

    outcomes = run_all(attempt, items, FAN_OUT)
    if errors := [outcome for outcome in outcomes if isinstance(outcome, HvdctrError)]:
        raise HostErrors(errors)
    return [outcome for outcome in outcomes if not isinstance(outcome, HvdctrError)]


class Fleet:
    """Owns connections, for the length of a `with` block."""

    def __init__(self, options: ConnectOptions) -> None:
        self.options = options
        self._connections: list[Direct] = []
        self.cleanup = contextlib.ExitStack()  # for what must last as long as they do
        self._over = threading.Event()
        self._begun: dict[tuple[str, ...], Direct] = {}  # logins that are under way, by host and command

    def __enter__(self) -> "Fleet":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, _OPEN_FILES), hard), hard))
        if self.options.lease:
            threading.Thread(target=self._beat, args=(self.options.lease,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self.close_all()
        self.cleanup.close()

    def close_all(self) -> None:
        for each in self._connections:
            each.hang_up()
        deadline = time.monotonic() + connection.CLOSE_SECONDS
        for each in self._connections:
            each.close(deadline - time.monotonic())
        self._connections.clear()

    def _beat(self, lease: int) -> None:
        while not self._over.wait(wire.BEAT_SECONDS):
            for each in list(self._connections):
                each.beat(lease)

    def begin_logins(self, hosts: Sequence[Host]) -> None:
        """Let the first of these run while we do other work. `to_host` takes them up, and reports their errors."""
        for host in hosts[:FAN_OUT]:
            with contextlib.suppress(HvdctrError):
                argv = self.transport(host).command(host, self.options)
                self._begun[(host.label, *argv)] = self._spawn(host.label, argv)

    def _spawn(self, label: str, argv: Sequence[str]) -> Direct:
        spawned = Direct(label, argv, self.options.host_timeout)
        self._connections.append(spawned)
        return spawned

    def open(self, label: str, argv: Sequence[str]) -> Connection:
        opened = self._begun.pop((label, *argv), None)
        if opened and time.monotonic() > opened.heard + _FRESH_SECONDS:
            opened.close()
            opened = None
        opened = opened or self._spawn(label, argv)
        opened.start(self.options.timeout)
        if self.options.lease:
            opened.beat(self.options.lease)
        return opened

    @contextlib.contextmanager
    def on_trial(self, host: Host) -> Iterator[None]:
        """If the block fails, the connections to this host end, and with them all that was set up there."""
        try:
            yield
        except HvdctrError:
            self.drop(host.label)
            raise

    def drop(self, label: str) -> None:
        for each in [each for each in self._connections if each.host == label]:
            each.close()
            self._connections.remove(each)

    def cut(self, label: str | None = None) -> None:
        """Break all connections, or a host's, at once. Another thread that waits on one gets an error."""
        for each in list(self._connections):
            if label in (None, each.host):
                each.cut()

    def leave_open(self, opened: Connection) -> None:
        """Let a connection outlive this process, until its agent exits."""
        self._connections.pop(next(at for at, each in enumerate(self._connections) if each is opened)).leave_open()

    def transport(self, host: Host) -> Transport:
        return next(each for each in TRANSPORTS.values() if each.reaches(host, self.options))

    def patience_on(self, host: Host) -> float:
        """For how long our processes there should outlive a SIGTERM, since the ranks get one at the same moment."""
        return self.options.grace + connection.CLOSE_SECONDS if self.transport(host).ends_all_it_started else 0

    def to_host(self, host: Host) -> Connection:
        """Connect to an agent on the host itself, outside any container."""
        transport = self.transport(host)
        try:
            opened = self._log_in(host, transport)
        except Unreachable as failure:
            raise transport.explain(host, failure.detail) from None
        if home := os.environ.get(folders.HOME_VARIABLE):
            opened.call(folders.adopt_home, os.path.abspath(home))
        return opened

    def _log_in(self, host: Host, transport: Transport) -> Connection:
        try:
            return self.open(host.label, transport.command(host, self.options))
        except Unreachable as failure:
            if not self.options.own_logins or ssh.failure_kind(failure.detail) != "denied":
                raise
        opened = self.open(host.label, transport.command(host, replace(self.options, own_logins=False)))
        fact = f"{host.label}: it lets us in only over your shared ssh connection, and the job ends if that does"
        report.warn(fact, "have that outlive your login, with `ControlPersist yes` in ~/.ssh/config")
        return opened


def call_on_each(
    hosts: Sequence[Host],
    ssh_config: Path | None,
    operation: Operation[Arguments, Result],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> dict[str, Result]:
    """Connect to the hosts for just one operation. Returns each one's result, by its label."""
    with Fleet(ConnectOptions(ssh_config)) as fleet:
        return dict(on_each(hosts, lambda host: (host.label, fleet.to_host(host).call(operation, *args, **kwargs))))
