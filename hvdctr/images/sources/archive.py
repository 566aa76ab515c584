"""Images in files: what `docker save` writes, and OCI layouts, as folders or as tar archives, compressed or not."""

import contextlib
import os
import posixpath
import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, Field, RootModel

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images import limits
from hvdctr.images.layers import layercache
from hvdctr.images.layers.inflate import Damaged, compression_of, inflated
from hvdctr.images.source import CHUNK, Layer, Source, file_chunks
from hvdctr.images.sources import manifests, reference
from hvdctr.images.sources.manifests import Configuration, Descriptor, Document, Platform
from hvdctr.remote.common.files import require_space

_MOST_LINKS = 16
_MOST_MEMBERS = 100_000
_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_MAKE = "make one with `docker save -o image.tar NAME`; the output of `docker export` has no manifest"


class Folder:
    """The files of an OCI layout. Here and in `Tar`, the size of a missing file is None."""

    def __init__(self, path: Path) -> None:
        self._root = path.resolve()

    def size(self, name: str) -> int | None:
        if "\0" in name:
            return None
        path = Path(os.path.realpath(self._root / name))
        # Blobs are named by their digests and checked, so those alone may be links to a store elsewhere.
        inside = path.is_relative_to(self._root) or (name.startswith("blobs/") and ".." not in name)
        return path.stat().st_size if inside and os.path.isfile(path) else None

    def chunks(self, name: str) -> Iterator[bytes]:
        return file_chunks(self._root / name)


class Tar:
    """An uncompressed tar file, which several threads may read at once."""

    def __init__(self, stream: BinaryIO, label: str) -> None:
        self._fd = stream.fileno()
        self._members: dict[str, tarfile.TarInfo] = {}
        stream.seek(0)
        try:
            with tarfile.open(fileobj=stream, mode="r:") as tar:
                for count, member in enumerate(tar):
                    if count == _MOST_MEMBERS:
                        raise HvdctrError(f"{label} holds too many files to be an image archive", _MAKE)
                    self._members[posixpath.normpath("/" + member.name.lstrip("/"))] = member
        except (tarfile.TarError, ValueError) as error:
            raise HvdctrError(f"{label} is not a whole tar archive: {error}", _MAKE) from None

    def _member(self, name: str) -> tarfile.TarInfo | None:
        path = "/" + name.lstrip("/")
        for _ in range(_MOST_LINKS):
            member = self._members.get(posixpath.normpath(path))
            if member is None or not (member.issym() or member.islnk()):
                return member if member and member.isreg() and not member.issparse() else None
            path = posixpath.join(posixpath.dirname(path) if member.issym() else "/", member.linkname)
        return None

    def size(self, name: str) -> int | None:
        member = self._member(name)
        return member.size if member else None

    def chunks(self, name: str) -> Iterator[bytes]:
        member = self._member(name)
        assert member
        for at in range(0, member.size, CHUNK):
            yield os.pread(self._fd, min(CHUNK, member.size - at), member.offset_data + at)


Files = Folder | Tar


@contextlib.contextmanager
def spooled(chunks: Iterator[bytes], label: str, least: int, most: int) -> Iterator[Tar]:
    """Unpack a streamed archive into a temporary file, since its manifest comes after its layers."""
    layercache.folder().mkdir(parents=True, exist_ok=True)
    require_space(layercache.folder(), least, f"a temporary copy of {label}")
    with tempfile.TemporaryFile(dir=layercache.folder()) as stream:
        with report.progress(f"reading {label}", None) as advance:
            try:
                for chunk in limits.bounded(inflated(chunks), f"the unpacked size of {label}", most):
                    advance(stream.write(chunk))
            except Damaged as problem:
                raise HvdctrError(f"{label} cannot be read: {problem}", "copy or save it again") from None
        stream.flush()
        yield Tar(stream, label)


@contextlib.contextmanager
def opened(image: reference.FileImage, platform: Platform | None) -> Iterator[Source]:
    path = image.path
    with contextlib.ExitStack() as stack:
        files: Files
        if path.is_dir():
            files = Folder(path)
        elif not path.is_file():  # a pipe, as in `docker save x | hvdctr import /dev/stdin`
            files = stack.enter_context(spooled(file_chunks(path), str(path), 0, limits.STREAM_BYTES))
        elif compression_of((stream := stack.enter_context(path.open("rb"))).read(16)):
            size = path.stat().st_size
            files = stack.enter_context(spooled(file_chunks(path), str(path), size, limits.unpacked_bytes(size)))
        else:
            files = Tar(stream, str(path))
        yield read(files, str(image), image.name, platform)


