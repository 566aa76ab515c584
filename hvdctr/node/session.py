"""What an operation may do with the connection that it was called over."""

import contextlib
import select
from typing import Any, Dict, Iterator, Optional

from . import wire


class Disconnected(BaseException):
    """The launcher has gone. Like KeyboardInterrupt, this is not for `except Exception` to swallow."""


class Session:
    def __init__(self, incoming: int, outgoing: int) -> None:
        self.incoming = incoming
        self._outgoing = outgoing
        self.cleanup = contextlib.ExitStack()  # unwound when the connection ends, however it ends
        self.state: Dict[Any, Any] = {}

    def send(self, message: wire.Message, data: bytes = b"") -> None:
        try:
            wire.send(self._outgoing, message, data)
        except ConnectionError:
            raise Disconnected from None

    def emit(self, event: str, data: bytes = b"", **fields: Any) -> None:
        """Tell the launcher something while the operation goes on."""
        self.send(dict(fields, event=event), data)

    def check(self, wait: Optional[float] = 0, until: Optional[int] = None) -> None:
        """Raise Disconnected if the launcher hangs up within this time, or before `until` can be read.

        It sends nothing else during a call.
        """
        if self.incoming in select.select([self.incoming] + ([] if until is None else [until]), [], [], wait)[0]:
            raise Disconnected

    def upload(self) -> Iterator[bytes]:
        """Ask for the bytes that the launcher holds ready for this call."""
        self.emit("upload")
        while True:
            frame = wire.receive(self.incoming)
            if frame is None:
                raise Disconnected
            if not frame[1]:
                return
            yield frame[1]
