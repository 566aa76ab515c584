"""A tar reader for streams: ustar, GNU and PAX, with every form of sparse file.

Python's tarfile spends more time on a layer's headers than the rest of an import may take, keeps every member in
memory, and takes a damaged header for the end of the archive.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from hvdctr.images import limits
from hvdctr.images.layers.inflate import Damaged

FILE, HARD_LINK, SYMLINK, CHARACTER_DEVICE, BLOCK_DEVICE, DIRECTORY, FIFO = b"0123456"
_RECORD = 512
_END = bytes(_RECORD)
_HEADER = struct.Struct("100s8s16x12s12s8sB100s6s82x155s12x")
_OLD_FILE, _CONTIGUOUS_FILE, _GNU_SPARSE = b"\0" + b"7S"
_PAX, _SOLARIS_PAX, _GLOBAL_PAX, _LONG_NAME, _LONG_TARGET, _VOLUME_LABEL = b"xXgLKV"
_XATTR = b"SCHILY.xattr."
Buffer = bytes | memoryview


@dataclass(slots=True)
class Member:
    path: bytes
    kind: int
    mode: int
    mtime: int
    size: int  # of a file as it unpacks
    target: bytes
    xattrs: tuple[tuple[bytes, bytes], ...] = ()


class TarStream:
    """Iterate for the members. After each file, `read` must be called for exactly its size."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._view = memoryview(b"")
        self._at = 0
        self._extents: list[tuple[int, int]] | None = None  # a sparse file's unread (offset, length)s, last first
        self._position = 0

    def read(self, size: int) -> Buffer:
        """The next bytes of the current file."""
        if self._extents is None:
            return self._take(size)
        start, end = self._position, self._position + size
        self._position = end
        block = bytearray(size)
        while self._extents and self._extents[-1][0] < end:
            offset, length = self._extents.pop()
            count = min(length, end - offset)
            block[offset - start : offset - start + count] = self._take(count)
            if count < length:
                self._extents.append((end, length - count))
        return memoryview(block)

    def _take(self, size: int, may_end: bool = False) -> Buffer:
        end = self._at + size
        piece = self._view[self._at : end]
        if len(piece) == size:
            self._at = end
            return piece
        pieces = [piece]
        missing = size - len(piece)
        for chunk in self._chunks:
            self._view = memoryview(chunk)
            pieces.append(self._view[:missing])
            self._at = len(pieces[-1])
            missing -= self._at
            if not missing:
                return b"".join(pieces)
        self._view = memoryview(b"")
        rest = b"".join(pieces)
        if may_end and not rest.strip(b"\0"):
            return bytes(size)  # some writers leave out the last padding, or the end marker
        raise Damaged("its tar data is cut short")

    def __iter__(self) -> Iterator[Member]:
        extra: dict[bytes, bytes] = {}
        room = limits.HEADER_BYTES  # for all the extended headers of one member
        while (header := bytes(self._take(_RECORD, may_end=True))) != _END:
            name, mode, size_field, mtime, checksum, kind, target, magic, prefix = _HEADER.unpack(header)
            _verify(header, checksum)
            stored = _number(size_field)
            if kind in (_PAX, _SOLARIS_PAX, _GLOBAL_PAX, _LONG_NAME, _LONG_TARGET, _VOLUME_LABEL):
                if not 0 <= stored <= room:
                    raise limits.exceeded("an extended tar header", limits.HEADER_BYTES, "bytes")
                room -= _RECORD + stored
                self._extend(extra, kind, stored)
                continue
            name = name.partition(b"\0")[0]
            if prefix[0] and magic == b"ustar\0":
                name = prefix.partition(b"\0")[0] + b"/" + name
            member = Member(name, kind, _number(mode) & 0o7777, _number(mtime), stored, target.partition(b"\0")[0])
            if extra:
                _apply(extra, member)
            if kind in (_OLD_FILE, _CONTIGUOUS_FILE, _GNU_SPARSE):
                member.kind = DIRECTORY if kind == _OLD_FILE and member.path.endswith(b"/") else FILE
            elif not FILE <= kind <= FIFO:
                raise Damaged(f"{shown(member.path)} has the unknown tar type {chr(kind)!r}")
            stored = member.size = member.size if member.kind == FILE else 0
            if stored < 0:
                raise Damaged(f"{shown(member.path)} has a negative size")
            self._extents = None
            if kind == _GNU_SPARSE:
                self._begin_sparse(member, stored, _number(header[483:495]), self._old_sparse_map(header))
            elif member.kind == FILE and (size := extra.get(b"GNU.sparse.realsize", extra.get(b"GNU.sparse.size"))):
                numbers, used = self._pax_sparse_map(extra)
                self._begin_sparse(member, stored - used, _decimal(size), numbers)
            extra, room = {}, limits.HEADER_BYTES
            yield member
            self._take(-stored % _RECORD, may_end=True)
        if extra:
            raise Damaged("its tar data ends after an extended header")
        for _ in self._chunks:  # whoever hashes the stream must see all of it
            pass

    def _extend(self, extra: dict[bytes, bytes], kind: int, size: int) -> None:
        data = bytes(self._take(size + -size % _RECORD))[:size]
        if kind in (_LONG_NAME, _LONG_TARGET):
            extra[b"path" if kind == _LONG_NAME else b"linkpath"] = data.partition(b"\0")[0]
        elif kind in (_PAX, _SOLARIS_PAX):  # global records are passed over, as Docker and containerd do
            _read_pax(data, extra)

    def _old_sparse_map(self, header: bytes) -> list[int]:
        table, more = header[386:482], header[482]
        while more:
            if len(table) > limits.HEADER_BYTES:
                raise limits.exceeded("a sparse file's map", limits.HEADER_BYTES, "bytes")
            record = bytes(self._take(_RECORD))
            table, more = table + record[:504], record[504]
        used = [table[at : at + 24] for at in range(0, len(table), 24) if table[at]]
        return [_number(half) for pair in used for half in (pair[:12], pair[12:])]

    def _pax_sparse_map(self, extra: dict[bytes, bytes]) -> tuple[list[int], int]:
        """The map, and how many of the member's bytes it took: format 1.0 stores it before the data."""
        if extra.get(b"GNU.sparse.major") != b"1":
            return [_decimal(number) for number in extra.get(b"GNU.sparse.map", b"").split(b",") if number], 0
        text = bytes(self._take(_RECORD))
        count = 2 * _decimal(text.partition(b"\n")[0])
        missing = count + 1 - text.count(b"\n")
        while missing > 0:
            if len(text) > limits.HEADER_BYTES:
                raise limits.exceeded("a sparse file's map", limits.HEADER_BYTES, "bytes")
            text += self._take(_RECORD)
            missing -= text.count(b"\n", -_RECORD)
        return [_decimal(number) for number in text.split(b"\n")[1 : count + 1]], len(text)

    def _begin_sparse(self, member: Member, stored: int, size: int, numbers: list[int]) -> None:
        extents = list(zip(numbers[::2], numbers[1::2], strict=False))
        ends = [0, *(offset + length for offset, length in extents)]
        ordered = all(end <= offset and length >= 0 for end, (offset, length) in zip(ends, extents, strict=False))
        if not ordered or ends[-1] > size or sum(numbers[1::2]) != stored or len(numbers) % 2:
            raise Damaged(f"{shown(member.path)} has an impossible sparse map")
        member.size = size
        self._extents, self._position = extents[::-1], 0


