"""The compressors that we write squashfs blocks with."""

import struct
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import lz4.block
import zstandard

from hvdctr.images.layers.tarstream import Buffer
from hvdctr.remote.squashfs import sqshformat as fmt

BLOCK_SIZE = 128 << 10
_per_thread = threading.local()


@dataclass(frozen=True)
class Compressor:
    format: str  # as the superblock names it
    version: str  # whatever decides the bytes that it writes: a part of each cache key
    compress: Callable[[Buffer], Buffer]
    decompress: Callable[[bytes], bytes]
    options: bytes = b""

    def pack(self, block: Buffer) -> tuple[Buffer, int]:
        """A data block as it is stored, and its length word."""
        packed = self.compress(block)
        return (packed, len(packed)) if len(packed) < len(block) else (block, len(block) | fmt.DATA_STORED)

    def unpack(self, stored: bytes, word: int) -> bytes:
        return stored if word & fmt.DATA_STORED else self.decompress(stored)


def _zstd(block: Buffer) -> bytes:
    if not hasattr(_per_thread, "zstd"):
        _per_thread.zstd = zstandard.ZstdCompressor(level=1)
    packed: bytes = _per_thread.zstd.compress(block)
    return packed


COMPRESSORS = {
    "zstd": Compressor("zstd", "zstd1-" + ".".join(map(str, zstandard.ZSTD_VERSION)), _zstd, zstandard.decompress),
    "gzip": Compressor("gzip", f"gzip1-{zlib.ZLIB_RUNTIME_VERSION}", lambda b: zlib.compress(b, 1), zlib.decompress),
    "lz4": Compressor(
        "lz4",
        f"lz4-{lz4.library_version_string()}",
        lambda block: lz4.block.compress(block, store_size=False),
        lambda stored: lz4.block.decompress(stored, uncompressed_size=BLOCK_SIZE),
        options=struct.pack("<II", 1, 0),  # lz4 alone must state its format version
    ),
    "none": Compressor("gzip", "none", lambda block: block, bytes),
}