def read(files: Files, label: str, name: str | None, platform: Platform | None) -> Source:
    """Docker 25 and later write both index.json, which can choose a platform, and manifest.json, which has all tags."""
    has_index = files.size("index.json") is not None
    if files.size("manifest.json") is not None and not (has_index and platform):
        return _docker_image(files, label, name, platform)
    if has_index:
        return _oci_image(files, label, name, platform)
    raise HvdctrError(f"{label} is not an image: it has no manifest.json and no index.json", _MAKE)


class _SavedImage(BaseModel):
    config: str = Field(alias="Config")
    tags: list[str] | None = Field(None, alias="RepoTags")
    layers: list[str] | None = Field(None, alias="Layers")


_Saved = RootModel[list[_SavedImage] | None]


def _existing(files: Files, label: str, name: str) -> Iterator[bytes]:
    if files.size(name) is None:
        raise HvdctrError(f"{label} lacks the file {name!r}, which its manifest names", "copy or save it again")
    return files.chunks(name)


def _docker_image(files: Files, label: str, name: str | None, platform: Platform | None) -> Source:
    saved = manifests.load(_Saved, files.chunks("manifest.json"), f"the manifest of {label}").root or []
    image = saved[_choose(label, [each.tags or [] for each in saved], name)]
    stated = "sha256:" + posixpath.basename(image.config).removesuffix(".json").removeprefix("sha256:")
    what = f"the configuration of {label}"
    raw = manifests.whole(_existing(files, label, image.config), what, manifests.if_digest(stated))
    configuration = manifests.decode(Configuration, raw, what)
    paths = image.layers or []
    layers = []
    for path, diff_id in zip(paths, configuration.diff_ids(len(paths)), strict=True):
        compressed = bool(compression_of(next(_existing(files, label, path), b"")))
        layers.append(Layer(diff_id, files.size(path) or 0, partial(files.chunks, path), None, diff_id, compressed))
    return Source(configuration.info(label, manifests.digest_of(raw), platform), tuple(layers))


def _oci_image(files: Files, label: str, name: str | None, platform: Platform | None) -> Source:
    def blob(descriptor: Descriptor) -> Iterator[bytes]:
        return _existing(files, label, "blobs/" + descriptor.digest.replace(":", "/"))

    index = manifests.load(Document, files.chunks("index.json"), f"the index of {label}")
    images: dict[tuple[str, ...], list[Descriptor]] = {}  # the platforms of one image may be listed side by side
    for each in index.manifests or []:
        names = tuple(value for key in _NAME_ANNOTATIONS if (value := (each.annotations or {}).get(key)))
        images.setdefault(names or (() if each.platform else (each.digest,)), []).append(each)
    tagged: dict[tuple[str, ...], tuple[list[str], list[Descriptor]]] = {}  # one image may be listed once for each tag
    for names, listed in images.items():
        tagged.setdefault(tuple(each.digest for each in listed), ([], listed))[0].extend(names)
    offered = list(tagged.values())[_choose(label, [names for names, _ in tagged.values()], name)][1]
    chosen = offered[0] if len(offered) == 1 else manifests.choose_platform(label, offered, platform)
    raw = manifests.whole(blob(chosen), f"the manifest of {label}", chosen.digest)
    return manifests.resolve(label, raw, blob, blob, platform)


def _choose(label: str, names: list[list[str]], wanted: str | None) -> int:
    """Which of the images is meant, given each one's names. `@0` is the first."""
    if not names:
        raise HvdctrError(f"{label} holds no image", _MAKE)
    if wanted is None and len(names) == 1:
        return 0
    for index, each in enumerate(names):
        if wanted and (wanted in (*each, f"@{index}") or _canonical(wanted) in map(_canonical, each)):
            return index
    listed = ", ".join(each[0] if each else f"@{index}" for index, each in enumerate(names))
    fact = f"there is no image {wanted!r} in that file" if wanted else f"{label} holds {len(names)} images"
    raise HvdctrError(fact, f"write PATH:NAME, with one of: {listed}")


def _canonical(name: str) -> str:
    try:
        return str(reference.parse_registry(name))
    except HvdctrError:
        return name
