import itertools

import pytest

from hvdctr.images import reference
from hvdctr.images.importing import import_image
from tests.harness.layers import TestImage


@pytest.fixture
def squash(tmp_path):
    """Converts layers, or a whole test image, and gives the path of the squashfs file."""
    numbers = itertools.count()

    def squash(*layers, compression="zstd", **settings):
        image = layers[0] if layers and isinstance(layers[0], TestImage) else TestImage(list(layers), **settings)
        folder = tmp_path / f"image{next(numbers)}"
        source = reference.parse(str(image.to_folder(folder / "oci")))
        return import_image(source, folder / "out.sqsh", compression).path

    return squash
