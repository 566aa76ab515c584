"""Writing a merged tree as a squashfs image.

As in enroot's own images, everything is root's and readable by its owner, and device nodes are left out: one of them
makes `enroot create` fail for an ordinary user.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from hvdctr.core.report import Advance
from hvdctr.images.layers.compress import BLOCK_SIZE, Compressor
from hvdctr.images.layers.merge import Node
from hvdctr.images.layers.segment import Segment
from hvdctr.images.layers.tarstream import DIRECTORY
from hvdctr.images.squashfs.data import DataWriter
from hvdctr.images.squashfs.tables import INODE_TYPES, InodeTables, write_rows
from hvdctr.remote.squashfs import sqshformat as fmt

_HAS_COMPRESSOR_OPTIONS = 0x400
_COPIES_AT_ONCE = 2
_DEVICE_BLOCK = 4096  # a loop device sees only whole ones


def write(root: Node, segments: Sequence[Segment], stream: BinaryIO, compressor: Compressor, advance: Advance) -> None:
    directories, files, inode_count = _number(root)
    stream.write(bytes(fmt.SUPERBLOCK.size))
    if compressor.options:
        stream.write(fmt.U16.pack(len(compressor.options) | fmt.METADATA_STORED) + compressor.options)
    tables = InodeTables(compressor)
    pool = ThreadPoolExecutor(_COPIES_AT_ONCE)
    try:
        data = DataWriter(stream, compressor, pool, advance)
        for segment in dict.fromkeys(segments):
            if segment in files:
                data.copy(segment, files.pop(segment))
        for directory, parent in reversed(directories):
            tables.add_directory(directory, parent.number if parent else inode_count + 1)
        for copy in data.copies:
            copy.result()
    finally:
        pool.shutdown(cancel_futures=True)
    # Readers insist on this order of the tables.
    inode_table = tables.inodes.write(stream)
    directory_table = tables.directories.write(stream)
    fragment_table = write_rows(stream, compressor, (fmt.FRAGMENT.pack(*each, 0) for each in data.fragments))
    id_table = write_rows(stream, compressor, [fmt.U32.pack(0)])
    xattr_table = tables.xattrs.write(stream)
    superblock = fmt.Superblock(
        magic=fmt.MAGIC,
        inode_count=inode_count,
        mtime=0,
        block_size=BLOCK_SIZE,
        fragment_count=len(data.fragments),
        compressor=next(code for code, name in fmt.COMPRESSORS.items() if name == compressor.format),
        block_log=BLOCK_SIZE.bit_length() - 1,
        flags=_HAS_COMPRESSOR_OPTIONS if compressor.options else 0,
        id_count=1,
        major=4,
        minor=0,
        root_inode=root.reference,
        bytes_used=stream.tell(),
        id_table=id_table,
        xattr_table=xattr_table,
        inode_table=inode_table,
        directory_table=directory_table,
        fragment_table=fragment_table,
        export_table=fmt.NO_TABLE,
    )
    stream.write(bytes(-stream.tell() % _DEVICE_BLOCK))
    stream.seek(0)
    stream.write(fmt.SUPERBLOCK.pack(*superblock))


def _number(root: Node) -> tuple[list[tuple[Node, Node | None]], dict[Segment | None, list[Node]], int]:
    """Sort the directories, and number and count the links of the inodes.

    Returns each directory with its parent, outer ones first; the files that have content; and the inode count.
    """
    directories: list[tuple[Node, Node | None]] = [(root, None)]
    files: dict[Segment | None, list[Node]] = {}
    count = root.number = 1
    for directory, _ in directories:
        children = directory.children
        directory.children = {name: children[name] for name in sorted(children) if children[name].kind in INODE_TYPES}
        for node in directory.children.values():
            node.links += 1
            if node.number:
                continue
            count = node.number = count + 1
            if node.kind == DIRECTORY:
                directories.append((node, directory))
            elif node.size:
                files.setdefault(node.segment, []).append(node)
    return directories, files, count
