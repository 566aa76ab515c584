"""The tables of a squashfs image: inodes, directories, fragments, owners and extended attributes."""

import struct
from collections.abc import Iterable
from typing import BinaryIO

from hvdctr.images.layers import tarstream
from hvdctr.images.layers.compress import BLOCK_SIZE, Compressor
from hvdctr.images.layers.merge import Node
from hvdctr.images.squashfs.data import block_count
from hvdctr.remote.squashfs import sqshformat as fmt

INODE_TYPES = {tarstream.DIRECTORY: 1, tarstream.FILE: 2, tarstream.SYMLINK: 3, tarstream.FIFO: 6}  # see fmt.KINDS
_LARGEST_32 = 0xFFFFFFFF
# These describe the machine that built the image, not the image.
_HOST_XATTRS = (b"security.selinux", b"trusted.overlay.")


class Table:
    """A table being written, as a chain of separately compressed blocks."""

    def __init__(self, compressor: Compressor) -> None:
        self._compressor = compressor
        self._stored = bytearray()
        self._open = bytearray()
        self.starts: list[int] = []  # of each block

    @property
    def end(self) -> tuple[int, int]:
        """Where the next data will go: the position of its block, and its offset there."""
        return len(self._stored), len(self._open)

    def add(self, data: bytes) -> int:
        """Returns the reference by which other tables point at this data."""
        reference = len(self._stored) << 16 | len(self._open)
        self._open += data
        while len(self._open) >= fmt.METADATA_BLOCK:
            self._close_block()
        return reference

    def _close_block(self) -> None:
        data, word = self._compressor.pack(bytes(self._open[: fmt.METADATA_BLOCK]))
        del self._open[: fmt.METADATA_BLOCK]
        self.starts.append(len(self._stored))
        self._stored += fmt.U16.pack(len(data) | (fmt.METADATA_STORED if word & fmt.DATA_STORED else 0)) + data

    def write(self, stream: BinaryIO) -> int:
        """Returns where the table starts."""
        if self._open:
            self._close_block()
        start = stream.tell()
        stream.write(self._stored)
        return start


def write_rows(stream: BinaryIO, compressor: Compressor, rows: Iterable[bytes], header: bytes = b"") -> int:
    """Write a table, then a header and the position of each block. Returns where the header starts."""
    table = Table(compressor)
    for row in rows:
        table.add(row)
    start = table.write(stream)
    index = stream.tell()
    stream.write(header + b"".join(fmt.U64.pack(start + block) for block in table.starts))
    return index


class XattrTable:
    def __init__(self, compressor: Compressor) -> None:
        self._compressor = compressor
        self._pairs = Table(compressor)
        self._indexes: dict[tuple[tuple[bytes, bytes], ...], int] = {(): fmt.NONE}
        self._sets: list[bytes] = []

    def index(self, xattrs: tuple[tuple[bytes, bytes], ...]) -> int:
        if xattrs not in self._indexes:
            pairs = [
                _xattr_pair(code, name.removeprefix(prefix), value)
                for name, value in xattrs
                for code, prefix in enumerate(fmt.XATTR_PREFIXES)
                if _storable(name, value, prefix)
            ]
            self._indexes[xattrs] = len(self._sets) if pairs else fmt.NONE
            if pairs:
                data = b"".join(pairs)
                self._sets.append(fmt.XATTR_SET.pack(self._pairs.add(data), len(pairs), len(data)))
        return self._indexes[xattrs]

    def write(self, stream: BinaryIO) -> int:
        if not self._sets:
            return fmt.NO_TABLE
        header = fmt.XATTR_TABLE.pack(self._pairs.write(stream), len(self._sets), 0)
        return write_rows(stream, self._compressor, self._sets, header)


def _xattr_pair(prefix_code: int, name: bytes, value: bytes) -> bytes:
    return fmt.XATTR_NAME.pack(prefix_code, len(name)) + name + fmt.U32.pack(len(value)) + value


def _storable(name: bytes, value: bytes, prefix: bytes) -> bool:
    """Whether squashfs has this attribute's namespace, and Linux could hold it."""
    fits = len(prefix) < len(name) <= 255 and b"\0" not in name and len(value) <= 65536
    return name.startswith(prefix) and fits and not name.startswith(_HOST_XATTRS)


