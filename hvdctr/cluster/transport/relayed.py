"""A connection to the agent in a worker, carried by the connection to its host. See hvdctr.remote.host.relay."""

import contextlib
import select
import time

from hvdctr.cluster.transport import connection
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.transport.connection import CLOSE_SECONDS, Connection
from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common import wire
from hvdctr.remote.host import relay


class WorkerEnded(HvdctrError):
    """The worker or its agent has ended unasked, on a host that still answers."""


class Relayed(Connection):
    """While this is open, the host's own agent only relays, and takes no calls."""

    def __init__(self, carrier: Connection, port: int, options: ConnectOptions) -> None:
        super().__init__(carrier.host, carrier.patience)
        self._carrier = carrier
        self._hung_up = False
        self._end: HvdctrError | None = None
        carrier.begin(relay.run, port, options.timeout, options.grace)
        while isinstance(message := carrier.receive()[0], wire.UploadRequest):
            carrier.upload([connection.program()])
        if message is None:
            return
        if connection.NO_PYTHON in message.value:
            raise HvdctrError("the image has no Python 3.6 or later", "use one with python3 on its PATH", self.host)
        fix = "see the worker's words above"
        raise HvdctrError("Python did not start in the worker", fix, self.host, message.value)

    def fileno(self) -> int:
        return self._carrier.fileno()

    def send(self, message: object, data: bytes = b"") -> None:
        self._carrier.send(relay.Inner(message), data)

    def fill(self) -> None:
        self._carrier.fill()

    def _take(self) -> wire.Frame | None:
        if not self._end:
            try:
                frame = self._carrier.take()
            except HvdctrError as error:
                self._end = error
                raise
            if frame is None or isinstance(frame[0], relay.Inner):
                return frame and (frame[0].message, frame[1])
            self._end = WorkerEnded("the worker has ended", "see who or what stopped it", self.host, frame[0].value)
        raise self._end

    def hang_up(self) -> None:
        if not self._hung_up:
            self._hung_up = True
            self._carrier.send(None)

    def close(self, patience: float = CLOSE_SECONDS) -> None:
        deadline = time.monotonic() + patience
        with contextlib.suppress(HvdctrError):
            while time.monotonic() < deadline:
                self.hang_up()
                if not self._take():
                    connection.wait_for(self.fileno(), select.POLLIN, deadline - time.monotonic())
                    self.fill()
        if not self._end:
            self._carrier.close(0)
