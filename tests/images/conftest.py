import itertools
import os
import random
import time

import pytest

from hvdctr.images.importing import import_image
from hvdctr.images.sources import reference, transfer
from tests.harness import trees
from tests.harness.layers import TestImage, file, layer, whiteout
from tests.harness.registries import FakeRegistry

NOISE = random.Random(12).randbytes(300_000)
LAYERS = [layer(file("noise", NOISE), file("gone")), layer(whiteout("gone")), layer(file("top", b"t"))]
FILES = {"noise": NOISE, "top": b"t"}


@pytest.fixture
def squash(tmp_path):
    """Converts layers, or a whole test image, and gives the path of the squashfs file."""
    numbers = itertools.count()

    def squash(*layers, compression="zstd", **settings):
        image = layers[0] if layers and isinstance(layers[0], TestImage) else TestImage(list(layers), **settings)
        folder = tmp_path / f"image{next(numbers)}"
        source = reference.parse(str(image.to_folder(folder / "oci")))
        return import_image(source, folder / "out.sqsh", compression, force=True).path

    return squash


@pytest.fixture
def docker_folder(tmp_path, monkeypatch):
    """No proxy, and no Docker login, of the user's."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    (tmp_path / "docker").mkdir()
    return tmp_path / "docker"


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between tries, which are noted and not waited for."""
    noted = []
    monkeypatch.setattr(transfer, "time", type("Clock", (), {"sleep": noted.append, "time": time.time}))
    return noted


@pytest.fixture
def pull(tmp_path, pauses):
    def pull(name, plain_http=True):
        return trees.contents(
            import_image(reference.parse(name), tmp_path / "out.sqsh", plain_http=plain_http, force=True).path
        )

    return pull


@pytest.fixture
def fake():
    with FakeRegistry(TestImage(LAYERS)) as server:
        server.name = f"{server.address}/team/image:1"
        server.big = server.image.manifest["layers"][0]["digest"]
        yield server
