"""SIF, Apptainer's image format: a header, a table of descriptors, and their objects, of which one is a squashfs."""

import os
import struct
from typing import NamedTuple

from ..common.errors import HvdctrError

MAGIC, MAGIC_OFFSET = b"SIF_MAGIC\0", 32
PARTITION, SQUASHFS, PRIMARY = 0x4004, 1, 2
ARCHITECTURES = {b"01\0": "386", b"02\0": "amd64", b"03\0": "arm", b"04\0": "arm64", b"06\0": "ppc64le"}
_OVERLAY, _OCI_INDEX = 4, 0x400A
_MOST_DESCRIPTORS = 4096
_FIX = "make a plain one of it: `apptainer build --sandbox DIR FILE`, then `apptainer build NEW.sif DIR`"


class Header(NamedTuple):
    launch_line: bytes
    magic: bytes
    version: bytes
    architecture: bytes
    uuid: bytes
    created: int
    modified: int
    free_descriptors: int
    descriptors: int
    table_offset: int
    table_size: int
    data_offset: int
    data_size: int


class Descriptor(NamedTuple):
    kind: int
    used: bool = False
    number: int = 0
    group: int = 0
    link: int = 0
    offset: int = 0
    size: int = 0
    padded_size: int = 0
    created: int = 0
    modified: int = 0
    uid: int = 0
    gid: int = 0
    name: bytes = b""
    file_system: int = 0  # these three are a partition's
    role: int = 0
    architecture: bytes = b""


HEADER = struct.Struct("<32s10s3s3s16s8q")
DESCRIPTOR = struct.Struct("<i?3I7q128s2i3s373x")


def is_sif(head: bytes) -> bool:
    return head.startswith(MAGIC, MAGIC_OFFSET)


def root_partition(fd: int, path: str) -> Descriptor:
    """Raises ValueError or struct.error if the file is damaged."""
    header = Header(*HEADER.unpack(os.pread(fd, HEADER.size, 0)))
    size = os.fstat(fd).st_size
    if not (0 < header.descriptors <= _MOST_DESCRIPTORS and 0 < header.table_offset < size):
        raise ValueError("its header is impossible")
    table = os.pread(fd, header.descriptors * DESCRIPTOR.size, header.table_offset)
    used = [each for each in (Descriptor(*fields) for fields in DESCRIPTOR.iter_unpack(table)) if each.used]
    if any(each.kind == _OCI_INDEX for each in used):
        raise HvdctrError(f"{path} is an OCI-SIF, which hvdctr cannot read", "import the image that it was pulled from")
    partitions = {each.role: each for each in used if each.kind == PARTITION}
    if _OVERLAY in partitions:
        fix = "put its changes in a definition file, and build the image from that"
        raise HvdctrError(f"{path} has a writable overlay, which hvdctr cannot read", fix)
    if PRIMARY not in partitions:
        raise ValueError("it has no root file system")
    root = partitions[PRIMARY]
    if root.file_system != SQUASHFS:
        raise HvdctrError(f"the root file system of {path} is encrypted, or is not squashfs", _FIX)
    if not 0 < root.offset < size:
        raise ValueError("it is cut short")
    return root
