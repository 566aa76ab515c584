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
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, Generic, ParamSpec, TypeVar, cast

import hvdctr.remote
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, out_of_processes
from hvdctr.remote.common import wire
from hvdctr.remote.common.session import Session

NO_PYTHON = "hvdctr-no-python"
OTHER_SHELL = "hvdctr-other-shell"
CLOSE_SECONDS = 15.0
_SLOW_CALL_SECONDS = 20.0
_BOOT_SECONDS = 20  # longer than a login may idle in Fleet.begin_logins
_TERM_SECONDS = 3.0

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Operation = Callable[Concatenate[Session, Arguments], Result]


class Unreachable(HvdctrError):
    """ssh or srun exited before the agent answered. `detail` has what it printed."""


@functools.cache
def program() -> bytes:
    """The agent's source, as one script."""
    folder = Path(hvdctr.remote.__path__[0])
    parts = ("boot.py", "agent.py", "common/*.py", "squashfs/*.py", "host/*.py", "job/*.py", "inspection/*.py")
    paths = (path.relative_to(folder) for pattern in parts for path in folder.glob(pattern))
    sources = {".".join(path.with_suffix("").parts): (folder / path).read_text("utf-8") for path in paths}
    # The first line does nothing in Python. It stops a shell that a login script has started in our command's place.
    guard = f'"exec" "/bin/sh" "-c" "echo {OTHER_SHELL} >&2"'
    return f"{guard}\n{sources.pop('boot')}\nboot({sources!a})\n".encode()


def _python_arguments() -> list[str]:
    """The arguments with which Python reads the agent's source from its stdin, and runs it.

    An alarm ends a Python whose host is cut off before it has all of that; the agent has a lease from then on. The
    condition `if [alarm()]` is always true: it is how one line can set the alarm afresh before each piece.
    """
    size = len(program())
    pieces = f"sys.stdin.buffer.read(min(4096,{size}-at)) for at in range(0,{size},4096)"
    code = f"import sys,signal;exec(bytes().join({pieces} if [signal.alarm({_BOOT_SECONDS})]))"
    return ["-I", "-S", "-c", code, "hvdctr-agent"]


def local_command() -> list[str]:
    return [sys.executable, *_python_arguments()]


def remote_command() -> str:
    """The line that starts an agent. It is quoted so that csh and fish pass it on to sh too."""
    arguments = " ".join(f'"{word}"' for word in _python_arguments())
    script = (
        "for p in python3 /usr/libexec/platform-python; "
        f"do command -v $p >/dev/null && exec $p {arguments}; done; echo {NO_PYTHON} >&2"
    )
    return f"exec /bin/sh -c {shlex.quote(script)}"


def wait_for(fd: int, events: int, seconds: float) -> int:
    poller = select.poll()
    poller.register(fd, events)
    return sum(happened for _, happened in poller.poll(max(seconds, 0) * 1000))


