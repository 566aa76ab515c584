"""The squashfs 4.0 structures that the reader and the writer share. All numbers are little-endian."""

import stat
import struct
from typing import NamedTuple

MAGIC = b"hsqs"
METADATA_BLOCK = 8192
METADATA_STORED = 0x8000  # in a metadata block's length: not compressed
DATA_STORED = 1 << 24  # in a data block's length: not compressed
NONE = 0xFFFFFFFF  # as a fragment or xattr index
NO_TABLE = 0xFFFFFFFFFFFFFFFF
MOST_DIRECTORY_RUN = 256

COMPRESSORS = {1: "gzip", 2: "lzma", 3: "lzo", 4: "xz", 5: "lz4", 6: "zstd"}
XATTR_PREFIXES = (b"user.", b"trusted.", b"security.")
XATTR_ELSEWHERE = 0x100

# Inode types count from 1 in this order. Each has an extended form, with EXTENDED added.
KINDS = (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK, stat.S_IFBLK, stat.S_IFCHR, stat.S_IFIFO, stat.S_IFSOCK)
EXTENDED = 7


class Superblock(NamedTuple):
    magic: bytes
    inode_count: int
    mtime: int
    block_size: int
    fragment_count: int
    compressor: int
    block_log: int
    flags: int
    id_count: int
    major: int
    minor: int
    root_inode: int
    bytes_used: int
    id_table: int
    xattr_table: int
    inode_table: int
    directory_table: int
    fragment_table: int
    export_table: int


SUPERBLOCK = struct.Struct("<4sIIIIHHHHHHQQQQQQQQ")
INODE = struct.Struct("<HHHHII")  # type, mode, uid index, gid index, mtime, number
DIRECTORY = struct.Struct("<IIHHI")  # block, links, size + 3, offset, parent
EXTENDED_DIRECTORY = struct.Struct("<IIIIHHI")  # links, size + 3, block, parent, index count, offset, xattrs
DIRECTORY_INDEX = struct.Struct("<III")  # offset in the listing, block, name length - 1
FILE = struct.Struct("<IIII")  # start, fragment, offset in it, size
EXTENDED_FILE = struct.Struct("<QQQIIII")  # start, size, sparse bytes, links, fragment, offset in it, xattrs
SYMLINK = struct.Struct("<II")  # links, target length
DIRECTORY_RUN = struct.Struct("<III")  # entries - 1, inode block, first inode number
DIRECTORY_ENTRY = struct.Struct("<HhHH")  # inode offset, inode number less the run's, type, name length - 1
FRAGMENT = struct.Struct("<QII")  # start, length, unused
XATTR_TABLE = struct.Struct("<QII")  # start of the pairs, set count, unused
XATTR_SET = struct.Struct("<QII")  # first pair, pair count, size
XATTR_NAME = struct.Struct("<HH")  # prefix, length
U16 = struct.Struct("<H")
U32 = struct.Struct("<I")
U64 = struct.Struct("<Q")
