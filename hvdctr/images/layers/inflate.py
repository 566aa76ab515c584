"""Decompressing a stream in bounded pieces. The format is told from its first bytes, since media types often lie."""

import bz2
import itertools
import lzma
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import zstandard
from isal import igzip_lib

from hvdctr.images.source import CHUNK

_SNIFF = 10
_ERRORS: Any = (igzip_lib.IsalError, zstandard.ZstdError, lzma.LZMAError)
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    "xz": lzma.LZMADecompressor,
    "bzip2": bz2.BZ2Decompressor,
}


class Damaged(Exception):
    """The bytes are not what their format requires. A caller that knows their name words the error."""


def compression_of(head: bytes) -> str | None:
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    if head.startswith(b"\x28\xb5\x2f\xfd") or (head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5):
        return "zstd"
    if head.startswith(b"\xfd7zXZ\0"):
        return "xz"
    return "bzip2" if head.startswith(b"BZh") and head[4:10] == b"1AY&SY" else None


def inflated(chunks: Iterator[bytes]) -> Iterator[bytes]:
    head = b""
    while len(head) < _SNIFF and (chunk := next(chunks, None)) is not None:
        head += chunk
    whole = itertools.chain([head], chunks)
    kind = compression_of(head)
    try:
        if kind is None:
            yield from whole
        elif kind == "zstd":
            yield from _zstd(whole)
        else:
            yield from _members(whole, _DECOMPRESSORS[kind])
    except _ERRORS as error:
        raise Damaged(f"its {kind} data is damaged ({error})") from None


def _members(chunks: Iterator[bytes], new: Callable[[], Any]) -> Iterator[bytes]:
    """Parallel compressors write several streams end to end, and some tools pad with zeros."""
    stream = None
    for data in chunks:
        while data or (stream and not stream.needs_input):
            if stream is None:
                data = data.lstrip(b"\0")
                if not data:
                    break
                stream = new()
            try:
                piece = stream.decompress(data, CHUNK)
            except OSError as error:  # how bz2 reports damage
                raise Damaged(f"its compressed data is damaged ({error})") from None
            data = b""
            if piece:
                yield piece
            if stream.eof:
                data, stream = stream.unused_data, None
    if stream:
        raise Damaged("its compressed data is cut short")


def _zstd(chunks: Iterator[bytes]) -> Iterator[bytes]:
    filled = filter(None, chunks)
    source: Any = SimpleNamespace(read=lambda _size: next(filled, b""))  # zstandard reads from a file
    reader = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
    while piece := reader.read(CHUNK):
        yield piece
