"""A parcel: the contents of some of an image's files, in the blocks in which the image stores them."""

import hashlib
import os
import struct
import zlib
from typing import BinaryIO, Dict, Iterable, Iterator, Sequence, Tuple

from . import sqshformat as fmt
from .decompress import decompressor
from .reader import Image, Inode

_HEAD = struct.Struct("<HI")  # compressor, block size
_FILE = struct.Struct("<32sQII")  # content id, size, blocks, packed tail's length; then the blocks' lengths


def _begin_id(block_size: int, size: int, blocks: Sequence[int]) -> "hashlib._Hash":
    return hashlib.sha256(struct.pack(f"<IQ{len(blocks)}I", block_size, size, *blocks))


def content_id(image: Image, node: Inode) -> str:
    """Files with the same id have the same bytes. It is a digest of their blocks as stored, which is quick."""
    found = _begin_id(image.superblock.block_size, node.size, node.blocks)
    for block in image.stored_blocks(node):
        found.update(block)
    found.update(image.tail(node))
    return found.hexdigest()[:32]


def write(image: Image, files: Iterable[Tuple[str, Inode]]) -> Iterator[bytes]:
    """The parcel of these files, each given with its content id."""
    yield _HEAD.pack(image.superblock.compressor, image.superblock.block_size)
    for content, node in files:
        tail = zlib.compress(image.tail(node))
        yield _FILE.pack(content.encode(), node.size, len(node.blocks), len(tail))
        yield struct.pack(f"<{len(node.blocks)}I", *node.blocks)
        yield from image.stored_blocks(node)
        yield tail


class Parcel:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        compressor, self._block_size = _HEAD.unpack(stream.read(_HEAD.size))
        self._decompress = decompressor(fmt.COMPRESSORS[compressor])
        self._files: Dict[str, Tuple[int, int, Tuple[int, ...], int]] = {}
        for head in iter(lambda: stream.read(_FILE.size), b""):
            content, size, count, tail = _FILE.unpack(head)
            blocks = struct.unpack(f"<{count}I", stream.read(4 * count))
            self._files[content.decode()] = stream.tell(), size, blocks, tail
            stream.seek(sum(word % fmt.DATA_STORED for word in blocks) + tail, os.SEEK_CUR)

    def content(self, content: str) -> Iterator[bytes]:
        """A file's bytes. Raises ValueError at their end if they are not what the id stands for."""
        position, left, blocks, packed_tail = self._files[content]
        found = _begin_id(self._block_size, left, blocks)
        self._stream.seek(position)
        for word in blocks:
            stored, size = self._stream.read(word % fmt.DATA_STORED), min(left, self._block_size)
            found.update(stored)
            if word:
                yield stored if word & fmt.DATA_STORED else self._decompress(stored, self._block_size)
            else:
                yield bytes(size)
            left -= size
        tail = zlib.decompress(self._stream.read(packed_tail))
        found.update(tail)
        yield tail
        if found.hexdigest()[:32] != content:
            raise ValueError("a file that was sent is not the one that was asked for")
