"""Wrapping a squashfs image in a SIF file."""

import hashlib
import shutil
import uuid
from pathlib import Path
from typing import BinaryIO

from hvdctr.images.config import ImageInfo, oci_architecture
from hvdctr.images.source import CHUNK
from hvdctr.remote.squashfs import sif

_LAUNCH_LINE = b"#!/usr/bin/env run-singularity\n"
_DESCRIPTORS = 48  # as Apptainer makes room for: `apptainer sign` needs a free one
_TABLE_OFFSET, _DATA_OFFSET = 4096, 32768
_FIRST_GROUP = 0xF0000001


def is_wanted(output: Path) -> bool:
    return output.suffix.lower() == ".sif"


def write(squashfs: BinaryIO, stream: BinaryIO, info: ImageInfo) -> None:
    """As in the squashfs, nothing depends on the time, so the same image gives the same file."""
    size, wanted = squashfs.seek(0, 2), info.config.architecture or oci_architecture()
    code = next((code for code, name in sif.ARCHITECTURES.items() if name == wanted), b"00\0")
    root = sif.Descriptor(sif.PARTITION, True, 1, _FIRST_GROUP, offset=_DATA_OFFSET, size=size, padded_size=size)
    root = root._replace(file_system=sif.SQUASHFS, role=sif.PRIMARY, architecture=code)
    header = sif.Header(
        launch_line=_LAUNCH_LINE,
        magic=sif.MAGIC,
        version=b"01\0",
        architecture=code,
        uuid=uuid.UUID(bytes=hashlib.sha256(ascii(info).encode()).digest()[:16], version=4).bytes,
        created=0,
        modified=0,
        free_descriptors=_DESCRIPTORS - 1,
        descriptors=_DESCRIPTORS,
        table_offset=_TABLE_OFFSET,
        table_size=_DESCRIPTORS * sif.DESCRIPTOR.size,
        data_offset=_DATA_OFFSET,
        data_size=size,
    )
    front = sif.HEADER.pack(*header).ljust(_TABLE_OFFSET, b"\0") + sif.DESCRIPTOR.pack(*root)
    stream.write(front.ljust(_DATA_OFFSET, b"\0"))
    squashfs.seek(0)
    shutil.copyfileobj(squashfs, stream, CHUNK)
