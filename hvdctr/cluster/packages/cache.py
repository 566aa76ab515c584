"""Installed packages as a small image of their own, kept by what they were made from."""

import hashlib
import os
from pathlib import Path

from hvdctr.cluster.packages.request import Request
from hvdctr.cluster.workers.added import SITE, Packages
from hvdctr.cluster.workers.options import WorkerOptions
from hvdctr.core.errors import UsageError
from hvdctr.images.config import ImageInfo
from hvdctr.images.store import LocalImage
from hvdctr.remote.common import folders
from hvdctr.remote.common.files import locked
from hvdctr.remote.host.images import digest_of
from hvdctr.remote.squashfs.reader import Image

FORMAT = 1
_INDEXES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL")


def resolve(request: Request, image: LocalImage, options: WorkerOptions) -> Packages:
    """The packages for this image. A spec that names such a file, as a batch script's does, stands for all of them."""
    path = next((Path(each) for each in request.specs if each.endswith(".sqsh")), None) or _cached(
        request, image, options
    )
    with Image(str(path)) as opened:
        site = opened.text(SITE)
    if not site:
        raise UsageError(f"{path} holds no packages that hvdctr has installed", "give an image with --image")
    return Packages(LocalImage("the added packages", path.absolute(), ImageInfo()), site)


def _cached(request: Request, image: LocalImage, options: WorkerOptions) -> Path:
    """pip runs only if it has not for the same request, files and image."""
    inputs = request.inputs()
    key = ascii((FORMAT, digest_of(str(image.path)), inputs.digest, [os.environ.get(name) for name in _INDEXES]))
    path = folders.cache() / "packages" / f"{hashlib.sha256(key.encode()).hexdigest()}.sqsh"
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            from hvdctr.cluster.packages.installing import install  # slow to load

            install(request, inputs, image, options, path)
    return path