def shown(path: bytes) -> str:
    """A path from an image, safe to print."""
    return repr(path[:200].decode(errors="replace"))


def _verify(header: bytes, checksum: bytes) -> None:
    # The low half of Adler-32 is one more than the sum of the bytes, as long as there are at most 256 of them.
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2 - sum(checksum) + 8 * 32
    try:
        stated = _number(checksum)
    except Damaged:
        stated = -1
    if stated != total and stated != total - 256 * sum(byte > 127 for byte in header):  # old tars add signed bytes
        raise Damaged("it is not tar data, or a tar header in it is damaged")


def _number(text: bytes) -> int:
    digits = text.strip(b" \0")
    if not digits.strip(b"01234567"):  # int() alone would also take -1, 1_0 and 0o7
        return int(digits or b"0", 8)
    if text[0] & 0x80:  # GNU's base 256, in which the next bit is the sign
        first = text[0] if text[0] & 0x40 else text[0] & 0x7F
        return int.from_bytes(bytes([first]) + text[1:], "big", signed=True)
    raise Damaged("a tar header has a malformed number")


def _decimal(text: bytes) -> int:
    if not text.removeprefix(b"-").isdigit() or len(text) > 24:
        raise Damaged("a PAX header has a malformed number")
    return int(text)


def _read_pax(data: bytes, extra: dict[bytes, bytes]) -> None:
    at = 0
    old_map = []
    while at < len(data) and data[at]:
        space = data.find(b" ", at, at + 24)
        end = at + _decimal(data[at:space] if space > 0 else b"")
        key, equals, value = data[space + 1 : end - 1].partition(b"=")
        if not equals or not space < end <= len(data) or data[end - 1] != ord("\n"):
            raise Damaged("a PAX header is malformed")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):  # format 0.0 repeats these keys
            old_map.append(value)
        else:
            extra[key] = value
        at = end
    if old_map:
        extra[b"GNU.sparse.map"] = b",".join(old_map)


def _apply(extra: dict[bytes, bytes], member: Member) -> None:
    member.path = extra.get(b"GNU.sparse.name") or extra.get(b"path") or member.path
    member.target = extra.get(b"linkpath") or member.target
    if b"\0" in member.path or b"\0" in member.target:
        raise Damaged(f"{shown(member.path)} has a NUL byte in its name or target")
    if extra.get(b"size"):
        member.size = _decimal(extra[b"size"])
    if extra.get(b"mtime"):
        member.mtime = _decimal(extra[b"mtime"].partition(b".")[0])
    member.xattrs = tuple(sorted((key[len(_XATTR) :], value) for key, value in extra.items() if key.startswith(_XATTR)))
