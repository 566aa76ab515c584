"""A connection to the agent in a worker, carried by the connection to its host. See hvdctr.node.relay."""

import contextlib
import select
import time

from hvdctr.cluster import connection
from hvdctr.cluster.connection import CLOSE_SECONDS, Connection
from hvdctr.core.errors import HvdctrError
from hvdctr.node import wire


class Relayed(Connection):
    """The host's own agent takes no calls until this has ended."""

    def __init__(self, carrier: Connection, port: int, timeout: float) -> None:
        self.host = carrier.host
        self._carrier = carrier
        self._ended = self._hung_up = False
        carrier.request("relay.run", port=port, timeout=timeout)
        while "result" not in (message := carrier.receive()[0]):
            if message["event"] == "attached":
                return
            carrier.upload(iter([connection.program()]))
        if connection.NO_PYTHON in message["result"]:
            raise HvdctrError("the image has no Python 3.6 or later", "use one with python3 on its PATH", self.host)
        fix = "see the worker's words above"
        raise HvdctrError("Python did not start in the worker", fix, self.host, message["result"])

    def fileno(self) -> int:
        return self._carrier.fileno()

    def send(self, message: wire.Message, data: bytes = b"") -> None:
        self._carrier.send({"inner": message}, data)

    def _next_frame(self) -> tuple[wire.Message, bytes]:
        said = ""
        if not self._ended:
            try:
                message, data = self._carrier.receive()
            except HvdctrError:
                self._ended = True
                raise
            if "inner" in message:
                return message["inner"], data
            self._ended, said = True, message["result"]
        raise HvdctrError("the worker has ended", "see whether someone stopped it", self.host, said)

    def hang_up(self) -> None:
        if not self._hung_up:
            self._hung_up = True
            with contextlib.suppress(OSError):
                self._carrier.send({})

    def close(self, patience: float = CLOSE_SECONDS) -> None:
        self.hang_up()
        deadline, poller = time.monotonic() + patience, select.poll()
        with contextlib.suppress(HvdctrError, ValueError):
            poller.register(self, select.POLLIN)
            while not self._ended and poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                self._next_frame()
        if not self._ended:
            self._carrier.close(0)
