"""Opening any reference as a source. Each kind's module is loaded on use, since their libraries are slow to import."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from hvdctr.images import apptainer, etcfiles
from hvdctr.images.source import Layer, Source, layer_of
from hvdctr.images.sources.manifests import Platform
from hvdctr.images.sources.reference import DaemonImage, Reference, RegistryImage
from hvdctr.remote.host.images import digest_of
from hvdctr.remote.squashfs import sif, sqshformat, unpack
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
        head = stream.read(sif.HEADER.size)
    return path.suffix.lower() in (".sqsh", ".sif") or head.startswith(sqshformat.MAGIC) or sif.is_sif(head)


def _from_squashfs(path: Path) -> Source:
    def read() -> Iterator[bytes]:
        with Image(str(path)) as image:
            yield from unpack.to_tar(image)

    with Image(str(path)) as image:
        info, ready = etcfiles.recover(image), image.find("/etc/rc") is not None
        scripts = apptainer.scripts(image, info.config.environment)
    digest = "sha256:" + digest_of(str(path))
    info = info.model_copy(update={"source": info.source or path.name, "digest": info.digest or digest})
    layer = Layer(digest, path.stat().st_size, read)
    if not scripts.read and not scripts.to_run:
        return Source(info, (layer,), ready)
    # Apptainer's variables are in the record now. Left in its scripts too, they would undo a recipe's changes to them.
    return Source(info, (layer, layer_of({each[1:]: "" for each in scripts.read})))
