"""Installed packages as a small image of their own, kept by what they were made from."""

import hashlib
import json
import os

from hvdctr.cluster.packages.request import Request
from hvdctr.cluster.workers.added import Packages
from hvdctr.cluster.workers.options import WorkerOptions
from hvdctr.images.config import ImageInfo
from hvdctr.images.store import LocalImage
from hvdctr.remote.common import folders
from hvdctr.remote.common.files import locked, write_file
from hvdctr.remote.host.images import digest_of

FORMAT = 1
_INDEXES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL")


def resolve(request: Request, image: LocalImage, options: WorkerOptions) -> Packages:
    """The packages for this image. pip runs only if it has not for the same request, files and image."""
    inputs = request.inputs()
    key = ascii((FORMAT, digest_of(str(image.path)), inputs.digest, [os.environ.get(name) for name in _INDEXES]))
    path = folders.cache() / "packages" / f"{hashlib.sha256(key.encode()).hexdigest()}.sqsh"
    note = path.with_suffix(".json")
    with locked(path.with_suffix(".lock")):
        if not (note.exists() and path.exists()):
            from hvdctr.cluster.packages.installing import install  # slow to load

            write_file(note, json.dumps({"site": install(request, inputs, image, options, path)}).encode())
    return Packages(LocalImage("the added packages", path, ImageInfo()), json.loads(note.read_bytes())["site"])
