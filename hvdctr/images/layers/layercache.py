"""Layers as segments: read, verified and packed side by side, and kept by digest."""

import contextlib
import hashlib
import marshal
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from pathlib import Path

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.core.parallel import read_ahead, run_all
from hvdctr.images import limits
from hvdctr.images.layers import segment
from hvdctr.images.layers.compress import Compressor
from hvdctr.images.layers.inflate import Damaged, inflated
from hvdctr.images.layers.segment import DamagedSegment, Segment
from hvdctr.images.source import Layer
from hvdctr.remote.common import folders
from hvdctr.remote.common.files import atomic_file

_LAYERS_AT_ONCE = 6
_CHUNKS_AHEAD = 4  # one thread fetches and inflates a layer while another hashes and parses it
_MOST_COMPRESSING_THREADS = 16
_REFETCH = "get the image again; if that gives the same error, it was damaged when it was made or pushed"


def folder() -> Path:
    return folders.cache() / "layers"


def _path(key: str, compressor: Compressor) -> Path:
    return folder() / f"{key.replace(':', '-')}.{compressor.version}.v{segment.FORMAT}-{marshal.version}"


def has(key: str, compressor: Compressor) -> bool:
    return _path(key, compressor).exists()


class LayerCache:
    def __init__(self, compressor: Compressor, opened: contextlib.ExitStack) -> None:
        self._compressor = compressor
        self._opened = opened
        self._cancelled = threading.Event()
        self._threads = min(len(os.sched_getaffinity(0)), _MOST_COMPRESSING_THREADS)
        self.segments: dict[str, Segment] = {}
        folder().mkdir(parents=True, exist_ok=True)

    def _path(self, key: str) -> Path:
        return _path(key, self._compressor)

    def missing(self, layers: Sequence[Layer]) -> list[Layer]:
        """Open the segments that are cached, and return the other layers, largest first."""
        unique = {layer.key: layer for layer in layers}
        for key in unique.keys() - self.segments.keys():
            with contextlib.suppress(FileNotFoundError, DamagedSegment):
                self.segments[key] = Segment(self._opened.enter_context(self._path(key).open("rb")))
        return sorted((layer for key, layer in unique.items() if key not in self.segments), key=lambda it: -it.size)

    def discard(self, damaged: Segment) -> None:
        for key in [key for key, each in self.segments.items() if each is damaged]:
            del self.segments[key]
            self._path(key).unlink(missing_ok=True)

    def fill(self, layers: Sequence[Layer]) -> None:
        tally = limits.Tally()
        with ThreadPoolExecutor(self._threads) as pool:
            run_all(lambda layer: self._pack(layer, pool, tally), layers, _LAYERS_AT_ONCE, self._cancelled)

    def _pack(self, layer: Layer, pool: Executor, tally: limits.Tally) -> None:
        most = limits.unpacked_bytes(layer.size)
        with (
            blamed_on(layer.name),
            report.progress(layer.name, layer.size or None) as advance,
            atomic_file(self._path(layer.key)) as stream,
        ):
            stored = _verified(self._with_progress(layer.read(), advance), layer.digest, "its bytes have")
            # Sizes in headers are checked as they come. This bounds the rest: headers, and bytes after the end marker.
            bounded = limits.bounded(inflated(stored), "its tar stream", 2 * most)
            with contextlib.closing(read_ahead(bounded, _CHUNKS_AHEAD)) as plain:
                tar = _verified(plain, layer.diff_id, "unpacked, it has")
                segment.pack(tar, stream, self._compressor, pool, self._threads + 2, most, tally)
            kept = os.fdopen(os.dup(stream.fileno()), "rb")
            self.segments[layer.key] = Segment(self._opened.enter_context(kept))

    def _with_progress(self, chunks: Iterator[bytes], advance: report.Advance) -> Iterator[bytes]:
        for chunk in chunks:
            if self._cancelled.is_set():
                raise CancelledError
            advance(len(chunk))
            yield chunk


@contextlib.contextmanager
def blamed_on(culprit: str) -> Iterator[None]:
    """Put a layer's name in front of any error."""
    try:
        yield
    except Damaged as problem:
        raise HvdctrError(f"{culprit} cannot be used: {problem}", _REFETCH) from None
    except HvdctrError as error:
        raise HvdctrError(f"{culprit}: {error.fact}", error.fix, detail=error.detail) from None


def _verified(chunks: Iterator[bytes], expected: str | None, subject: str) -> Iterator[bytes]:
    if expected is None:
        yield from chunks
        return
    algorithm = expected.partition(":")[0]
    digest = hashlib.new(algorithm)
    for chunk in chunks:
        digest.update(chunk)
        yield chunk
    if f"{algorithm}:{digest.hexdigest()}" != expected:
        raise Damaged(f"{subject} the digest {algorithm}:{digest.hexdigest()}, not {expected}")
