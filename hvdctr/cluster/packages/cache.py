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
from hvdctr.remote.common.files import locked, unless_locked
from hvdctr.remote.host.images import digest_of
from hvdctr.remote.squashfs.reader import Image

FORMAT = 1
_KEPT = 16
_INDEXES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL")


def resolve(request: Request, image: LocalImage, options: WorkerOptions) -> Packages:
    """The packages for this image. A batch script's last spec names such a file, which stands for all of them."""
    is_made = bool(request.specs) and request.specs[-1].endswith(".sqsh")  # a job file's or a cluster's come before it
    path = Path(request.specs[-1]) if is_made else _cached(request, image, options)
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
            _forget_the_oldest(path.parent)
        path.with_suffix(".lock").touch()
    return path


def _forget_the_oldest(folder: Path) -> None:
    """A lock's time is that of the last use. The image's own must stay, since its digest is remembered by it."""
    for lock in sorted(folder.glob("*.lock"), key=os.path.getmtime)[:-_KEPT]:
        with unless_locked(lock) as free:
            if free:
                lock.with_suffix(".sqsh").unlink(missing_ok=True)
