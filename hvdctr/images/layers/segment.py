"""A layer packed for squashfs: its data blocks, ready to be copied into an image, and an index of its entries.

    data blocks | index | trailer

A file of a block or more is a run of blocks. Smaller files share fragment blocks.
"""

import collections
import marshal
import os
import struct
from array import array
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from typing import BinaryIO, NamedTuple

from isal.isal_zlib import crc32

from hvdctr.images import limits
from hvdctr.images.layers.compress import BLOCK_SIZE, Compressor
from hvdctr.images.layers.tarstream import Buffer, TarStream

FORMAT = 1
_TRAILER = struct.Struct("<8sQII")  # magic, size of the data, its CRC, the index's CRC
_MAGIC = b"hvdseg%02d" % FORMAT
_ZEROS = bytes(BLOCK_SIZE)
_BLOCKS_PER_BATCH = 8


class Entry(NamedTuple):
    path: bytes
    kind: int
    mode: int
    mtime: int
    size: int
    target: bytes
    xattrs: tuple[tuple[bytes, bytes], ...]
    place: int  # a large file's first block, or a small file's fragment
    offset: int  # in the fragment


class DamagedSegment(Exception):
    """A cached segment does not match its checksums."""


class Segment:
    """A finished segment. It holds its file open, so it stays readable if the cache is pruned."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.words = array("I")  # each block's length word; 0 for a block of zeros
        self.fragments: list[tuple[int, int]] = []  # each fragment's block, and how many bytes it holds
        self._end = os.fstat(stream.fileno()).st_size - _TRAILER.size
        if self._end < 0:
            raise DamagedSegment(self)
        magic, self.size, self._data_crc, self._index_crc = _TRAILER.unpack(self.read(self._end, _TRAILER.size))
        if magic != _MAGIC or self.size > self._end:
            raise DamagedSegment(self)

    def read(self, position: int, size: int) -> bytes:
        return os.pread(self.stream.fileno(), size, position)

    def load_index(self) -> Iterator[Entry]:
        """Fill in `words` and `fragments`, and give the entries, which are too many to keep."""
        index = self.read(self.size, self._end - self.size)
        if crc32(index) != self._index_crc:
            raise DamagedSegment(self)
        entries, words, self.fragments = marshal.loads(index)
        self.words = array("I", words)
        return map(Entry._make, entries)

    def data(self) -> Iterator[tuple[int, memoryview]]:
        """Yield the data in pieces with their positions, reusing one buffer. The checksum is verified at the end."""
        buffer, crc = memoryview(bytearray(1 << 20)), 0
        for position in range(0, self.size, len(buffer)):
            piece = buffer[: self.size - position]
            os.preadv(self.stream.fileno(), [piece], position)
            crc = crc32(piece, crc)
            yield position, piece
        if crc != self._data_crc:
            raise DamagedSegment(self)


class _BlockWriter:
    """Compresses blocks on a pool of threads, and writes them in their order."""

    def __init__(self, stream: BinaryIO, compressor: Compressor, pool: Executor, depth: int) -> None:
        self._stream, self._compressor, self._pool, self._depth = stream, compressor, pool, depth
        self._batch: list[Buffer] = []
        self._pending: collections.deque[Future[tuple[bytes, list[int]]]] = collections.deque()
        self.words = array("I")
        self.count = self.crc = 0

    def add(self, block: Buffer) -> None:
        self._batch.append(block)
        self.count += 1
        if len(self._batch) == _BLOCKS_PER_BATCH:
            self.flush(self._depth)

    def flush(self, leave: int = 0) -> None:
        self._pending.append(self._pool.submit(self._pack, self._batch))
        self._batch = []
        while len(self._pending) > leave:
            data, words = self._pending.popleft().result()
            self._stream.write(data)
            self.crc = crc32(data, self.crc)
            self.words.extend(words)

    def _pack(self, batch: list[Buffer]) -> tuple[bytes, list[int]]:
        packed = [self._compressor.pack(block) if block else (b"", 0) for block in batch]
        return b"".join([data for data, _ in packed]), [word for _, word in packed]


def pack(
    chunks: Iterator[bytes],
    stream: BinaryIO,
    compressor: Compressor,
    pool: Executor,
    depth: int,
    most_bytes: int,
    tally: limits.Tally,
) -> None:
    """Write the segment of a tar stream. Up to `depth` batches of blocks wait on the pool."""
    blocks = _BlockWriter(stream, compressor, pool, depth)
    tar = TarStream(chunks)
    entries: list[tuple[object, ...]] = []
    fragments: list[tuple[int, int]] = []
    fragment = bytearray()
    unpacked = 0

    def end_fragment() -> None:
        fragments.append((blocks.count, len(fragment)))
        blocks.add(bytes(fragment))
        fragment.clear()

    for member in tar:
        size, place, offset = member.size, 0, 0
        unpacked += size
        if unpacked > most_bytes:
            raise limits.exceeded("its unpacked size", most_bytes, "bytes")
        attributes = sum(len(name) + len(value) for name, value in member.xattrs) if member.xattrs else 0
        tally.add(len(member.path) + len(member.target) + attributes)
        if len(member.path) > limits.PATH_BYTES or len(member.target) > limits.PATH_BYTES:
            raise limits.exceeded("a path in it", limits.PATH_BYTES, "bytes")
        if size >= BLOCK_SIZE:
            place = blocks.count
            for left in range(size, 0, -BLOCK_SIZE):
                block = tar.read(min(left, BLOCK_SIZE))
                blocks.add(b"" if _ZEROS.startswith(block) else block)
        elif size:
            if len(fragment) + size > BLOCK_SIZE:
                end_fragment()
            place, offset = len(fragments), len(fragment)
            fragment += tar.read(size)
        entries.append(
            (member.path, member.kind, member.mode, member.mtime, size, member.target, member.xattrs, place, offset)
        )
    if fragment:
        end_fragment()
    blocks.flush()
    data_size = stream.tell()
    index = marshal.dumps((entries, blocks.words.tobytes(), fragments))
    stream.write(index)
    stream.write(_TRAILER.pack(_MAGIC, data_size, blocks.crc, crc32(index)))
    stream.flush()
