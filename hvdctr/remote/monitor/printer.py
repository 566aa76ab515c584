"""A job's output, with every line tagged by its rank."""

import re
import time
from pathlib import Path
from typing import BinaryIO, Callable, Dict, Mapping, Optional, Set, Tuple

HOLD_SECONDS = 0.2  # how long the start of a line waits for its end
# Buffers cut bulk output in the middle of lines, and on a busy machine the rest may be seconds late.
_BULK_BYTES, _BULK_HOLD_SECONDS = 2048, 5.0
_LONGEST_HELD = 1 << 16
_BREAK = re.compile(rb"(\n|\r(?!\n))(?!\Z)")

Writer = Tuple[Optional[int], str]  # a rank, or None for mpirun itself; and "stdout" or "stderr"


class Printer:
    """Tags each line with its rank, and never mixes ranks. An unfinished line is shown after a moment."""

    def __init__(
        self,
        streams: Mapping[str, BinaryIO],
        reword: Callable[[bytes], bytes] = bytes,
        timestamps: bool = False,
        folder: Optional[Path] = None,
        appends: bool = False,
    ) -> None:
        """`appends`: the folder's files are an earlier attempt's, and stay."""
        self._appends = appends
        self._timestamps = timestamps
        self._folder = folder  # gets each rank's output as it was written
        self._files: Set[Writer] = set()
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        self._streams = streams
        self.reword = reword  # for mpirun's own messages
        self._held: Dict[Writer, Tuple[bytes, float]] = {}
        self._bulk_until: Dict[Writer, float] = {}
        self._open: Optional[Tuple[Writer, bytes]] = None  # who left the last line unfinished, and its last byte

    def save(self, writer: Writer, data: bytes) -> None:
        if self._folder and writer[0] is not None:
            path = self._folder / f"rank.{writer[0]}" / writer[1]
            path.parent.mkdir(exist_ok=True)
            mode = "ab" if self._appends or writer in self._files else "wb"
            with path.open(mode) as stream:  # not held open: ranks may be thousands
                stream.write(data)
            self._files.add(writer)

    def feed(self, writer: Writer, data: bytes) -> None:
        held, since = self._held.pop(writer, (b"", time.monotonic()))
        if len(data) >= _BULK_BYTES:
            self._bulk_until[writer] = time.monotonic() + _BULK_HOLD_SECONDS
        data = held + data
        end = len(data) if len(data) > _LONGEST_HELD and b"\n" not in data else data.rfind(b"\n") + 1
        self._write(writer, data[:end])
        if end < len(data):
            self._held[writer] = (data[end:], time.monotonic() if end else since)

    def release(self, at_once: bool = False) -> None:
        """Show the unfinished lines that have waited long enough. A progress bar never waits for the rest of a bulk."""
        for writer, (data, since) in list(self._held.items()):
            due = max(since + HOLD_SECONDS, 0 if b"\r" in data else self._bulk_until.get(writer, 0))
            if at_once or time.monotonic() >= due:
                del self._held[writer]
                self._write(writer, data)

    def finish(self) -> None:
        self.release(at_once=True)
        self._end_line()

    def _end_line(self) -> None:
        if self._open:
            self._emit(self._open[0], b"\n")
            self._open = None

    def _write(self, writer: Writer, data: bytes) -> None:
        rank = writer[0]
        tag, data = (b"", self.reword(data)) if rank is None else (b"[%d] " % rank, data)
        if not data:
            return
        tag += time.strftime("%Y-%m-%d %H:%M:%S ").encode() if self._timestamps else b""
        if self._open and self._open[0] != writer:
            self._end_line()
        fresh = self._open is None or (self._open[1] == b"\r" and not data.startswith(b"\n"))
        self._emit(writer, (tag if fresh else b"") + _BREAK.sub(rb"\g<1>" + tag, data))
        self._open = None if data.endswith(b"\n") else (writer, data[-1:])

    def _emit(self, writer: Writer, data: bytes) -> None:
        self._streams[writer[1]].write(data)
        self._streams[writer[1]].flush()