class InodeTables:
    """The inode, directory and attribute tables. Add each directory after the directories that it holds."""

    def __init__(self, compressor: Compressor) -> None:
        self.inodes = Table(compressor)
        self.directories = Table(compressor)
        self.xattrs = XattrTable(compressor)

    def add_directory(self, directory: Node, parent_number: int) -> None:
        for node in directory.children.values():
            if node.reference < 0:
                self._add_leaf(node)
        block, offset = self.directories.end
        size, index = self._add_listing(directory)
        links = 2 + sum(node.kind == tarstream.DIRECTORY for node in directory.children.values())
        xattrs = self.xattrs.index(directory.xattrs)
        size += 3  # for "." and "..", which are not stored
        if extended := bool(index) or size > 0xFFFF or xattrs != fmt.NONE:
            body = fmt.EXTENDED_DIRECTORY.pack(links, size, block, parent_number, len(index), offset, xattrs)
        else:
            body = fmt.DIRECTORY.pack(block, links, size, offset, parent_number)
        self._add_inode(directory, directory.mode | 0o700, extended, body + b"".join(index))

    def _add_listing(self, directory: Node) -> tuple[int, list[bytes]]:
        """Returns the listing's size, and an index that spares the kernel from reading all of a long one."""
        runs: list[list[tuple[bytes, Node]]] = []
        for name, node in directory.children.items():
            first = runs[-1][0][1] if runs else None
            if (
                first is None
                or len(runs[-1]) == fmt.MOST_DIRECTORY_RUN
                or node.reference >> 16 != first.reference >> 16
                or abs(node.number - first.number) > 0x7FFF
            ):
                runs.append([])
            runs[-1].append((name, node))
        size, index, indexed = 0, [], self.directories.end[0]
        for run in runs:
            name, first = run[0]
            if (block := self.directories.end[0]) != indexed:
                indexed = block
                index.append(fmt.DIRECTORY_INDEX.pack(size, indexed, len(name) - 1) + name)
            data = fmt.DIRECTORY_RUN.pack(len(run) - 1, first.reference >> 16, first.number)
            for name, node in run:
                offset, kind = node.reference & 0xFFFF, INODE_TYPES[node.kind]
                data += fmt.DIRECTORY_ENTRY.pack(offset, node.number - first.number, kind, len(name) - 1) + name
            self.directories.add(data)
            size += len(data)
        return size, index[:0xFFFF]

    def _add_leaf(self, node: Node) -> None:
        xattrs = node.xattrs
        if xattrs and node.kind != tarstream.FILE:  # Linux allows user attributes on files and directories alone
            xattrs = tuple(pair for pair in xattrs if not pair[0].startswith(b"user."))
        index = self.xattrs.index(xattrs)
        extended = index != fmt.NONE
        tail = fmt.U32.pack(index) if extended else b""
        mode = node.mode | 0o400 | (0o100 if node.mode & 0o111 else 0)
        if node.kind == tarstream.SYMLINK:
            mode, body = 0o777, fmt.SYMLINK.pack(node.links, len(node.target)) + node.target + tail
        elif node.kind == tarstream.FIFO:
            body = fmt.U32.pack(node.links) + tail
        else:
            extended, body = _file_inode(node, index)
        self._add_inode(node, mode, extended, body)

    def _add_inode(self, node: Node, mode: int, extended: bool, body: bytes) -> None:
        code = INODE_TYPES[node.kind] + (fmt.EXTENDED if extended else 0)
        mtime = min(max(node.mtime, 0), _LARGEST_32)
        node.reference = self.inodes.add(fmt.INODE.pack(code, mode, 0, 0, mtime, node.number) + body)


def _file_inode(node: Node, xattrs: int) -> tuple[bool, bytes]:
    start, fragment, offset, sparse, blocks = 0, fmt.NONE, 0, 0, b""
    if node.size >= BLOCK_SIZE:
        assert node.segment
        words = node.segment.words[node.place : node.place + block_count(node)]
        start, blocks = node.offset, struct.pack(f"<{len(words)}I", *words)
        sparse = min(words.count(0) * BLOCK_SIZE, node.size - 1)
    elif node.size:
        fragment, offset = node.place, node.offset
    if node.links > 1 or sparse or xattrs != fmt.NONE or max(start, node.size) > _LARGEST_32:
        return True, fmt.EXTENDED_FILE.pack(start, node.size, sparse, node.links, fragment, offset, xattrs) + blocks
    return False, fmt.FILE.pack(start, fragment, offset, node.size) + blocks
