"""Reading a few values out of a training step, eager or traced, and changing none.

A traced step keeps its taps for good, since tracing it again would restart its random numbers. Each is therefore behind
a switch, which costs one call into Python. The taps have a name scope of their own: Horovod matches tensors by name.
"""

import hashlib
import math
import random
import sys
import traceback
import weakref
from typing import Any, Callable, List, Optional, Sequence, Tuple

from .samples import Samples

_VARIABLES = 12  # of each optimizer
_VALUES = 24  # of each variable
_BATCH_VALUES = 1024


def _evenly(items: Sequence[Any]) -> List[Any]:
    count = min(len(items), _VARIABLES)
    return [items[at * (len(items) - 1) // max(count - 1, 1)] for at in range(count)]


def _is_sampled(tf: Any, gradient: Any, variable: Any) -> bool:
    is_variable = gradient is not None and isinstance(variable, tf.Variable)
    return is_variable and variable.dtype.is_floating and bool(variable.shape.num_elements())


def _places(tf: Any, size: int, count: int = _VALUES) -> Any:
    """Random indexes, the same on every rank. Evenly spaced ones might all fall in one dead unit."""
    return tf.constant(random.Random(size).sample(range(size), min(size, count)), tf.int64)


def _some_of(tf: Any, tensor: Any, variable: Any) -> Any:
    """An embedding's gradient has its rows summed, and gives fewer values, so it is never compared with a dense one."""
    size, count = variable.shape.num_elements(), _VALUES
    if isinstance(tensor, tf.IndexedSlices):
        tensor, size, count = tf.reduce_sum(tensor.values, 0), size // int(variable.shape[0]), _VALUES // 2
    return tf.cast(tf.gather(tf.reshape(tensor, [-1]), _places(tf, size, count)), tf.float64)


def _some_weights(tf: Any, gradient: Any, variable: Any) -> Any:
    """Reading all of an embedding would copy it, and it may fill the GPU."""
    if not isinstance(gradient, tf.IndexedSlices):
        return _some_of(tf, variable.read_value(), variable)
    rows = _places(tf, int(variable.shape[0]))
    return tf.cast(tf.reshape(variable.sparse_read(rows), [rows.shape[0], -1])[:, 0], tf.float64)


def _rate(tf: Any, optimizer: Any) -> Any:
    """Found without the optimizer's properties, which make variables. A schedule of the user's own is not called."""
    rate = getattr(optimizer, "_hyper", {}).get("learning_rate")
    for name in ("_current_learning_rate", "_learning_rate", "_lr"):
        rate = getattr(optimizer, name, None) if rate is None else rate
    if callable(rate) and type(rate).__module__.startswith(("keras.", "tf_keras.", "tensorflow.")):
        count = getattr(optimizer, "_iterations", None)
        rate = rate(tf.constant(0, tf.int64) if count is None else count)
    return tf.cast(math.nan if rate is None or callable(rate) else rate, tf.float64)


def _obstacle(tf: Any) -> Optional[str]:
    """Why values cannot be read out of the current graph, or None if they can."""
    if not tf.__version__.startswith("2.") or not tf.compat.v1.executing_eagerly_outside_functions():
        return "it trains in a TensorFlow 1 graph, whose random numbers would change if anything were added"
    if tf.distribute.has_strategy():
        return "it trains under a tf.distribute strategy"
    contexts = sys.modules["tensorflow.python.ops.control_flow_util"]
    if not tf.executing_eagerly() and contexts.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        return "its step is compiled by XLA (jit_compile), which lets no value out"
    return None


def _is_not_training() -> bool:
    """Whether these gradients are for a Jacobian or a function being exported, and not for training."""
    return any(
        "parallel_for" in each.f_code.co_filename or "saved_model/save.py" in each.f_code.co_filename
        for each, _ in traceback.walk_stack(None)
    )


class Taps:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._tapped: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()

    def batch(self, data: Any) -> None:
        """Dropout makes the gradients of equal batches differ, so Keras's batches are compared too."""
        tf = sys.modules["tensorflow"]
        tensors = [each for each in tf.nest.flatten(data) if isinstance(each, tf.Tensor)]
        numbers = [each for each in tensors if each.dtype.is_floating or each.dtype.is_integer]
        if _obstacle(tf) or not numbers or numbers[0] is not tensors[0]:
            return

        def read() -> List[Any]:
            flat = [tf.reshape(each, [-1]) for each in numbers]
            return [tf.cast(each[:: tf.size(each) // _BATCH_VALUES * 2 + 1], tf.float64) for each in flat]

        def take(values: Sequence[Any]) -> None:
            self._samples.take_batch(hashlib.sha256(b"".join(each.tobytes() for each in values)).hexdigest()[:16])

        self._tap(read, take)

    def scale(self, scaler: Any) -> None:
        tf, key = sys.modules["tensorflow"], id(scaler.inner_optimizer)
        if not _obstacle(tf) and not _is_not_training():
            self._tap(lambda: [tf.identity(scaler.loss_scale)], lambda got: self._samples.take_scale(key, got[0]))

    def gradients(self, sources: Any, gradients: Any) -> None:
        tf = sys.modules["tensorflow"]
        given = zip(tf.nest.flatten(gradients), tf.nest.flatten(sources))
        pairs = _evenly([each for each in given if _is_sampled(tf, *each)])
        if not pairs or _obstacle(tf) or _is_not_training():
            return
        keys = [id(variable) for _, variable in pairs]
        self._tapped.update((id(variable), variable) for _, variable in pairs)
        self._tap(lambda: [_some_of(tf, *each) for each in pairs], lambda got: self._samples.take_gradients(keys, got))

    def step(self, optimizer: Any, given: Sequence[Tuple[Any, Any]]) -> None:
        tf = sys.modules["tensorflow"]
        if _is_not_training():
            return
        obstacle = _obstacle(tf)
        usable = [] if obstacle else [(at, *each) for at, each in enumerate(given) if _is_sampled(tf, *each)]
        if not usable:
            self._samples.give_up(obstacle or "its optimizer's variables are not TensorFlow's own, as under Keras 3")
            return
        chosen = _evenly([each for each in usable if id(each[2]) in self._tapped] or usable)
        about = [{"key": id(each), "label": f"{at} {each.shape}", "name": each.name} for at, _, each in chosen]
        key, count = id(optimizer), len(chosen)

        def read() -> List[Any]:
            weights = [_some_weights(tf, *each[1:]) for each in chosen]
            return [_rate(tf, optimizer), *weights, *(_some_of(tf, *each[1:]) for each in chosen)]

        self._tap(read, lambda got: self._samples.take_step(key, about, got[0], got[1 : count + 1], got[count + 1 :]))

    def _tap(self, read: Callable[[], List[Any]], take: Callable[[List[Any]], None]) -> None:
        """Give `take` the values of the tensors that `read` makes: now if eager, else each time the graph runs."""
        tf, samples = sys.modules["tensorflow"], self._samples
        if tf.executing_eagerly():
            take([each.numpy() for each in read()])
            return

        def take_safely(*values: Any) -> bool:
            with samples.guarded():
                take(list(values))
            return True

        def in_python(function: Callable[..., bool], values: List[Any]) -> Any:
            with tf.device("/CPU:0"):
                return tf.reshape(tf.numpy_function(function, values, tf.bool), [])

        with tf.name_scope("hvdctr_audit"):
            tf.cond(
                in_python(lambda: samples.active, []),
                lambda: in_python(take_safely, read()),
                lambda: tf.constant(False),
            )
