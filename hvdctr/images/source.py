"""An image as every source presents it: a record, and layers that are read only if they are not cached."""

import hashlib
import io
import tarfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from hvdctr.images.config import ImageInfo

CHUNK = 1 << 20


@dataclass(frozen=True)
class Layer:
    key: str  # a digest that fixes the layer's content: one of the two below, or one that we computed ourselves
    size: int  # as stored
    read: Callable[[], Iterator[bytes]]  # a tar stream, compressed or not
    digest: str | None = None  # to be verified, of the bytes as stored
    diff_id: str | None = None  # to be verified, of the tar stream
    compressed: bool = True  # only for estimating the space needed

    @property
    def name(self) -> str:
        return "layer " + (self.digest or self.key).partition(":")[2][:12]


@dataclass(frozen=True)
class Source:
    info: ImageInfo
    layers: tuple[Layer, ...]
    as_is: bool = False  # add no files for enroot: it needs none, or has its own, which its owner may have edited


def file_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as stream:
        while chunk := stream.read(CHUNK):
            yield chunk


def add_texts(tar: tarfile.TarFile, files: Mapping[str, str], mode: int = 0o644) -> None:
    for path, text in files.items():
        content = text.encode(errors="surrogateescape")
        member = tarfile.TarInfo(path)
        member.size, member.mode = len(content), mode
        tar.addfile(member, io.BytesIO(content))


def tar_of(files: Mapping[str, str], mode: int = 0o644) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        add_texts(tar, files, mode)
    return buffer.getvalue()


def layer_of(files: Mapping[str, str], mode: int = 0o644) -> Layer:
    tar = tar_of(files, mode)
    return Layer(f"sha256:{hashlib.sha256(tar).hexdigest()}", len(tar), lambda: iter([tar]))
