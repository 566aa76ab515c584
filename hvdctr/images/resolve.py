"""What the user means by IMAGE: a squashfs file, a stored image, a recipe, or any source."""

import os
import re
import shlex
from pathlib import Path

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.images import store
from hvdctr.images.config import oci_architecture
from hvdctr.images.origins import bundled_folder, state_of
from hvdctr.images.store import LocalImage, Record
from hvdctr.remote.common import folders
from hvdctr.remote.common.files import locked

_FILES = (".sqsh", ".sif")


def known_names() -> list[str]:
    from hvdctr.images.build import recipe

    return sorted({*recipe.bundled(), *(record.name for record in store.records())})


def default_name() -> str:
    """The image to use when none is named: the only one there is."""
    names = [record.name for record in store.records()]
    if not names:
        raise HvdctrError("there is no image to start", "run `hvdctr build cpu`, or name one with --image")
    if len(names) > 1:
        raise UsageError("there are several images", f"choose one with --image: {', '.join(names)}")
    return names[0]


def existing(text: str) -> LocalImage:
    """A stored image or a squashfs file. Nothing is built or fetched."""
    path = Path(os.path.expanduser(text))
    if store.find(text) is None and (os.path.isfile(path) or text.endswith(_FILES)):
        return LocalImage.at(path)
    return store.named(text).open()


def resolve(text: str) -> LocalImage:
    """The image's file, which is built or imported first if it has to be."""
    if record := store.find(text):
        if record.origin:
            with locked(folders.cache() / "builds" / f"{record.path.stem}.lock"):  # of several launches, one builds
                record = _up_to_date(store.find(text) or record)
        return record.open()
    if text.endswith(_FILES) and os.path.isfile(text):
        return LocalImage.at(Path(text))
    return _made(text)


def _up_to_date(record: Record) -> Record:
    """Build an image again if its recipe or the files that it copies have changed, or say that they have."""
    origin = record.origin
    if not origin:
        return record
    file = bundled_folder() / f"{origin.file}.yaml" if origin.kind == "bundled" else Path(origin.file)
    if not file.is_file():
        report.note(f"{record.name} is used as it was built, since {origin.file} is no longer there")
        return record
    if state_of(file, origin.copied) == origin.state:
        return record
    changed = f"{origin.file} or a file that it copies" if origin.copied else origin.file
    fact = f"{changed} has changed since {record.name} was built"
    if origin.kind != "recipe" or not record.in_store:
        what = f"-f {shlex.quote(origin.file)}" if origin.kind == "dockerfile" else shlex.quote(origin.file)
        fact = f"hvdctr's recipe {fact}" if origin.kind == "bundled" else fact
        report.warn(f"{fact}, which is used as it is", f"to bring it up to date, repeat your `hvdctr build {what}`")
        return record
    from hvdctr.images.build import building

    report.note(f"{fact}, so it is built again")
    options = building.BuildOptions(origin.name, None, origin.base, origin.settings, origin.builder, record.compression)
    try:
        return building.build(building.plan(origin.file, options))
    except HvdctrError as error:
        error.fix = f"{error.fix}; the image as it was is at {record.path}"
        raise


def _made(text: str) -> LocalImage:
    """What this needs is slow to load, and most launches do without it."""
    from hvdctr.images.build import recipe
    from hvdctr.images.sources import opening, reference
    from hvdctr.images.sources.reference import DaemonImage, FileImage, RegistryImage

    if text in recipe.bundled() or text.lower().endswith((".yaml", ".yml")):
        from hvdctr.images.build import building

        return building.build(building.plan(text, building.BuildOptions())).open()
    found = reference.parse(text)
    if isinstance(found, FileImage) and opening.is_squashfs(found.path):
        return LocalImage.at(found.path)
    from hvdctr.images import importing
    from hvdctr.images.sources import daemon

    if isinstance(found, RegistryImage):
        if daemon.has_image(text):
            found = DaemonImage(text)
        elif not re.search("[:/]", text):  # more likely a typo than a name on Docker Hub
            known = ", ".join(known_names())
            raise HvdctrError(f"there is no image {text!r}", f"name a .sqsh file, docker://{text}, or one of: {known}")
        else:
            for record in store.records():  # as with Docker, an image that is here is not pulled again
                if record.source == str(found) and record.path.exists():
                    image = record.open()
                    if image.info.source == record.source and image.info.config.architecture == oci_architecture():
                        return image
    return importing.import_image(found, None).open()
