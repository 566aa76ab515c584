"""Lending our terminal to a command that runs beside a rank."""

import contextlib
import os
import termios
import threading
import tty
from collections.abc import Iterator, Sequence

from hvdctr.launch.inside.client import Client
from hvdctr.remote.inspection.messages import Enter, Resize

_WATCH_SECONDS = 0.2


def enter(client: Client, host: str, rank: int, argv: Sequence[str], as_rank: bool = True) -> int:
    """Run a command, or with none a shell, and return its exit status. It gets a terminal if we are at one."""
    asked = Enter(host, rank, list(argv), as_rank=as_rank)
    if not (os.isatty(0) and os.isatty(1)):
        return client.converse(asked, 0)
    with _raw(), _following_size(client):
        return client.converse(asked._replace(terminal=_size(), term=os.environ.get("TERM", "")), 0)


def _size() -> Resize:
    columns, rows = os.get_terminal_size(1)
    return Resize(rows, columns)


@contextlib.contextmanager
def restored() -> Iterator[None]:
    before = termios.tcgetattr(0) if os.isatty(0) else None
    try:
        yield
    finally:
        if before:
            with contextlib.suppress(termios.error):  # it has been hung up
                termios.tcsetattr(0, termios.TCSADRAIN, before)


@contextlib.contextmanager
def _raw() -> Iterator[None]:
    with restored():
        tty.setraw(0, termios.TCSADRAIN)  # which keeps what has been typed ahead
        yield


@contextlib.contextmanager
def _following_size(client: Client) -> Iterator[None]:
    """By looking, since only the main thread could have SIGWINCH."""
    over = threading.Event()

    def follow() -> None:
        with contextlib.suppress(OSError):
            last = _size()
            while not over.wait(_WATCH_SECONDS):
                if _size() != last:
                    client.send(last := _size())

    threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        over.set()
