"""A connection to an agent, over any program that carries its input and output."""

import abc
import contextlib
import functools
import os
import select
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import hvdctr.node
from hvdctr.core.errors import HvdctrError
from hvdctr.node import wire

NO_PYTHON = "hvdctr-no-python"
CLOSE_SECONDS = 15.0

Events = Callable[[wire.Message, bytes], object]


class Unreachable(HvdctrError):
    """The carrying program ended before the agent greeted us. `detail` has its words."""


@functools.cache
def program() -> bytes:
    sources = {path.stem: path.read_text("utf-8") for path in Path(hvdctr.node.__file__).parent.glob("*.py")}
    return f"{sources.pop('boot')}\nboot({sources!a})\n".encode()


def _python_arguments() -> list[str]:
    return ["-I", "-S", "-c", f"import sys;exec(sys.stdin.buffer.read({len(program())}))", "hvdctr-agent"]


def local_command() -> list[str]:
    return [sys.executable, *_python_arguments()]


def remote_command() -> str:
    """One line that every login shell, csh and fish too, passes on to sh."""
    arguments = " ".join(f'"{word}"' for word in _python_arguments())
    script = (
        "for p in python3 /usr/libexec/platform-python; "
        f"do command -v $p >/dev/null && exec $p {arguments}; done; echo {NO_PYTHON} >&2"
    )
    return f"exec /bin/sh -c {shlex.quote(script)}"


class Connection(abc.ABC):
    """Whatever the agent has set up for this connection, it undoes when the connection ends."""

    host: str

    @abc.abstractmethod
    def fileno(self) -> int: ...

    @abc.abstractmethod
    def send(self, message: wire.Message, data: bytes = b"") -> None: ...

    @abc.abstractmethod
    def _next_frame(self) -> tuple[wire.Message, bytes]: ...

    @abc.abstractmethod
    def hang_up(self) -> None:
        """Tell the agent to finish. What it still sends can be received."""

    @abc.abstractmethod
    def close(self, patience: float = CLOSE_SECONDS) -> None:
        """Hang up, and wait until the agent has cleaned up."""

    def call(
        self, name: str, events: Events | None = None, upload: Iterator[bytes] | None = None, **arguments: Any
    ) -> Any:
        """Run hvdctr.node.MODULE.FUNCTION there. `upload` is sent if the agent asks for it."""
        self.request(name, **arguments)
        return self.result(events, upload)

    def request(self, name: str, **arguments: Any) -> None:
        with contextlib.suppress(OSError):  # receiving will tell
            self.send({"call": name, "arguments": arguments})

    def result(self, events: Events | None = None, upload: Iterator[bytes] | None = None) -> Any:
        while True:
            message, data = self.receive()
            if "result" in message:
                return message["result"]
            if message["event"] == "upload":
                self.upload(upload or iter(()))
            elif events:
                events(message, data)

    def upload(self, chunks: Iterator[bytes]) -> None:
        with contextlib.suppress(ConnectionError):
            for chunk in filter(None, chunks):
                self.send({}, chunk)
            self.send({})

    def receive(self) -> tuple[wire.Message, bytes]:
        """The next event or result. The agent's errors are raised."""
        message, data = self._next_frame()
        if "error" in message:
            raise HvdctrError(host=self.host, **message["error"])
        if "bug" in message:
            raise RuntimeError(f"the agent on {self.host} failed:\n{message['bug']}")
        return message, data


class Direct(Connection):
    """Over a program of our own: ssh, or the agent's Python itself."""

    def __init__(self, host: str, argv: Sequence[str]) -> None:
        self.host = host
        self._socket, theirs = socket.socketpair()
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            # In a session of its own, so that Ctrl-C reaches us alone and we can end things in order.
            self._process = subprocess.Popen(
                argv, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=self._complaints, start_new_session=True
            )

    def fileno(self) -> int:
        return self._socket.fileno()

    def start(self, timeout: float) -> None:
        """Send the agent and wait for its greeting, passing over whatever the login printed first."""
        deadline, unsent, heard = time.monotonic() + timeout, program(), b""
        poller = select.poll()
        while not heard.endswith(wire.GREETING):
            poller.register(self, select.POLLIN | (select.POLLOUT if unsent else 0))
            ready = poller.poll(max(deadline - time.monotonic(), 0) * 1000)
            if time.monotonic() > deadline:
                self._process.terminate()
                fix = "see that a plain ssh to it neither hangs nor asks; if it is just slow, raise --start-timeout"
                raise HvdctrError(f"the login did not finish within {timeout:g} s", fix, self.host, self._said())
            try:
                if ready and ready[0][1] & ~select.POLLOUT:
                    piece = self._socket.recv(1 << 16)
                    if not piece:
                        raise ConnectionResetError
                    heard = heard[-4096:] + piece
                elif ready:
                    unsent = unsent[self._socket.send(unsent, socket.MSG_DONTWAIT) :]
            except ConnectionError:
                raise Unreachable("the login failed", None, self.host, self._last_words()) from None

    def send(self, message: wire.Message, data: bytes = b"") -> None:
        wire.send(self.fileno(), message, data)

    def _next_frame(self) -> tuple[wire.Message, bytes]:
        frame = None if self._complaints.closed else wire.receive(self.fileno())
        if frame is None:
            fix = "see that the host is up, and that its worker still runs"
            said = "" if self._complaints.closed else self._last_words()
            raise HvdctrError("the connection was lost", fix, self.host, said)
        return frame

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        return self._said()

    def _said(self) -> str:
        size = os.fstat(self._complaints.fileno()).st_size
        text = os.pread(self._complaints.fileno(), 4096, max(size - 4096, 0)).decode(errors="replace")
        return "\n".join(text.strip().splitlines())

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self, patience: float = CLOSE_SECONDS) -> None:
        if self._complaints.closed:
            return
        self.hang_up()
        try:
            with contextlib.suppress(OSError):
                self._socket.settimeout(max(patience, 0))
                while self._process.poll() is None and self._socket.recv(1 << 16):
                    pass
        finally:
            self._process.terminate()
            self._process.wait()
            self._socket.close()
            self._complaints.close()
