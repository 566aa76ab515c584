"""A queue of bytes on disk, between a writer that must not wait and a reader that may be stopped."""

import contextlib
import os
import tempfile
import threading

from hvdctr.remote.common import wire

MOST_BYTES = 256 << 20
_PIECE = 1 << 18


class Spool:
    """Passes bytes on to a descriptor. When it is full, or its disk is, writers wait until it is empty."""

    def __init__(self, destination: int, limit: int = MOST_BYTES) -> None:
        self._destination, self._limit = destination, limit
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._start = self._end = 0
        self._patience: float | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._pass_on, daemon=True).start()

    def put(self, data: bytes) -> None:
        """Queue some bytes. After `hurry` they may be dropped, but never only a part of them."""
        with self._changed:
            # If there is no room, wait for the reader. Bytes are then left only after `hurry`, and these are dropped.
            if self._append(data) or self.drain() or self._append(data):
                return
            with contextlib.suppress(OSError):  # the queue is empty and still has no room, so it is bypassed
                wire.write_all(self._destination, data)

    def _append(self, data: bytes) -> bool:
        with contextlib.suppress(OSError):
            if self._end + len(data) <= self._limit and os.pwrite(self._file.fileno(), data, self._end) == len(data):
                self._end += len(data)
                self._changed.notify_all()
                return True
        return False

    def hurry(self, seconds: float) -> None:
        """From now on, wait no longer than this for the reader."""
        with self._changed:
            self._patience = seconds
            self._changed.notify_all()

    def drain(self) -> int:
        """Wait until all is passed on, or for as long as `hurry` allows. Returns how many bytes are left."""
        with self._changed:
            self._changed.wait_for(lambda: not self._end or self._patience is not None)
            if not self._changed.wait_for(lambda: not self._end, self._patience):
                self._patience = 0
            return self._end - self._start

    def _pass_on(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._end)
                piece = os.pread(self._file.fileno(), min(self._end - self._start, _PIECE), self._start)
            with contextlib.suppress(OSError):  # a reader that has gone
                wire.write_all(self._destination, piece)
            with self._changed:
                self._start += len(piece)
                if self._start == self._end:
                    if self._end > _PIECE:
                        self._file.truncate(0)
                    self._start = self._end = 0
                self._changed.notify_all()
