"""What the benchmarks need of a framework. Each module has the classes Rank, Buffers, Trainer and Twins."""

import importlib
import importlib.util
import os
import sys
from typing import Any

WIDTHS = (32, 128, 128, 8)  # of the network that Twins trains
RATE, MOMENTUM = 0.05, 0.9
LOSS_SCALE = 128  # keeps small gradients within float16's range


def load() -> Any:
    """Horovod if the image has it and the launcher is one of its own; or else PyTorch."""
    has_horovod, has_torch = (importlib.util.find_spec(name) for name in ("horovod", "torch"))
    is_for_horovod = "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ or "HOROVOD_RANK" in os.environ
    if has_horovod and is_for_horovod and importlib.util.find_spec("tensorflow"):
        return importlib.import_module(".horovod", __package__)
    if not has_torch:
        sys.exit("the benchmarks need an image with PyTorch, or TensorFlow and Horovod under mpirun or horovodrun")
    return importlib.import_module(".pytorch", __package__)


def first_weights(seed: int) -> Any:
    """The kernel and the bias of each layer of that network, as NumPy arrays."""
    import numpy as np

    random, weights = np.random.RandomState(seed), []
    for before, after in zip(WIDTHS, WIDTHS[1:]):
        weights += [random.normal(0, before**-0.5, (before, after)).astype("float32"), np.zeros(after, "float32")]
    return weights


def say(rank: Any, text: str) -> None:
    if rank.number == 0:
        print(text, file=sys.stderr, flush=True)
