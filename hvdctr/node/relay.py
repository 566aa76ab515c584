"""Carrying a second agent's frames, so that one connection reaches both a host and its worker.

The worker starts that agent on two FIFOs in its shared folder. Its frames travel wrapped, as {"inner": MESSAGE}, so
that neither agent can take the other's call for its own.
"""

import contextlib
import os
import select
import threading
import time
from typing import Optional, Tuple

from . import wire, workers
from .errors import HvdctrError
from .session import Disconnected, Session

TO_AGENT, FROM_AGENT = "agent.in", "agent.out"


def run(session: Session, port: int, timeout: float) -> str:
    """Upload the agent's program, emit "attached", and relay until that agent ends. Returns the worker's log."""
    shared = workers.folder_of(port) / "shared"
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as opened:
        answers = os.open(str(shared / FROM_AGENT), os.O_RDONLY | os.O_NONBLOCK)
        session.cleanup.callback(os.close, answers)
        calls = _open_once_read(session, str(shared / TO_AGENT), deadline)
        if calls is None:
            return workers.log(session, port)
        opened.callback(os.close, calls)
        with contextlib.suppress(BrokenPipeError):
            for chunk in session.upload():
                wire.write_all(calls, chunk)
        if not _greets(answers, deadline):
            return workers.log(session, port)
        session.emit("attached")
        ended, ending = os.pipe()
        session.cleanup.callback(os.close, ended)
        upward = threading.Thread(target=_pass_up, args=(session, answers, ending), daemon=True)
        upward.start()
        _pass_down(session, calls, ended)
    while _next_frame(session, ended):  # it may take a while to end its job
        pass
    return workers.log(session, port)


def _open_once_read(session: Session, fifo: str, deadline: float) -> Optional[int]:
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            fd = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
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
        with contextlib.suppress(Disconnected, OSError):
            for message, data in iter(lambda: wire.receive(answers), None):
                session.send({"inner": message}, data)
    finally:
        os.close(ending)


def _next_frame(session: Session, ended: int) -> Optional[Tuple[wire.Message, bytes]]:
    """None once the inner agent has ended."""
    if ended in select.select([session.incoming, ended], [], [])[0]:
        return None
    frame = wire.receive(session.incoming)
    if frame is None:
        raise Disconnected
    return frame


def _pass_down(session: Session, calls: int, ended: int) -> None:
    """Until the launcher sends a frame that is not wrapped, which hangs up on the inner agent."""
    for message, data in iter(lambda: _next_frame(session, ended), None):
        if "inner" not in message:
            return
        with contextlib.suppress(BrokenPipeError):
            wire.send(calls, message["inner"], data)
