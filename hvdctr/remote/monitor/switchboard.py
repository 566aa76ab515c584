"""The controller's part in looking inside a job: it connects the user's commands with the workers.

Only `serve` and `take` touch the workers' connections, so these stay with the one thread that follows the job.
"""

import collections
import contextlib
import errno
import itertools
import select
import socket
import threading
import time
from typing import Any, Callable, Deque, Dict, NamedTuple, Optional, Set, Tuple

from ..common import wire
from ..common.errors import HvdctrError
from ..common.session import Mailbox
from ..inspection.line import Line
from ..inspection.messages import Attach, Ended, Enter, Left, Look, Output, Routed, View, Views

Send = Callable[[Any, bytes], None]
_ANSWER_SECONDS = 8
_MOST_BACKLOG = 1000  # pieces of rank 0's output, for a client that does not read
_LAST_BYTES = 2048


class Outlet:
    """The way to a worker. Frames that it cannot take at once wait here, so a silent host holds nothing else up."""

    def __init__(self, send: Send, fd: Optional[int] = None) -> None:
        self._send, self._poller = send, select.poll()
        self._is_always_ready = fd is None
        if fd is not None:
            self._poller.register(fd, select.POLLOUT)
        self.waiting: Deque[Tuple[Routed, bytes]] = collections.deque()

    def flush(self) -> None:
        while self.waiting and (self._is_always_ready or self._poller.poll(0)):
            with contextlib.suppress(HvdctrError, OSError):  # receiving will tell
                self._send(*self.waiting.popleft())


class _Question(NamedTuple):
    answer: Callable[[Views], None]
    hosts: Set[str]
    views: Dict[str, View]
    deadline: float


class Switchboard:
    def __init__(self, server: Optional[socket.socket] = None) -> None:
        """Only the job's owner must be able to connect to `server`."""
        self.workers: Dict[str, Outlet] = {}  # by host; whoever follows the job keeps this up to date
        self.complete: Callable[[Views], Views] = lambda views: views  # adds what only the monitor knows
        self.exit_status = 1  # the job's, once it has ended
        self._server, self._numbers = server, itertools.count()
        self._inbox: Mailbox[Tuple[int, Optional[wire.Frame]]] = Mailbox()
        self.fd = self._inbox.fd  # readable while `serve` has work
        self._clients: Dict[int, Line] = {}
        self._routes: Dict[int, str] = {}  # the host that each client talks to
        self._listeners: Set[int] = set()
        self._last_output = b""
        self._questions: Dict[int, _Question] = {}
        if server:
            threading.Thread(target=self._accept, args=(server,), daemon=True).start()

    def __enter__(self) -> "Switchboard":
        return self

    def __exit__(self, *_: object) -> None:
        if self._server:
            self._server.shutdown(socket.SHUT_RDWR)
            self._server.close()
        deadline = time.monotonic() + 1
        for number, client in list(self._clients.items()):
            if number in self._listeners:
                client.send(Ended(self.exit_status))
            client.close(max(deadline - time.monotonic(), 0))

    def connect(self) -> socket.socket:
        """A connection for a client in this process."""
        ours, theirs = socket.socketpair()
        self._admit(ours)
        return theirs

    def _accept(self, server: socket.socket) -> None:
        while True:
            try:
                self._admit(server.accept()[0])
            except (OSError, RuntimeError) as error:  # out of descriptors or threads, for now
                if getattr(error, "errno", None) in (errno.EINVAL, errno.EBADF):
                    return
                time.sleep(1)

    def _admit(self, link: socket.socket) -> None:
        number = next(self._numbers)
        client = self._clients[number] = Line(link)

        def listen() -> None:
            try:
                for frame in iter(client.receive, None):
                    self._inbox.put((number, frame))
            finally:
                self._inbox.put((number, None))

        threading.Thread(target=listen, daemon=True).start()

    def serve(self) -> None:
        """Call this several times a second, and when `fd` is readable."""
        for number, frame in self._inbox.waiting():
            if frame:
                self._obey(number, *frame)
            else:
                self._pass_on(number, Left(), b"")
                self._routes.pop(number, None)
                self._listeners.discard(number)
                self._clients.pop(number).close()
        for outlet in self.workers.values():
            outlet.flush()
        for number, question in list(self._questions.items()):
            awaited = (question.hosts & self.workers.keys()) - question.views.keys()
            if not awaited or time.monotonic() > question.deadline:
                del self._questions[number]
                question.answer(self.complete(Views(question.views, sorted(awaited))))
        for number in [each for each, host in self._routes.items() if host not in self.workers]:
            if number not in self._listeners:
                fact = f"the job has ended on {self._routes.pop(number)}"
                self._clients[number].send(wire.Failure(fact, "see its output for the cause"))

    def _obey(self, number: int, message: Any, data: bytes) -> None:
        client = self._clients[number]
        if isinstance(message, Look):
            self.look(message, client.send)
            return
        if isinstance(message, (Enter, Attach)):
            self._routes[number] = message.host
        if isinstance(message, Attach) and message.with_output:
            self._listeners.add(number)
            client.send(Output(1), self._last_output)
        self._pass_on(number, message, data)

    def _pass_on(self, number: int, message: Any, data: bytes) -> None:
        if number in self._routes:
            self._send(self._routes[number], Routed(number, message), data)

    def _send(self, host: str, routed: Routed, data: bytes) -> None:
        if host in self.workers:
            self.workers[host].waiting.append((routed, data))
            self.workers[host].flush()

    def look(self, look: Look, answer: Callable[[Views], None]) -> None:
        """Ask all workers. `serve` passes their views on, once all have come or some are overdue."""
        number = next(self._numbers)
        self._questions[number] = _Question(answer, set(self.workers), {}, time.monotonic() + _ANSWER_SECONDS)
        for host in list(self.workers):
            self._send(host, Routed(number, look), b"")

    def take(self, host: str, routed: Routed, data: bytes) -> None:
        """Take a worker's answer."""
        if routed.client in self._questions:
            self._questions[routed.client].views[host] = routed.message
        elif routed.client in self._clients:
            self._clients[routed.client].send(routed.message, data)
            if isinstance(routed.message, Ended):
                self._routes.pop(routed.client, None)

    def repeat(self, fd: int, data: bytes) -> None:
        """Show rank 0's output to those who are attached to it."""
        self._last_output = (self._last_output + data[-_LAST_BYTES:])[-_LAST_BYTES:]
        for client in map(self._clients.__getitem__, self._listeners):
            if client.backlog < _MOST_BACKLOG:
                client.send(Output(fd), data)
            elif client.backlog == _MOST_BACKLOG:
                client.send(Output(2), b"\n(output is left out here, and is in the job's log)\n")
