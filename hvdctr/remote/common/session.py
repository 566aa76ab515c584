"""What an operation may do with the connection that it was called over.

Two threads keep the connection alive whatever the operation does: one reads, and one sends a beat now and then.
"""

import contextlib
import os
import queue
import select
import signal
import threading
import time
import weakref
from typing import Any, Callable, Generic, Iterator, List, Optional, Type, TypeVar

from . import wire

_LAST_CHANCE_SECONDS = 8.0
_BUSY_SECONDS = 0.05  # of processor time between two beats

Item = TypeVar("Item")


class Disconnected(BaseException):
    """The controller has gone. Like KeyboardInterrupt, this is not for `except Exception` to swallow."""


class Mailbox(Generic[Item]):
    """A queue that can be waited for with select: `fd` is readable while it holds something."""

    def __init__(self, size: int = 0) -> None:
        self.fd, self._announce = os.pipe()
        self._items: "queue.Queue[Item]" = queue.Queue(size)
        for fd in (self.fd, self._announce):
            weakref.finalize(self, os.close, fd).atexit = False

    def put(self, item: Item) -> None:
        self._items.put(item)
        os.write(self._announce, b".")

    def waiting(self) -> List[Item]:
        """Get all that is there."""
        return [self.get() for _ in range(self._items.qsize())]

    def get(self) -> Item:
        os.read(self.fd, 1)
        return self._items.get()


class Holdings:
    """The locks that operations have taken for a worker. Its reaper holds them too, in case the agent is killed."""

    def __init__(self) -> None:
        self.locks: List[int] = []
        self.marks: List[str] = []  # files that it is to touch now and then


class Session:
    def __init__(self, incoming: int, outgoing: int) -> None:
        self._source, self._outgoing = incoming, outgoing
        self._frames: Mailbox[Optional[wire.Frame]] = Mailbox(8)
        self.incoming = self._frames.fd  # readable while `receive` has something
        self._sending = threading.Lock()
        self._lease: Optional[float] = None  # how long the controller may be silent; its beats say
        self._impatient = False
        self._heard = time.monotonic()
        self._on_beat: Callable[[wire.Beat], None] = lambda message: None
        self.cleanup = contextlib.ExitStack()  # unwound when the connection ends, however it ends
        self._kept: List[object] = []

    def keep(self, thing: Item) -> Item:
        """Leave an object for a later operation on this connection, which asks for it by its class."""
        self._kept.insert(0, thing)
        return thing

    def kept(self, kind: Type[Item]) -> Item:
        """The newest object of this class that was kept. If there is none, one is made."""
        return next((each for each in self._kept if isinstance(each, kind)), None) or self.keep(kind())

    def open(self) -> None:
        for work in (self._listen, self._beat):
            threading.Thread(target=work, daemon=True).start()

    def pass_beats_to(self, listener: Callable[[wire.Beat], None]) -> None:
        self._on_beat, self._impatient = listener, False
        listener(wire.Beat(self._lease))

    @property
    def silence(self) -> float:
        """For how long the controller has not been heard."""
        return time.monotonic() - self._heard

    def lose_patience(self) -> None:
        """Wait only seconds for a silent controller, and not its whole lease: the job is lost anyway."""
        self._impatient = True

    def _read(self, fd: int, size: int) -> bytes:
        since = time.monotonic()
        while not select.select([fd], [], [], 1)[0]:
            if self._lease and time.monotonic() - since > (_LAST_CHANCE_SECONDS if self._impatient else self._lease):
                os.kill(os.getpid(), signal.SIGHUP)  # which also ends a write that the dead connection blocks
                return b""
        self._heard = time.monotonic()
        return os.read(fd, size)

    def _listen(self) -> None:
        while True:
            frame = wire.receive(self._source, self._read)
            if frame and isinstance(frame[0], wire.Beat):
                self._lease = frame[0].lease
                self._on_beat(frame[0])
                continue
            self._frames.put(frame)
            if frame is None:
                return

    def _beat(self) -> None:
        with contextlib.suppress(Disconnected):
            while True:
                before = time.process_time()
                time.sleep(wire.BEAT_SECONDS)
                self.send(wire.Beat(busy=time.process_time() - before > _BUSY_SECONDS or _processors_are_taken()))

    def receive(self) -> Optional[wire.Frame]:
        """The next frame, or None once the controller has hung up."""
        frame = self._frames.get()
        if frame is None:  # and so it stays
            self._frames.put(None)
        return frame

    def send(self, message: Any, data: bytes = b"") -> None:
        try:
            with self._sending:
                wire.send(self._outgoing, message, data)
        except ConnectionError:
            raise Disconnected from None

    def check(self, wait: Optional[float] = 0, until: Optional[int] = None) -> None:
        """Raise Disconnected if the controller hangs up within this time, or before `until` can be read.

        It sends nothing else during a call.
        """
        if self.incoming in select.select([self.incoming] + ([] if until is None else [until]), [], [], wait)[0]:
            raise Disconnected

    def upload(self) -> Iterator[bytes]:
        """Ask for the bytes that the controller holds ready for this call."""
        self.send(wire.UploadRequest())
        while True:
            frame = self.receive()
            if frame is None:
                raise Disconnected
            if not frame[1]:
                return
            yield frame[1]


def _processors_are_taken() -> bool:
    """By the count of threads that could run. The load average would include those that wait for a hung disk."""
    with contextlib.suppress(OSError), open("/proc/loadavg") as stream:
        return int(stream.read().split()[3].partition("/")[0]) > len(os.sched_getaffinity(0))
    return False
