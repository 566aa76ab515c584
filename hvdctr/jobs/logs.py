"""Reading a log of any size, in little memory."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

_BLOCK = 1 << 16
_POLL_SECONDS = 0.2
_ASK_SECONDS = 2.0


def _tag(rank: int | None) -> bytes:
    return b"" if rank is None else b"[%d] " % rank


def of_rank(chunks: Iterable[bytes], rank: int | None) -> Iterator[bytes]:
    """The lines that have this rank's tag. The chunks may be cut anywhere."""
    if rank is None:
        yield from chunks
        return
    tag, head = _tag(rank), b""
    wanted: bool | None = None  # of the line that we are in; None until its tag is whole
    for chunk in chunks:
        kept = []
        for piece in re.findall(rb"[^\n]*\n|[^\n]+", chunk):
            if wanted is None:
                head = piece = head + piece
                if len(head) < len(tag) and not head.endswith(b"\n"):
                    continue
                wanted, head = head.startswith(tag), b""
            kept += [piece] if wanted else []
            wanted = None if piece.endswith(b"\n") else wanted
        yield b"".join(kept)


def _start_of_last(stream: BinaryIO, count: int, tag: bytes) -> int:
    end = size = stream.seek(0, os.SEEK_END)
    while count and end:
        start = stream.seek(max(end - _BLOCK, 0))
        block, at = stream.read(end - start + len(tag)), end - start
        while (at := block.rfind(b"\n", 0, at)) >= 0:
            if start + at + 1 < size and block.startswith(tag, at + 1) and not (count := count - 1):
                return start + at + 1
        end = start
    return end


def read(path: Path, rank: int | None, tail: int | None, goes_on: Callable[[], bool]) -> Iterator[bytes]:
    """Read a log, or its last lines, and go on following it for as long as `goes_on` says so."""

    def chunks(stream: BinaryIO) -> Iterator[bytes]:
        while goes_on():
            until = time.monotonic() + _ASK_SECONDS
            while time.monotonic() < until:
                yield from iter(lambda: stream.read(_BLOCK), b"")
                time.sleep(_POLL_SECONDS)
        yield from iter(lambda: stream.read(_BLOCK), b"")

    if path.exists():
        with path.open("rb") as stream:
            stream.seek(0 if tail is None else _start_of_last(stream, tail, _tag(rank)))
            yield from of_rank(chunks(stream), rank)
