"""Converting a source, and recording the result in the store."""

import contextlib
import os
import re
from pathlib import Path

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images import store
from hvdctr.images.source import Source
from hvdctr.images.sources import opening
from hvdctr.images.sources.manifests import Platform
from hvdctr.images.sources.reference import DaemonImage, Reference
from hvdctr.images.squashfs import sif_file
from hvdctr.images.squashfs.convert import convert
from hvdctr.images.store import Record
from hvdctr.remote.common.files import locked
from hvdctr.remote.host.prune import build_lock


def caches_in_use() -> contextlib.AbstractContextManager[int]:
    """Keeps `images prune` away from the caches."""
    return locked(build_lock(), shared=True)


def _taken(output: Path) -> HvdctrError:
    return HvdctrError(f"{output} already exists", "pass --force to replace it, or choose another name with -o")


def check_output(output: Path, force: bool) -> None:
    if os.path.lexists(output) and not (output.is_file() or output.is_symlink()):
        raise HvdctrError(f"{output} is not a plain file", "give -o the name of a file, such as image.sqsh")
    if os.path.lexists(output) and not force:
        raise _taken(output)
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
    force: bool = False,
) -> Record:
    """Convert an image to squashfs and record it. Without `output`, the file is kept in the store."""
    name = re.sub(r"\.(sqsh|(?i:sif))$", "", output.name if output else reference.file_name)
    with caches_in_use(), opening.opened(reference, platform, plain_http) as source:
        known = _readable_record(name)
        if output is None and known and known.source != source.info.source:
            name += "+" + source.info.digest[-12:]  # do not replace another image of this default name
        docker_id = source.info.digest if isinstance(reference, DaemonImage) else None
        return write_image(source, name, output, compression, force, docker_id)


def write_image(
    source: Source, name: str, output: Path | None, compression: str, force: bool, docker_id: str | None = None
) -> Record:
    path = output or store.file_for(name)
    known = _readable_record(name)
    if output is None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(HvdctrError):
            if known and known.in_store and known.compression == compression and known.open().info == source.info:
                return known
    elif known and known.in_store and known.path != path.absolute():
        name = str(path.absolute())  # do not replace the record of a stored image of this name
    report.note(f"converting {source.info.source} to {'SIF' if sif_file.is_wanted(path) else 'squashfs'}")
    try:
        convert(source, path, compression, replace=force or output is None)
    except FileExistsError:  # another import was quicker
        raise _taken(path) from None
    return store.add(name, path, source.info, compression, docker_id)


def _readable_record(name: str) -> Record | None:
    with contextlib.suppress(HvdctrError):
        return store.find(name)
    return None
