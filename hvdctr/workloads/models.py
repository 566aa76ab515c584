"""The image models of the synthetic benchmark, from plain operations, so that every framework runs the same graph."""

from typing import Any, Callable, Dict, NamedTuple

Layers = Any  # a framework's `convolve`, `relu` and `pool`


def _resnet50(layers: Layers, x: Any) -> Any:
    """Version 1.5, in which a block's stride is on its 3x3 convolution."""
    x = layers.pool(layers.relu(layers.convolve(x, 64, 7, 2)))
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut = x if block else layers.convolve(x, 4 * width, 1, stride)
            x = layers.relu(layers.convolve(x, width, 1))
            x = layers.relu(layers.convolve(x, width, 3, stride))
            x = layers.relu(shortcut + layers.convolve(x, 4 * width, 1, gain=0.1))
    return x


def _small(layers: Layers, x: Any) -> Any:
    for channels, stride in ((16, 1), (32, 2), (64, 2), (128, 2)):
        x = layers.relu(layers.convolve(x, channels, 3, stride))
    return x


class Model(NamedTuple):
    features: Callable[[Layers, Any], Any]
    side: int  # of an image, in pixels
    classes: int


MODELS: Dict[str, Model] = {"resnet50": Model(_resnet50, 224, 1000), "small": Model(_small, 32, 10)}
