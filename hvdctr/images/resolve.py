"""What the user means by IMAGE: a squashfs file, a stored image, a recipe, or any source."""

import os
import re
from pathlib import Path

from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.images import store
from hvdctr.images.config import oci_architecture
from hvdctr.images.store import LocalImage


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
    if store.find(text) is None and (os.path.isfile(path) or text.endswith(".sqsh")):
        return LocalImage.at(path)
    return store.named(text).open()


def resolve(text: str) -> LocalImage:
    """The image's file, which is built or imported first if it has to be."""
    if record := store.find(text):
        return record.open()
    if text.endswith(".sqsh") and os.path.isfile(text):
        return LocalImage.at(Path(text))
    return _made(text)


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