class Connection(abc.ABC):
    """A connection to an agent. When it ends, the agent undoes whatever it has set up for it."""

    def __init__(self, host: str, patience: float) -> None:
        self.host = host
        self.patience = patience  # how long the agent may be silent during a call; it sends a beat each second
        self.heard = self._seen_busy = time.monotonic()
        self.was_broken = False  # it ended unasked, so its agent may have died without cleaning up

    @abc.abstractmethod
    def fileno(self) -> int: ...

    @abc.abstractmethod
    def send(self, message: object, data: bytes = b"") -> None:
        """Send a frame. If the connection is lost, this does nothing, and the next receive raises."""

    @abc.abstractmethod
    def fill(self) -> None:
        """Take in what has arrived. This never waits, not even for the rest of a frame."""

    @abc.abstractmethod
    def _take(self) -> wire.Frame | None: ...

    @abc.abstractmethod
    def hang_up(self) -> None:
        """Tell the agent to finish. What it still sends can be received."""

    @abc.abstractmethod
    def close(self, patience: float = CLOSE_SECONDS) -> None:
        """Hang up, and wait until the agent has cleaned up."""

    def take(self) -> wire.Frame | None:
        """The next event or result among what was taken in. The agent's errors, and its loss, are raised."""
        while frame := self._take():
            self.heard, message = time.monotonic(), frame[0]
            if isinstance(message, wire.Failure):
                raise HvdctrError(message.fact, message.fix, self.host, message.detail)
            if isinstance(message, wire.Crash):
                bug = RuntimeError(f"the agent on {self.host} failed:\n{message.traceback}")
                raise out_of_processes(message.traceback, self.host) or bug
            if not isinstance(message, wire.Beat):
                return frame
            if message.busy:
                self._seen_busy = self.heard
        return None

    def receive(self, slow_after: float | None = None) -> wire.Frame:
        """Wait for `take`. The user is told, once, of an agent that beats but has idled for `slow_after` seconds."""
        started = time.monotonic()
        while not (frame := self.take()):
            if time.monotonic() > max(started, self.heard) + self.patience:
                raise self._silence()
            if slow_after and max(started, self._seen_busy) + slow_after < time.monotonic() < self.heard + 3:
                report.note(f"{self.host}: still waiting; a hung file system, driver or Docker daemon can cause this")
                slow_after = None
            wait_for(self.fileno(), select.POLLIN, 1)
            self.fill()
        return frame

    def _silence(self) -> HvdctrError:
        self.close(0)
        fix = "see that it is up and connected; if it is only overloaded, raise --host-timeout"
        return HvdctrError(f"it has not answered for {self.patience:g} s", fix, self.host)

    def call(
        self, operation: Operation[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Run one of hvdctr.remote's operations there, and wait for its result."""
        return self.begin(operation, *args, **kwargs).result(slow_after=_SLOW_CALL_SECONDS)

    def begin(
        self, operation: Operation[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> "Pending[Result]":
        """As `call`, without waiting. The agent runs one operation at a time."""
        self.send(wire.Call(wire.name_of(operation), args, kwargs))
        return Pending(self)

    def upload(self, chunks: Iterable[bytes]) -> None:
        for chunk in filter(None, chunks):
            self.send(None, chunk)
        self.send(None)


@dataclass(frozen=True)
class Pending(Generic[Result]):
    """An operation that has begun."""

    connection: Connection

    def result(
        self, upload: Iterable[bytes] = (), on_data: Callable[[bytes], object] = bytes, slow_after: float | None = None
    ) -> Result:
        """Wait for it. `upload` is sent if it asks for that, and `on_data` gets the bytes that it sends meanwhile."""
        while True:
            message, data = self.connection.receive(slow_after)
            if isinstance(message, wire.Reply):
                return cast(Result, message.value)
            if isinstance(message, wire.UploadRequest):
                self.connection.upload(upload)
            else:
                on_data(data)


class Direct(Connection):
    """A connection over the stdin and stdout of a child process: ssh, srun or the agent's Python itself."""

    def __init__(self, host: str, argv: Sequence[str], patience: float) -> None:
        super().__init__(host, patience)
        self._socket, theirs = socket.socketpair()
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        self._received = bytearray()
        self._unsent = b""  # the rest of a beat that did not fit
        self._sending = threading.RLock()
        self._greeted = self._ended = False
        with theirs:
            # In a session of its own, so that Ctrl-C reaches us alone and we can end things in order.
            self._process = subprocess.Popen(
                argv, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=self._complaints, start_new_session=True
            )
        self._socket.setblocking(False)
        self._fd = self._socket.fileno()

    def fileno(self) -> int:
        return self._fd

    def start(self, timeout: float) -> None:
        """Send the agent and wait for its greeting, passing over whatever the login printed first."""
        deadline, unsent = time.monotonic() + timeout, program()
        while (at := self._received.find(wire.GREETING)) < 0:
            del self._received[:-4096]
            if self._ended:
                raise Unreachable("the login failed", None, self.host, self._last_words())
            if time.monotonic() > deadline:
                self._process.terminate()
                fix = "see that a plain ssh to it neither hangs nor asks; if it is just slow, raise --start-timeout"
                raise HvdctrError(f"the login did not finish within {timeout:g} s", fix, self.host, self._said())
            wait_for(self._fd, select.POLLIN | (select.POLLOUT if unsent else 0), deadline - time.monotonic())
            unsent = unsent[self._write(unsent) :] if unsent else b""
            self.fill()
        del self._received[: at + len(wire.GREETING)]
        self._greeted = True

    def _write(self, data: bytes | memoryview) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)

    def send(self, message: object, data: bytes = b"") -> None:
        with self._sending:
            rest, self._unsent = memoryview(self._unsent + wire.encode(message, data)), b""
            while rest := rest[self._write(rest) :]:
                happened = wait_for(self._fd, select.POLLIN | select.POLLOUT, self.patience)
                if not happened:
                    raise self._silence()
                self.fill()  # its beats show that it is only busy
                if self._ended:
                    return

    def beat(self, lease: float) -> None:
        """Tell the agent that we are here, and how long to wait for us once we are not. This never waits."""
        if self._greeted and self._sending.acquire(blocking=False):
            try:
                data = self._unsent or wire.encode(wire.Beat(lease))
                self._unsent = data[self._write(data) :]
            finally:
                self._sending.release()

    def fill(self) -> None:
        try:
            piece = self._socket.recv(1 << 20)
        except BlockingIOError:
            return
        except OSError:
            piece = b""
        self._received += piece
        self._ended = not piece

    def _take(self) -> wire.Frame | None:
        frame = wire.take(self._received)
        if frame is None and self._ended:
            self.was_broken |= not self._complaints.closed
            fix = "see that the host is up, and that its worker still runs"
            raise HvdctrError("the connection was lost", fix, self.host, self._last_words())
        return frame

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        return self._said()

    def _said(self) -> str:
        if self._complaints.closed:
            return ""
        size = os.fstat(self._complaints.fileno()).st_size
        text = os.pread(self._complaints.fileno(), 4096, max(size - 4096, 0)).decode(errors="replace")
        return "\n".join(text.strip().splitlines())

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def leave_open(self) -> None:
        """Let the agent outlive us. A process that only reads holds our end, until the agent exits."""
        self._socket.setblocking(True)
        nothing = subprocess.DEVNULL
        subprocess.Popen(["cat"], stdin=self._fd, stdout=nothing, stderr=nothing, cwd="/", start_new_session=True)
        self._socket.close()
        self._complaints.close()

    def cut(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._process.terminate()

    def close(self, patience: float = CLOSE_SECONDS) -> None:
        if self._complaints.closed:
            return
        self.hang_up()
        deadline = time.monotonic() + patience
        try:
            while self._greeted and not self._ended and wait_for(self._fd, select.POLLIN, deadline - time.monotonic()):
                self.fill()
                self._received.clear()
                if time.monotonic() > deadline:
                    break
        finally:
            self._ended = True
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_TERM_SECONDS)
            self._process.kill()  # ssh overlooks SIGTERM while it waits for a host that has gone in mid-login
            self._process.wait()
            self._socket.close()
            self._complaints.close()
