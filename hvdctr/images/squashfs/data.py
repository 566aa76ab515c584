"""The data half of a squashfs image: the blocks that the final tree still uses, copied from the layers' segments."""

import itertools
import os
from array import array
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import BinaryIO

from hvdctr.images.layers.compress import BLOCK_SIZE, Compressor
from hvdctr.images.layers.merge import Node
from hvdctr.images.layers.segment import Segment
from hvdctr.remote.squashfs import sqshformat as fmt


def block_count(node: Node) -> int:
    return (node.size + BLOCK_SIZE - 1) // BLOCK_SIZE


class DataWriter:
    """Copies files' blocks into the image, in the pool's threads, while the caller goes on to make the tables.

    It points each node at the copy: a small file's `place` becomes its fragment and `offset` its offset there, and a
    large file's `offset` becomes the position of its first block.
    """

    def __init__(
        self, stream: BinaryIO, compressor: Compressor, pool: Executor, advance: Callable[[int], None]
    ) -> None:
        self._stream, self._compressor, self._pool, self._advance = stream, compressor, pool, advance
        self.copies: list[Future[None]] = []
        self.fragments: list[tuple[int, int]] = []  # position and length word

    def copy(self, segment: Segment, files: Iterable[Node]) -> None:
        starts = array("Q", itertools.accumulate((word % fmt.DATA_STORED for word in segment.words), initial=0))
        runs: dict[int, list[Node]] = {}  # by first block; a layer that is listed twice can give a run two files
        shared: dict[int, list[Node]] = {}  # by fragment
        for node in files:
            group = runs if node.size >= BLOCK_SIZE else shared
            group.setdefault(node.place, []).append(node)
        whole: dict[int, list[Node]] = {}  # fragments whose every byte is still used, by block
        holed = []
        for fragment, nodes in sorted(shared.items()):
            block, size = segment.fragments[fragment]
            if sum({node.offset: node.size for node in nodes}.values()) == size:
                whole[block] = nodes
            else:
                holed.append((block, nodes))

        ranges: list[list[int]] = []
        position = first = self._stream.tell()
        for block in sorted([*runs, *whole]):
            if block in runs:
                start, end = starts[block], starts[block + block_count(runs[block][0])]
                for node in runs[block]:
                    node.offset = position
            else:
                start, end = starts[block], starts[block + 1]
                for node in whole[block]:
                    node.place = len(self.fragments)
                self.fragments.append((position, segment.words[block]))
            position += end - start
            if ranges and ranges[-1][1] == start:
                ranges[-1][1] = end
            else:
                ranges.append([start, end])
        self.copies.append(self._pool.submit(self._copy_ranges, segment, ranges, first))
        self._stream.seek(position)
        self._repack(segment, starts, holed)

    def _copy_ranges(self, segment: Segment, ranges: list[list[int]], target: int) -> None:
        ranges.reverse()
        for position, piece in segment.data():
            limit = position + len(piece)
            while ranges and ranges[-1][0] < limit:
                start, end = ranges[-1]
                rest = piece[max(start - position, 0) : end - position]
                while rest:
                    written = os.pwrite(self._stream.fileno(), rest, target)
                    rest, target = rest[written:], target + written
                if end > limit:
                    break
                ranges.pop()
            self._advance(len(piece))

    def _repack(self, segment: Segment, starts: "array[int]", holed: list[tuple[int, list[Node]]]) -> None:
        """Fragments that also hold deleted or replaced files are packed again, so that those bytes stay behind."""
        packed = bytearray()
        for block, nodes in holed:
            stored = segment.read(starts[block], starts[block + 1] - starts[block])
            try:
                old = self._compressor.unpack(stored, segment.words[block])
            except Exception:
                self.copies[-1].result()  # if the segment is damaged, the copy finds that out by its checksum
                raise
            for node in sorted(nodes, key=lambda node: node.offset):
                if len(packed) + node.size > BLOCK_SIZE:
                    self._write_fragment(packed)
                content = old[node.offset : node.offset + node.size]
                node.place, node.offset = len(self.fragments), len(packed)
                packed += content
        if packed:
            self._write_fragment(packed)

    def _write_fragment(self, content: bytearray) -> None:
        stored, word = self._compressor.pack(bytes(content))
        self.fragments.append((self._stream.tell(), word))
        self._stream.write(stored)
        content.clear()
