"""Splitting a launch in two, so that neither Ctrl-Z nor a slow reader can hold up its connections.

The supervisor is a child in a session of its own, and does the work. The process that the user started only prints
what the supervisor has spooled, and passes signals on. When it dies, the supervisor ends the job.
"""

import atexit
import contextlib
import io
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from hvdctr.core import signals
from hvdctr.core.report import size_text
from hvdctr.launch.output.spool import Spool
from hvdctr.remote.common import wire

_LAST_WORDS_SECONDS = 2.0  # how long a slow reader is waited for, after a signal


def split(log: Path | None = None, with_input: bool = False) -> "Supervisor":
    """Fork the supervisor, and return only in that. Call this before any thread starts.

    `with_input`: it is to read stdin. A terminal is read for it, or it would take the shell's input after Ctrl-Z.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    front, back = socket.socketpair()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals.ALL)
    typed = os.pipe() if with_input and os.isatty(0) else None
    if child := os.fork():
        back.close()
        if typed:
            os.close(typed[0])
            threading.Thread(target=_pass_typing_on, args=(typed[1],), daemon=True).start()
        _front(child, front, before)
    front.close()
    if typed:
        os.dup2(typed[0], 0)
        for fd in typed:
            os.close(fd)
    os.setsid()
    signals.overlook(*signals.FOR_RANKS)  # until there are ranks
    supervisor = Supervisor(back.detach(), log)
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return supervisor


def _pass_typing_on(pipe: int) -> None:
    with contextlib.suppress(OSError):
        for data in iter(lambda: os.read(0, 4096), b""):
            wire.write_all(pipe, data)
    os.close(pipe)


def _front(child: int, link: socket.socket, mask: Any) -> NoReturn:
    signalled = threading.Event()
    failures: list[OSError] = []

    def pass_on(number: int, _frame: Any) -> None:
        if number in signals.STOPPING:
            signalled.set()
        with contextlib.suppress(OSError):
            link.send(bytes([number]))

    def copy() -> None:
        try:
            for message, data in iter(lambda: wire.receive(link.fileno()), None):
                if "leave" in message:
                    os._exit(0)
                wire.write_all(message["fd"], data)
        except OSError as error:
            failures.append(error)
            link.shutdown(socket.SHUT_RDWR)

    for number in signals.ALL:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    printer = threading.Thread(target=copy, daemon=True)
    printer.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    while printer.is_alive():
        printer.join(_LAST_WORDS_SECONDS)
        if signalled.is_set():
            break
    if status < 0:
        _say(f"error: hvdctr's supervisor was killed by signal {-status}, which ends the job")
        os._exit(128 - status)
    if failures and not isinstance(failures[0], BrokenPipeError):
        fix = "send it where there is room, or use --output-filename"
        _say(f"error: the job was ended, since its output cannot be written: {failures[0].strerror}\n  fix: {fix}")
        os._exit(1)
    os._exit(128 + signal.SIGPIPE if failures else status)


def _say(text: str) -> None:
    """Write straight to stderr, without waiting long: its reader may be the trouble."""
    with contextlib.suppress(OSError):
        if select.select([], [2], [], 0.5)[1]:
            os.write(2, f"{text}\n".encode())


class _Stream(io.RawIOBase):
    def __init__(self, fd: int, put: Callable[[int, bytes], None]) -> None:
        self._fd, self._put = fd, put

    def write(self, data: Any) -> int:
        self._put(self._fd, bytes(data))
        return len(data)

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return os.isatty(self._fd)


class Supervisor:
    def __init__(self, link: int, log: Path | None) -> None:
        self._link, self._spool = link, Spool(link)
        self._log = None if log is None else os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._alone = self._detached = False
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(_Stream(fd, self._put), each.encoding, each.errors, write_through=True)  # type: ignore[type-var]
            for fd, each in ((1, sys.stdout), (2, sys.stderr))
        )
        threading.Thread(target=self._obey, daemon=True).start()
        atexit.register(self._finish)

    def detach(self, last_words: str) -> None:
        """Let the user's command end, with this on its stdout. The job goes on, and writes only to the log."""
        self._detached = True
        self._spool.put(wire.encode({"fd": 1}, last_words.encode()) + wire.encode({"leave": True}))
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):  # or the login that started us could not end
            os.dup2(nothing, fd)

    def _put(self, fd: int, data: bytes) -> None:
        if self._log is not None:
            with contextlib.suppress(OSError):  # a full disk is no reason to end a job
                wire.write_all(self._log, data)
        if not self._detached:
            self._spool.put(wire.encode({"fd": fd}, data))

    def _obey(self) -> None:
        main = threading.main_thread().ident or 0
        with contextlib.suppress(OSError):
            for number in iter(lambda: os.read(self._link, 1), b""):
                if number[0] in signals.STOPPING:
                    self._spool.hurry(_LAST_WORDS_SECONDS)
                signal.pthread_kill(main, number[0])
        self._alone = True
        self._spool.hurry(0)
        if not self._detached:
            signal.pthread_kill(main, signal.SIGTERM)

    def _finish(self) -> None:
        for number in signals.ALL:
            signal.signal(number, signal.SIG_IGN)
        if (left := self._spool.drain()) and not self._alone:
            _say(f"\nwarning: the last {size_text(left)} of output were not shown")
