"""An image's listing: one line for each of its entries, which says all about it. Equal listings mean equal images.

Lines are in order, so a folder comes before what it holds. They are only taken apart where they have to be.
"""

import hashlib
import os
import zlib
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional

from ..common.files import write_file

Listing = List[bytes]


class Entry(NamedTuple):
    path: bytes  # "/usr/bin", or empty for the root
    mode: int
    uid: int
    gid: int
    mtime: int
    size: int = 0
    content: str = ""  # of a file: see parcel.content_id
    links: str = ""  # of an entry that has several names: a digest of them
    target: bytes = b""
    xattrs: Dict[bytes, bytes] = {}  # noqa: RUF012

    def line(self) -> bytes:
        xattrs = ",".join(f"{name.hex()}={value.hex()}" for name, value in sorted(self.xattrs.items()))
        numbers = f"{self.mode} {self.uid} {self.gid} {self.mtime} {self.size}"
        return self.path + f" {numbers} {self.content} {self.links} {self.target.hex()} {xattrs}".encode()


def entry_of(line: bytes) -> Entry:
    path, mode, uid, gid, mtime, size, content, links, target, xattrs = line.rsplit(b" ", 9)
    pairs = (pair.partition("=") for pair in xattrs.decode().split(",")) if xattrs else ()
    return Entry(
        path,
        int(mode),
        int(uid),
        int(gid),
        int(mtime),
        int(size),
        content.decode(),
        links.decode(),
        bytes.fromhex(target.decode()),
        {bytes.fromhex(name): bytes.fromhex(value) for name, _, value in pairs},
    )


def digest(listing: Listing) -> str:
    return hashlib.sha256(b"\0".join(listing)).hexdigest()


def pack(lines: Listing) -> bytes:
    return zlib.compress(b"\0".join(lines), 1)


def unpack(packed: bytes) -> Listing:
    text = zlib.decompress(packed)
    return text.split(b"\0") if text else []


def path_in(folder: Path, image_digest: str) -> Path:
    """The name has the version of the format."""
    return folder / f"{image_digest}.v1"


def save(folder: Path, image_digest: str, listing: Listing) -> None:
    write_file(path_in(folder, image_digest), pack(listing))


def load(folder: Path, image_digest: str) -> Optional[Listing]:
    """None if there is none. One that is damaged is removed, so that it is made again."""
    path = path_in(folder, image_digest)
    try:
        return unpack(path.read_bytes())
    except FileNotFoundError:
        return None
    except zlib.error:
        os.unlink(str(path))
        return None
