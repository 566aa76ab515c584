"""Opening any reference as a source. Each kind's module is loaded on use, since their libraries are slow to import."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from hvdctr.images import etcfiles
from hvdctr.images.source import Layer, Source
from hvdctr.images.sources.manifests import Platform
from hvdctr.images.sources.reference import DaemonImage, Reference, RegistryImage
from hvdctr.remote.host.images import digest_of
from hvdctr.remote.squashfs import sqshformat, unpack
from hvdctr.remote.squashfs.reader import Image


def opened(
    reference: Reference | Source, platform: Platform | None = None, plain_http: bool = False
) -> contextlib.AbstractContextManager[Source]:
    if isinstance(reference, Source):
        return contextlib.nullcontext(reference)
    if isinstance(reference, RegistryImage):
        from hvdctr.images.sources import registry

        return registry.opened(reference, platform, plain_http)
    if isinstance(reference, DaemonImage):
        from hvdctr.images.sources import daemon

        return daemon.opened(reference, platform)
    if is_squashfs(reference.path):
        return contextlib.nullcontext(_from_squashfs(reference.path))
    from hvdctr.images.sources import archive

    return archive.opened(reference, platform)


def is_squashfs(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return path.suffix == ".sqsh" or stream.read(4) == sqshformat.MAGIC


def _from_squashfs(path: Path) -> Source:
    def read() -> Iterator[bytes]:
        with Image(str(path)) as image:
            yield from unpack.to_tar(image)

    with Image(str(path)) as image:
        info, ready = etcfiles.recover(image), image.find("/etc/rc") is not None
    digest = "sha256:" + digest_of(str(path))
    info = info.model_copy(update={"source": info.source or path.name, "digest": info.digest or digest})
    return Source(info, (Layer(digest, path.stat().st_size, read),), ready)
