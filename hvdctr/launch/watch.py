"""Following a running job to its end."""

import contextlib
import selectors
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from hvdctr.cluster.connection import Connection
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch.output import HOLD_SECONDS, Printer
from hvdctr.launch.roster import Roster
from hvdctr.launch.sites import Site

_WIND_DOWN_SECONDS = 15.0  # for a silent worker, once the job is over


def watch(sites: Sequence[Site], printer: Printer, roster: Roster | None) -> int:
    """Print the agents' output until the job has ended everywhere. Returns its status; the primary is first."""
    with selectors.DefaultSelector() as selector:
        return _Watch(selector, sites, printer, roster).run()


class _Watch:
    def __init__(
        self, selector: selectors.BaseSelector, sites: Sequence[Site], printer: Printer, roster: Roster | None
    ) -> None:
        self._selector, self._printer, self._roster = selector, printer, roster
        self._primary = sites[0].connection
        self._status = 1
        self._first_failure = 0  # horovodrun does not pass a rank's status on
        self._lost: HvdctrError | None = None
        self._interrupted = False
        self._deadline: float | None = None
        self._add(sites)

    def _add(self, sites: Sequence[Site]) -> None:
        for site in sites:
            self._selector.register(site.connection.fileno(), selectors.EVENT_READ, site.connection)

    @property
    def _live(self) -> list[Connection]:
        return [key.data for key in self._selector.get_map().values()]

    def run(self) -> int:
        with _on_ctrl_c(self._interrupt):
            while self._selector.get_map():
                ready = self._selector.select(HOLD_SECONDS / 2)
                if not ready and self._deadline and time.monotonic() > self._deadline:
                    for connection in self._live:
                        report.warn(f"{connection.host} has not confirmed that the job has ended there")
                        connection.close(0)
                    break
                for key, _ in ready:
                    self._read(key.data)
                if self._interrupted and not self._deadline:
                    self._wind_down()
                if self._roster and not self._deadline:
                    self._add(self._roster.changes())
                self._printer.release()
        self._printer.finish()
        if self._interrupted:
            raise KeyboardInterrupt
        if self._lost:
            raise self._lost
        return self._status and (self._first_failure or self._status)

    def _read(self, connection: Connection) -> None:
        try:
            message, data = connection.receive()
        except HvdctrError as error:
            self._selector.unregister(connection.fileno())
            self._lose(connection, error)
            return
        if message.get("event") == "exit":
            self._first_failure = self._first_failure or (0 if message["told"] else message["status"])
            return
        if "result" not in message:
            self._printer.feed((message["rank"], message["stream"]), data)
            return
        self._selector.unregister(connection.fileno())
        if connection is self._primary and message["result"] is not None:
            self._status = message["result"]
        self._wind_down()

    def _lose(self, connection: Connection, error: HvdctrError) -> None:
        if self._deadline:
            return
        if self._roster and connection is not self._primary:
            report.warn(f"{error}; the job goes on without it")
            self._roster.lose(connection)
        else:
            self._lost = error
            self._wind_down()

    def _wind_down(self) -> None:
        self._deadline = time.monotonic() + _WIND_DOWN_SECONDS
        for connection in self._live:
            connection.hang_up()

    def _interrupt(self) -> None:
        if self._interrupted:
            raise KeyboardInterrupt
        self._interrupted = True


@contextlib.contextmanager
def _on_ctrl_c(action: Callable[[], None]) -> Iterator[None]:
    """An exception in the middle of a frame would lose the ranks' last words."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
