"""Block decompressors that need nothing installed: Python's own, or the system's libraries through ctypes."""

import ctypes
import zlib
from typing import Any, Callable, Dict, Type

from ..common.errors import HvdctrError
from . import lzo

# Takes a block and the most that it may hold. Raises ValueError if it is damaged.
Decompress = Callable[[bytes, int], bytes]
_MOST_XZ_MEMORY = 128 << 20  # a block's header can ask for 4 GiB; mksquashfs's ask for 1 MiB at most


def _inflate(stream: Any, damage: Type[Exception], data: bytes, limit: int) -> bytes:
    try:
        block = stream.decompress(data, limit + 1)
    except damage as error:
        raise ValueError(error) from None
    return _checked(block, len(block) if stream.eof else -1, limit)


def _gzip() -> Decompress:
    return lambda data, limit: _inflate(zlib.decompressobj(), zlib.error, data, limit)


def _xz() -> Decompress:
    import lzma

    return lambda data, limit: _inflate(lzma.LZMADecompressor(memlimit=_MOST_XZ_MEMORY), lzma.LZMAError, data, limit)


def _zstd() -> Decompress:
    function = ctypes.CDLL("libzstd.so.1").ZSTD_decompress
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t)
    function.restype = ctypes.c_ssize_t

    def run(data: bytes, limit: int) -> bytes:
        buffer = ctypes.create_string_buffer(limit)
        return _checked(buffer, function(buffer, limit, data, len(data)), limit)

    return run


def _lz4() -> Decompress:
    function = ctypes.CDLL("liblz4.so.1").LZ4_decompress_safe

    def run(data: bytes, limit: int) -> bytes:
        buffer = ctypes.create_string_buffer(limit)
        return _checked(buffer, function(data, buffer, len(data), limit), limit)

    return run


def _lzo() -> Decompress:
    try:
        function = ctypes.CDLL("liblzo2.so.2").lzo1x_decompress_safe
    except OSError:
        return lzo.decompress

    def run(data: bytes, limit: int) -> bytes:
        buffer, size = ctypes.create_string_buffer(limit), ctypes.c_ulong(limit)
        failed = function(data, ctypes.c_ulong(len(data)), buffer, ctypes.byref(size), None)
        return _checked(buffer, -1 if failed else size.value, limit)

    return run


def _checked(buffer: Any, size: int, limit: int) -> bytes:
    if not 0 <= size <= limit:
        raise ValueError("a block does not decompress")
    return bytes(memoryview(buffer)[:size])


_LOADERS: Dict[str, Callable[[], Decompress]] = {"gzip": _gzip, "xz": _xz, "zstd": _zstd, "lz4": _lz4, "lzo": _lzo}


def decompressor(name: str) -> Decompress:
    try:
        return _LOADERS[name]()
    except (KeyError, OSError, ImportError):
        raise HvdctrError(
            f"this machine cannot read images compressed with {name}",
            f"install the {name} library, or make the image again with --compression gzip",
        ) from None
