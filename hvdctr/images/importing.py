"""Converting a source, and recording the result in the store."""

import contextlib
import os
from pathlib import Path

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images import sources, store
from hvdctr.images.convert import convert
from hvdctr.images.manifests import Platform
from hvdctr.images.reference import DaemonImage, Reference
from hvdctr.images.source import Source
from hvdctr.images.store import Record


def check_output(output: Path, force: bool) -> None:
    if os.path.lexists(output) and not (output.is_file() or output.is_symlink()):
        raise HvdctrError(f"{output} is not a plain file", "give -o the name of a file, such as image.sqsh")
    if os.path.lexists(output) and not force:
        raise HvdctrError(f"{output} already exists", "pass --force to replace it, or choose another name with -o")
    if not output.parent.is_dir():
        raise HvdctrError(f"there is no folder {output.parent}", "make it first")
    if not os.access(output.parent, os.W_OK | os.X_OK):
        raise HvdctrError(f"you cannot write to {output.parent.absolute()}", "choose another place with -o")


def import_image(
    reference: Reference,
    output: Path | None,
    compression: str = "zstd",
    platform: Platform | None = None,
    plain_http: bool = False,
) -> Record:
    """Without `output`, the file is kept in the store."""
    name = (output.name if output else reference.file_name).removesuffix(".sqsh")
    with sources.opened(reference, platform, plain_http) as source:
        docker_id = source.info.digest if isinstance(reference, DaemonImage) else None
        return write_image(source, name, output, compression, docker_id)


def write_image(
    source: Source, name: str, output: Path | None, compression: str, docker_id: str | None = None
) -> Record:
    path = output or store.file_for(name)
    if output is None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(HvdctrError):
            known = store.find(name)
            if known and known.in_store and known.compression == compression and known.open().info == source.info:
                return known
    report.note(f"converting {source.info.source} to squashfs")
    convert(source, path, compression)
    return store.add(name, path, source.info, compression, docker_id)
