"""The agent's main loop: answer the controller's calls, one at a time, and clean up when it goes."""

import contextlib
import gc
import os
import signal
import traceback
from typing import Any

from .common import wire
from .common.errors import HvdctrError, from_os_error
from .common.session import Disconnected, Session


def main() -> None:
    gc.set_threshold(20_000)  # loading modules and listing files make many objects, and no garbage
    # Move the connection off descriptors 0 and 1, so that no child can read from it or write into it.
    session = Session(os.dup(0), os.dup(1))
    os.write(1, wire.GREETING)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _hang_up)
    for number in (signal.SIGINT, signal.SIGQUIT):  # a shell's background jobs ignore these, and so would the ranks
        signal.signal(number, signal.SIG_DFL)
    with contextlib.suppress(Disconnected), session.cleanup:
        session.open()
        while True:
            frame = session.receive()
            if frame is None:
                return
            if isinstance(frame[0], wire.Call):  # anything else is the rest of an upload that failed
                session.send(_answer(session, frame[0]))


def _hang_up(*_: Any) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # a second signal must not cut the clean-up short
    raise Disconnected


def _answer(session: Session, call: wire.Call) -> object:
    try:
        return wire.Reply(wire.find(call.operation)(session, *call.arguments, **call.keywords))
    except (HvdctrError, OSError) as raised:
        error = from_os_error(raised) if isinstance(raised, OSError) else raised
        return wire.Failure(error.fact, error.fix, error.detail)
    except Exception:
        return wire.Crash(traceback.format_exc())
