"""Rank 0's input, with --stdin: a FIFO in the job's private folder."""

import contextlib
import os
import queue
import threading
import time
from pathlib import Path
from typing import Callable, Tuple

from ..common import wire


class RankInput:
    def __init__(self, fifo: Path) -> None:
        self._fifo = str(fifo)
        self._pieces: "queue.Queue[Tuple[bytes, Callable[[], None]]]" = queue.Queue()
        os.mkfifo(self._fifo, 0o600)
        threading.Thread(target=self._feed, daemon=True).start()

    def put(self, data: bytes, written: Callable[[], None]) -> None:
        """No bytes end the input."""
        self._pieces.put((data, written))

    def _feed(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # the job has ended
            fd = os.open(self._fifo, os.O_WRONLY)  # which waits for the rank
            while True:
                data, written = self._pieces.get()
                if not data:
                    break
                while not _is_written(fd, data):
                    time.sleep(0.2)
                written()
            while True:  # a rank that is started again finds the input's end, and does not wait for it
                os.close(fd)
                time.sleep(0.2)
                fd = os.open(self._fifo, os.O_WRONLY)


def _is_written(fd: int, data: bytes) -> bool:
    """False while nobody reads, as between a rank's end and its restart."""
    with contextlib.suppress(BrokenPipeError):
        wire.write_all(fd, data)
        return True
    return False
