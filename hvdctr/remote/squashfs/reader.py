"""Reads a squashfs image, bare or in a SIF file. The image is not trusted: no name in it can lead outside a tree."""

import contextlib
import functools
import os
import stat
import struct
from typing import Any, Dict, Iterator, List, Optional, Tuple

from ..common.errors import HvdctrError
from . import sif
from . import sqshformat as fmt
from .decompress import decompressor

_MOST_SYMLINKS = 40
_DOT_ENTRIES = 3  # a directory's size counts "." and "..", which are not stored
_LONGEST_NAME = 255
_LONGEST_PATH = 4095
_MOST_XATTR_BYTES = 1 << 24  # of one inode
_FORMS = "make one with `hvdctr build`, `hvdctr import` or `enroot import`"


class Inode:
    __slots__ = (
        "blocks",
        "fragment",
        "gid",
        "mode",
        "mtime",
        "number",
        "offset",
        "size",
        "start",
        "target",
        "uid",
        "xattrs",
    )

    def __init__(self, mode: int, uid: int, gid: int, mtime: int, number: int) -> None:
        self.mode, self.uid, self.gid, self.mtime, self.number = mode, uid, gid, mtime, number
        self.size = self.start = self.offset = 0
        self.fragment = self.xattrs = fmt.NONE
        self.blocks: Tuple[int, ...] = ()
        self.target = b""


class _Cursor:
    """A position in a table, which is a chain of separately compressed blocks."""

    def __init__(self, image: "Image", block: int, offset: int) -> None:
        self._image = image
        self._data, self._next = image.metadata_block(block)
        self._offset = offset

    def read(self, size: int) -> bytes:
        first = self._data[self._offset : self._offset + size]
        self._offset += len(first)
        if len(first) == size:
            return first
        parts = [first]
        size -= len(first)
        while size:
            self._data, self._next = self._image.metadata_block(self._next)
            parts.append(self._data[:size])
            self._offset = len(parts[-1])
            size -= self._offset
        return b"".join(parts)

    def unpack(self, layout: struct.Struct) -> Tuple[int, ...]:
        return layout.unpack(self.read(layout.size))


