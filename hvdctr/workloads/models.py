"""The image models of the synthetic benchmark, from plain operations, so that every release runs the same graph."""

import math
from typing import Any, Callable, Dict, List, NamedTuple


class Layers:
    """Images are NHWC. Weights are float32, and are cast to the type of the values that they meet."""

    def __init__(self, tf: Any) -> None:
        self.tf = tf
        self.weights: List[Any] = []

    def _weight(self, start: Any) -> Any:
        self.weights.append(self.tf.Variable(start))
        return self.weights[-1]

    def _kernel(self, shape: List[int], inputs: int, like: Any) -> Any:
        return self.tf.cast(self._weight(self.tf.random.normal(shape, stddev=math.sqrt(2 / inputs))), like.dtype)

    def convolve(self, x: Any, channels: int, size: int, stride: int = 1, gain: float = 1) -> Any:
        """A convolution followed by batch normalization."""
        tf, before = self.tf, int(x.shape[-1])
        kernel = self._kernel([size, size, before, channels], size * size * before, x)
        x = tf.nn.conv2d(x, kernel, [1, stride, stride, 1], "SAME")
        scale, offset = self._weight(tf.fill([channels], float(gain))), self._weight(tf.zeros([channels]))
        return tf.nn.fused_batch_norm(x, scale, offset, is_training=True)[0]

    def classify(self, x: Any, classes: int) -> Any:
        tf, before = self.tf, int(x.shape[-1])
        scores = tf.matmul(tf.reduce_mean(x, [1, 2]), self._kernel([before, classes], before, x))
        return tf.cast(scores, tf.float32) + self._weight(tf.zeros([classes]))


def _resnet50(layers: Layers, x: Any) -> Any:
    """Version 1.5, in which a block's stride is on its 3x3 convolution."""
    nn = layers.tf.nn
    x = nn.max_pool(nn.relu(layers.convolve(x, 64, 7, 2)), [1, 3, 3, 1], [1, 2, 2, 1], "SAME")
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut = x if block else layers.convolve(x, 4 * width, 1, stride)
            x = nn.relu(layers.convolve(x, width, 1))
            x = nn.relu(layers.convolve(x, width, 3, stride))
            x = nn.relu(shortcut + layers.convolve(x, 4 * width, 1, gain=0.1))
    return x


def _small(layers: Layers, x: Any) -> Any:
    for channels, stride in ((16, 1), (32, 2), (64, 2), (128, 2)):
        x = layers.tf.nn.relu(layers.convolve(x, channels, 3, stride))
    return x


class Model(NamedTuple):
    features: Callable[[Layers, Any], Any]
    side: int  # of an image, in pixels
    classes: int


MODELS: Dict[str, Model] = {"resnet50": Model(_resnet50, 224, 1000), "small": Model(_small, 32, 10)}
