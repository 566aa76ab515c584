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

_WIND_DOWN_SECONDS = 15.0  # for a silent worker, once the job is over


def watch(connections: Sequence[Connection], printer: Printer) -> int:
    """Print the agents' output until the job has ended everywhere. Returns mpirun's status; the primary is first."""
    status = 1
    lost: list[HvdctrError] = []
    interrupted = False
    deadline: float | None = None

    def wind_down() -> None:
        nonlocal deadline
        deadline = time.monotonic() + _WIND_DOWN_SECONDS
        for connection in connections:
            connection.hang_up()

    def on_interrupt() -> None:
        nonlocal interrupted
        if interrupted:
            raise KeyboardInterrupt
        interrupted = True
        wind_down()

    with selectors.DefaultSelector() as selector, _on_ctrl_c(on_interrupt):
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ, connection)
        while selector.get_map():
            ready = selector.select(HOLD_SECONDS / 2 if printer.holding else 1)
            if not ready and deadline and time.monotonic() > deadline:
                for key in selector.get_map().values():
                    report.warn(f"{key.data.host} has not confirmed that the job has ended there")
                break
            for key, _ in ready:
                try:
                    message, data = key.data.receive()
                except HvdctrError as error:
                    lost += [error] if deadline is None else []
                    message, data = {"result": status}, b""
                if "result" not in message:
                    printer.feed((message["rank"], message["stream"]), data)
                    continue
                selector.unregister(key.data)
                if key.data is connections[0] and message["result"] is not None:
                    status = message["result"]
                wind_down()
            printer.release()
    printer.finish()
    if interrupted:
        raise KeyboardInterrupt
    if lost:
        raise lost[0]
    return status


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
