"""Carrying a second agent's frames, so that one connection reaches both a host and its worker.

The worker starts such an agent, on two FIFOs in its shared folder, for each line that it reads from a third.
Its frames travel wrapped in `Inner`, so that neither agent can take the other's call for its own.
"""

import contextlib
import os
import select
import threading
import time
from typing import Any, NamedTuple, Optional

from ..common import wire
from ..common.errors import HvdctrError
from ..common.session import Disconnected, Session
from . import workers

TO_AGENT, FROM_AGENT, NEW_AGENT = "agent.in", "agent.out", "agent.new"
_CLEARING_SECONDS = 2


class Inner(NamedTuple):
    message: Any


def run(session: Session, port: int, timeout: float, grace: float) -> str:
    """Upload the agent's program, send an empty frame once it answers, and relay until that agent ends.

    If the controller goes, the agent is left `grace` seconds to end its ranks. Returns the worker's log.
    """
    with contextlib.suppress(FileNotFoundError):  # its folder goes as it is stopped
        if workers.is_running(session, port):
            return _relay(session, port, timeout, grace)
    raise HvdctrError("the worker has ended", "see who or what stopped it")


def _path_of(port: int, fifo: str) -> str:
    return str(workers.folder_of(port) / "shared" / fifo)


def _relay(session: Session, port: int, timeout: float, grace: float) -> str:
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as opened:
        answers = opened.enter_context(open(os.open(_path_of(port, FROM_AGENT), os.O_RDONLY | os.O_NONBLOCK), "rb", 0))
        fd = _start_agent(session, port, deadline)
        if fd is None:
            return workers.log(session, port)
        calls = opened.enter_context(contextlib.closing(_Calls(fd)))
        for chunk in session.upload():
            calls.write(chunk)
        if not _greets(answers.fileno(), deadline):
            return workers.log(session, port)
        session.send(None)
        session.pass_beats_to(calls.beat)
        ended, ending = os.pipe()
        threading.Thread(target=_pass_up, args=(session, os.dup(answers.fileno()), ending), daemon=True).start()
        opened.callback(os.close, ended)
        opened.callback(select.select, [ended], [], [], grace + _CLEARING_SECONDS)
        with contextlib.closing(calls):
            _pass_down(session, calls)
        while _next_frame(session, ended, select.POLLIN):  # it may take a while to end its job
            pass
    return workers.log(session, port)


def _start_agent(session: Session, port: int, deadline: float) -> Optional[int]:
    """Returns its input."""
    asking = _open_once_read(session, port, NEW_AGENT, deadline)
    if asking is None:
        return None
    with contextlib.closing(_Calls(asking)) as line:
        line.write(b"\n")
    return _open_once_read(session, port, TO_AGENT, deadline)


class _Calls:
    """The FIFO to the inner agent, which two threads write to."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._lock = threading.RLock()

    def write(self, data: bytes) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):
            wire.write_all(self.fd, data)

    def beat(self, message: wire.Beat) -> None:
        with self._lock:
            if self.fd >= 0 and select.select([], [self.fd], [], 0)[1]:
                self.write(wire.encode(message))

    def close(self) -> None:
        with self._lock:
            if self.fd >= 0:
                os.close(self.fd)
            self.fd = -1


def _open_once_read(session: Session, port: int, fifo: str, deadline: float) -> Optional[int]:
    path = _path_of(port, fifo)
    while time.monotonic() < deadline and workers.is_running(session, port):
        with contextlib.suppress(OSError):
            fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            os.set_blocking(fd, True)
            return fd
        session.check(0.005)
    return None


def _greets(answers: int, deadline: float) -> bool:
    os.set_blocking(answers, True)
    heard = b""
    while not heard.endswith(wire.GREETING):
        if not select.select([answers], [], [], max(deadline - time.monotonic(), 0))[0]:
            raise HvdctrError("the worker's Python did not start in time", "if it is just slow, raise --start-timeout")
        piece = os.read(answers, 4096)
        if not piece:
            return False
        heard += piece
    return True


def _pass_up(session: Session, answers: int, ending: int) -> None:
    try:
        for message, data in iter(lambda: wire.receive(answers), None):
            with contextlib.suppress(Disconnected, OSError):  # the inner agent must not block while it ends its ranks
                session.send(Inner(message), data)
    finally:
        os.close(answers)
        os.close(ending)


def _next_frame(session: Session, fd: int, events: int) -> Optional[wire.Frame]:
    """The controller's next frame; or None once `fd` has these events, or has been closed."""
    poller = select.poll()
    poller.register(session.incoming, select.POLLIN)
    poller.register(fd, events)
    if fd in dict(poller.poll()):
        return None
    frame = session.receive()
    if frame is None:
        raise Disconnected
    return frame


def _pass_down(session: Session, calls: _Calls) -> None:
    """Pass the controller's frames to the inner agent, until one comes that is not wrapped."""
    for message, data in iter(lambda: _next_frame(session, calls.fd, 0), None):
        if not isinstance(message, Inner):
            return
        calls.write(wire.encode(message.message, data))
    session.lose_patience()  # it has ended unasked