class Image:
    """An open image; use it in a `with` block, which turns any damage found into an error. Threads may share it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._start, self.architecture = 0, ""  # a SIF file tells both
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.metadata_block = functools.lru_cache(1024)(self._metadata_block)
        self._fragment = functools.lru_cache(32)(self._read_fragment)
        self._id = functools.lru_cache(None)(self._read_id)
        self._listing = functools.lru_cache(64)(self._listing_at)
        with contextlib.ExitStack() as failed:
            failed.push(self)
            self.superblock = self._read_superblock()
            self.compression = fmt.COMPRESSORS[self.superblock.compressor]
            self._decompress = decompressor(self.compression)
            self.root = self.inode(self.superblock.root_inode)
            if not stat.S_ISDIR(self.root.mode):
                raise ValueError("its root is not a directory")
            failed.pop_all()

    def __enter__(self) -> "Image":
        return self

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        os.close(self._fd)
        if isinstance(error, (ValueError, IndexError, OverflowError, struct.error)):
            raise HvdctrError(f"{self.path} is damaged: {error}", "copy, import or build it again") from None

    def _read_superblock(self) -> fmt.Superblock:
        found = os.fstat(self._fd)
        head = os.pread(self._fd, fmt.SUPERBLOCK.size, 0) if stat.S_ISREG(found.st_mode) else b""
        if sif.is_sif(head):
            root = sif.root_partition(self._fd, self.path)
            self._start, self.architecture = root.offset, sif.ARCHITECTURES.get(root.architecture, "")
            head = os.pread(self._fd, fmt.SUPERBLOCK.size, self._start)
        if not head.startswith(fmt.MAGIC):
            raise HvdctrError(f"{self.path} is not a squashfs image", _FORMS)
        block = fmt.Superblock(*fmt.SUPERBLOCK.unpack(head))
        if block.major != 4:
            raise HvdctrError(f"{self.path} is in squashfs format {block.major}, not 4", _FORMS)
        if self._start + block.bytes_used > found.st_size:
            raise ValueError(f"it is cut short, at {found.st_size:,} of {self._start + block.bytes_used:,} bytes")
        if block.block_size != 1 << block.block_log or not 12 <= block.block_log <= 20:
            raise ValueError("its block size is impossible")
        if block.compressor not in fmt.COMPRESSORS:
            raise ValueError("it names no known compression")
        return block

    def _bytes(self, position: int, size: int) -> bytes:
        if position + size > self.superblock.bytes_used:
            raise ValueError("it points past its end")
        return os.pread(self._fd, size, self._start + position)

    def _metadata_block(self, position: int) -> Tuple[bytes, int]:
        (word,) = fmt.U16.unpack(self._bytes(position, 2))
        data = self._bytes(position + 2, word & ~fmt.METADATA_STORED)
        block = data if word & fmt.METADATA_STORED else self._decompress(data, fmt.METADATA_BLOCK)
        if not block:
            raise ValueError("a table has an empty block")
        return block, position + 2 + len(data)

    def _row(self, table: int, layout: struct.Struct, index: int) -> Tuple[int, ...]:
        block, offset = divmod(index * layout.size, fmt.METADATA_BLOCK)
        (position,) = fmt.U64.unpack(self._bytes(table + 8 * block, 8))
        return _Cursor(self, position, offset).unpack(layout)

    def _read_id(self, index: int) -> int:
        return self._row(self.superblock.id_table, fmt.U32, index)[0]

    def inode(self, reference: int) -> Inode:
        cursor = _Cursor(self, self.superblock.inode_table + (reference >> 16), reference & 0xFFFF)
        code, mode, uid, gid, mtime, number = cursor.unpack(fmt.INODE)
        if not 1 <= code <= 2 * fmt.EXTENDED:
            raise ValueError("an inode has no known type")
        extended, kind = code > fmt.EXTENDED, fmt.KINDS[(code - 1) % fmt.EXTENDED]
        node = Inode(kind | stat.S_IMODE(mode), self._id(uid), self._id(gid), mtime, number)
        if kind == stat.S_IFDIR and extended:
            _, node.size, node.start, _, _, node.offset, node.xattrs = cursor.unpack(fmt.EXTENDED_DIRECTORY)
        elif kind == stat.S_IFDIR:
            node.start, _, node.size, node.offset, _ = cursor.unpack(fmt.DIRECTORY)
        elif kind == stat.S_IFREG:
            if extended:
                node.start, node.size, _, _, node.fragment, node.offset, node.xattrs = cursor.unpack(fmt.EXTENDED_FILE)
            else:
                node.start, node.fragment, node.offset, node.size = cursor.unpack(fmt.FILE)
            count, tail = divmod(node.size, self.superblock.block_size)
            if tail and node.fragment == fmt.NONE:
                count += 1
            node.blocks = struct.unpack(f"<{count}I", cursor.read(4 * count))
        elif kind == stat.S_IFLNK:
            length = cursor.unpack(fmt.SYMLINK)[1]
            if not 0 < length <= _LONGEST_PATH:
                raise ValueError("a symbolic link has an impossible length")
            node.target = cursor.read(length)
            node.xattrs = cursor.unpack(fmt.U32)[0] if extended else fmt.NONE
        return node

    def listing(self, directory: Inode) -> Dict[bytes, int]:
        """A directory's names, each with its inode's reference."""
        return self._listing(directory.start, directory.offset, directory.size - _DOT_ENTRIES)

    def _listing_at(self, start: int, offset: int, left: int) -> Dict[bytes, int]:
        if left <= 0:
            return {}
        cursor = _Cursor(self, self.superblock.directory_table + start, offset)
        found: Dict[bytes, int] = {}
        while left > 0:
            more, block, _ = cursor.unpack(fmt.DIRECTORY_RUN)
            left -= fmt.DIRECTORY_RUN.size
            for _ in range(more + 1):
                offset, _, _, length = cursor.unpack(fmt.DIRECTORY_ENTRY)
                name = cursor.read(length + 1)
                if name in found or name in (b".", b"..") or b"/" in name or b"\0" in name or length >= _LONGEST_NAME:
                    raise ValueError(f"a directory has the impossible entry {name[:60]!r}")
                found[name] = block << 16 | offset
                left -= fmt.DIRECTORY_ENTRY.size + len(name)
        return found

    def walk(self) -> Iterator[Tuple[bytes, Inode]]:
        """Every entry below the root with its relative path, each directory before what it holds."""
        pending = [(b"", self.root)]
        seen = {(self.root.start, self.root.offset)}  # by listing: many inodes that shared one would multiply it
        while pending:
            prefix, directory = pending.pop()
            for name, reference in self.listing(directory).items():
                node = self.inode(reference)
                if len(prefix) + len(name) > _LONGEST_PATH:
                    raise ValueError(f"a path is longer than {_LONGEST_PATH:,} bytes")
                yield prefix + name, node
                if stat.S_ISDIR(node.mode) and node.size > _DOT_ENTRIES:
                    if (node.start, node.offset) in seen:
                        raise ValueError("a directory is in two places")
                    seen.add((node.start, node.offset))
                    pending.append((prefix + name + b"/", node))

    def find(self, path: str) -> Optional[Inode]:
        """The inode at a path, following symbolic links inside the image."""
        trail: List[Inode] = [self.root]
        names = os.fsencode(path).split(b"/")[::-1]
        followed = 0
        while names:
            name = names.pop()
            if name == b"..":
                trail = trail[:-1] or trail
            elif name not in (b"", b"."):
                reference = self.listing(trail[-1]).get(name) if stat.S_ISDIR(trail[-1].mode) else None
                if reference is None or followed > _MOST_SYMLINKS:
                    return None
                node = self.inode(reference)
                if stat.S_ISLNK(node.mode):
                    followed += 1
                    names += node.target.split(b"/")[::-1]
                    trail = trail[:1] if node.target.startswith(b"/") else trail
                else:
                    trail.append(node)
        return trail[-1]

    def names_in(self, folder: str) -> List[str]:
        """The sorted names in the directory at a path; none if there is no directory."""
        node = self.find(folder)
        return sorted(map(os.fsdecode, self.listing(node))) if node and stat.S_ISDIR(node.mode) else []

    def _data_block(self, position: int, word: int) -> bytes:
        data = self._bytes(position, word % fmt.DATA_STORED)
        return data if word & fmt.DATA_STORED else self._decompress(data, self.superblock.block_size)

    def _read_fragment(self, index: int) -> bytes:
        return self._data_block(*self._row(self.superblock.fragment_table, fmt.FRAGMENT, index)[:2])

    def content(self, node: Inode) -> Iterator[bytes]:
        """A file's bytes, block by block."""
        position, left = node.start, node.size
        for word in node.blocks:
            size = min(left, self.superblock.block_size)
            yield _exactly(self._data_block(position, word) if word else bytes(size), size)
            position += word % fmt.DATA_STORED
            left -= size
        if left:
            yield self.tail(node)

    def stored_blocks(self, node: Inode) -> Iterator[bytes]:
        """A file's own blocks, still compressed."""
        position = node.start
        for word in node.blocks:
            yield self._bytes(position, word % fmt.DATA_STORED)
            position += word % fmt.DATA_STORED

    def tail(self, node: Inode) -> bytes:
        """What a file has after its own blocks, in a fragment that it shares with others."""
        size = node.size - len(node.blocks) * self.superblock.block_size
        return _exactly(self._fragment(node.fragment)[node.offset : node.offset + size], size) if size > 0 else b""

    def text(self, path: str, limit: int = 1 << 24) -> Optional[str]:
        node = self.find(path)
        if node is None or not stat.S_ISREG(node.mode) or node.size > limit:
            return None
        return os.fsdecode(b"".join(self.content(node)))

    def xattrs(self, node: Inode) -> Dict[bytes, bytes]:
        table = self.superblock.xattr_table
        if node.xattrs == fmt.NONE or table == fmt.NO_TABLE:
            return {}
        pairs = fmt.XATTR_TABLE.unpack(self._bytes(table, fmt.XATTR_TABLE.size))[0]
        first, count, _ = self._row(table + fmt.XATTR_TABLE.size, fmt.XATTR_SET, node.xattrs)
        cursor = _Cursor(self, pairs + (first >> 16), first & 0xFFFF)
        found = {}
        room = _MOST_XATTR_BYTES

        def value_at(place: _Cursor) -> bytes:
            nonlocal room
            (size,) = place.unpack(fmt.U32)
            room -= _LONGEST_NAME + size
            if room < 0:
                raise ValueError("an entry has impossibly large attributes")
            return place.read(size)

        for _ in range(count):
            prefix, length = cursor.unpack(fmt.XATTR_NAME)
            name = fmt.XATTR_PREFIXES[prefix & 0xFF] + cursor.read(length)
            value = value_at(cursor)
            if prefix & fmt.XATTR_ELSEWHERE:
                (place,) = fmt.U64.unpack(value)
                value = value_at(_Cursor(self, pairs + (place >> 16), place & 0xFFFF))
            found[name] = value
        return found


def _exactly(block: bytes, size: int) -> bytes:
    if len(block) != size:
        raise ValueError("a block of a file has the wrong size")
    return block
