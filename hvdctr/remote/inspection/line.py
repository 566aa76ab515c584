"""The connection between a command such as `hvdctr stacks` and a job's controller."""

import contextlib
import os
import queue
import select
import socket
import threading
from pathlib import Path
from typing import Any, Optional

from ..common import local_sockets, wire
from ..common.errors import HvdctrError
from ..common.session import Session
from .messages import PIECE


class Line:
    """Sending never waits, so that neither end can hold up the other, or the job."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._unsent: "queue.Queue[bytes]" = queue.Queue()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    @property
    def backlog(self) -> int:
        return self._unsent.qsize()

    def send(self, message: Any, data: bytes = b"") -> None:
        self._unsent.put(wire.encode(message, data))

    def receive(self) -> Optional[wire.Frame]:
        with contextlib.suppress(OSError):
            return wire.receive(0, lambda _, size: self._link.recv(size))
        return None

    def close(self, seconds: float = 0) -> None:
        """What has been sent still goes out. Wait this long for that."""
        self._unsent.put(b"")
        self._writer.join(seconds)

    def _write(self) -> None:
        with self._link, contextlib.suppress(OSError):
            for data in iter(self._unsent.get, b""):
                with contextlib.suppress(ConnectionError):  # receiving will tell
                    self._link.sendall(data)
            self._link.shutdown(socket.SHUT_RDWR)


def connect(path: str) -> socket.socket:
    try:
        return local_sockets.connect(Path(path))
    except (FileNotFoundError, ConnectionRefusedError):
        fix = "if it has not just ended, run this where it was launched: in the same container, or the same Slurm job"
        raise HvdctrError("the job's controller does not answer", fix) from None


def carry(session: Session, path: str) -> None:
    """Pass bytes to and from a controller on this machine, for a command on another. An empty frame comes first."""
    with connect(path) as link:
        session.send(None)
        while True:
            if link.fileno() in select.select([link.fileno(), session.incoming], [], [])[0]:
                data = link.recv(PIECE)
                if not data:
                    return
                session.send(None, data)
            else:
                frame = session.receive()
                if not frame:
                    return
                link.sendall(frame[1])


def carry_stdio(path: str) -> None:
    """The same in a pod, for `kubectl exec`'s kind of stream."""
    with connect(path) as link:
        others = {0: link.fileno(), link.fileno(): 1}
        while True:
            for fd in select.select(list(others), [], [])[0]:
                data = os.read(fd, PIECE)
                if not data:
                    return
                wire.write_all(others[fd], data)
