"""Reading a few values out of a TensorFlow 2 training step, eager or traced, and changing none.

A traced step keeps its taps for good, since tracing it again would restart its random numbers. Each is therefore behind
a switch: a variable, which the graph turns off when the audit ends. The taps have a name scope of their own, since
Horovod matches tensors by name.
"""

import math
import sys
import traceback
import weakref
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from . import tf_graphs
from .samples import VALUES, Samples, Update, evenly, places, stride

_XLA = "its step is compiled by XLA (jit_compile), which lets no value out"
_NO_TAPE = "no GradientTape was seen to make them"
_OTHER_LOSS = "they are not plainly those of a mean or a sum over the batch, in a tf.function"


def _plain(variable: Any) -> Any:
    """Keras 3 wraps TensorFlow's variables."""
    return variable._value if hasattr(variable, "path") and hasattr(variable, "_value") else variable


def _is_sampled(tf: Any, gradient: Any, variable: Any) -> bool:
    is_variable = gradient is not None and isinstance(variable, tf.Variable)
    return is_variable and variable.dtype.is_floating and bool(variable.shape.num_elements())


def _some_of(tf: Any, tensor: Any, variable: Any) -> Any:
    """An embedding's gradient has its rows summed, and gives fewer values, so it is never compared with a dense one."""
    size, count = variable.shape.num_elements(), VALUES
    if isinstance(tensor, tf.IndexedSlices):
        tensor, size, count = tf.reduce_sum(tensor.values, 0), size // int(variable.shape[0]), VALUES // 2
    return tf.gather(tf.reshape(tensor, [-1]), tf.constant(places(size, count), tf.int64))


def _some_weights(tf: Any, is_sparse: bool, variable: Any) -> Any:
    """Reading all of an embedding would copy it, and it may fill the GPU."""
    if not is_sparse:
        return _some_of(tf, variable.read_value(), variable)
    rows = tf.constant(places(int(variable.shape[0])), tf.int64)
    return tf.reshape(tf.gather(variable, rows), [rows.shape[0], -1])[:, 0]


def _rate(tf: Any, optimizer: Any) -> Any:
    """Found without the optimizer's properties, which make variables. A schedule of the user's own is not called."""
    rate = getattr(optimizer, "_hyper", {}).get("learning_rate")
    for name in ("_current_learning_rate", "_learning_rate", "_lr"):
        rate = _plain(getattr(optimizer, name, None)) if rate is None else rate
    if callable(rate) and type(rate).__module__.startswith(("keras.", "tf_keras.", "tensorflow.")):
        count = _plain(vars(optimizer).get("_iterations", vars(optimizer).get("iterations")))
        rate = rate(tf.constant(0, tf.int64) if count is None else count)
    return tf.cast(math.nan if rate is None or callable(rate) else rate, tf.float64)


def _strategy(tf: Any) -> Any:
    return tf.distribute.get_strategy() if tf.distribute.has_strategy() else None


def _obstacle(tf: Any) -> Optional[str]:
    """Why values cannot be read out of the current graph, or None if they can."""
    strategy = _strategy(tf)
    if strategy and "CollectiveAllReduce" not in type(strategy.extended).__name__:
        return f"it trains under {type(strategy).__name__}, and not MultiWorkerMirroredStrategy"
    contexts = sys.modules["tensorflow.python.ops.control_flow_util"]
    if not tf.executing_eagerly() and contexts.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        return _XLA
    return None


def _is_passed_over(tf: Any) -> bool:
    """Whether this is a Jacobian, a function being exported, or any replica in this process but its first."""
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(None)]
    is_further = _strategy(tf) and getattr(tf.distribute.get_replica_context(), "_replica_id", None) != 0
    return bool(is_further) or any("parallel_for" in each or "saved_model/save.py" in each for each in files)


def _passes(optimizer: Any) -> int:
    """Over how many batches Horovod or Keras 3 gathers a step's gradients."""
    helper = getattr(optimizer, "_agg_helper", None)
    count = getattr(helper, "backward_passes_per_step", None) or getattr(optimizer, "gradient_accumulation_steps", None)
    return int(count or 1)


class Taps:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._tapped: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
        self._switch: Any = None
        self._size: Optional[int] = None  # of the latest batch
        self._loss_shares: Dict[int, Optional[float]] = {}  # by variable: its loss over that one's mean on a replica
        self._is_fitting = False
        self._compiled: Dict[int, Callable[[], None]] = {}  # by optimizer: samples a step that XLA has compiled

    def batch(self, data: Any) -> None:
        """Dropout makes the gradients of equal batches differ, so Keras's batches are compared too."""
        tf = sys.modules["tensorflow"]
        tensors = [each for each in tf.nest.flatten(data) if isinstance(each, tf.Tensor)]
        numbers = [each for each in tensors if each.dtype.is_floating or each.dtype.is_integer]
        self.model_input(data)
        if _obstacle(tf) or _is_passed_over(tf) or not numbers or numbers[0] is not tensors[0]:
            return

        def read() -> List[Any]:
            flat = [tf.reshape(each, [-1]) for each in numbers]
            return [tf.shape(numbers[0])[:1], *(each[:: stride(tf.size(each))] for each in flat)]

        def take(values: Sequence[Any]) -> None:
            self._size = int(values[0][0]) if len(values[0]) else None
            self._samples.take_batch(values[1:])

        self._tap(read, take)

    def model_input(self, data: Any) -> None:
        shapes = [getattr(each, "shape", None) for each in sys.modules["tensorflow"].nest.flatten(data)]
        self._size = next((next(iter(each), None) for each in shapes[:1] if each), None) or self._size

    def scale(self, scaler: Any) -> None:
        tf, key = sys.modules["tensorflow"], id(scaler.inner_optimizer)
        if not _obstacle(tf) and not _is_passed_over(tf):
            self._tap(lambda: [tf.identity(scaler.loss_scale)], lambda got: self._samples.take_scale(key, got[0]))

    def gradients(self, loss: Any, sources: Any, gradients: Any) -> None:
        tf = sys.modules["tensorflow"]
        given = zip(tf.nest.flatten(gradients), map(_plain, tf.nest.flatten(sources)))
        pairs = evenly([each for each in given if _is_sampled(tf, *each)])
        if not pairs or _obstacle(tf) or _is_passed_over(tf):
            return
        keys = [id(variable) for _, variable in pairs]
        self._tapped.update((id(variable), variable) for _, variable in pairs)
        is_readable = _strategy(tf) and not tf.executing_eagerly() and isinstance(loss, tf.Tensor)
        form = tf_graphs.loss_form(loss) if is_readable else None

        def read() -> List[Any]:
            terms = tf.constant(1) if not form or form.terms is None else tf.size(form.terms)
            return [terms, *(_some_of(tf, *each) for each in pairs)]

        def take(values: Sequence[Any]) -> None:
            self._loss_shares.update(dict.fromkeys(keys, form.scale * float(values[0]) if form else None))
            self._samples.take_gradients(keys, values[1:])

        self._tap(read, take)

    def step(self, optimizer: Any, given: Sequence[Tuple[Any, Any]], reduces: bool) -> None:
        """`reduces`: under a strategy, the optimizer is yet to sum these gradients over the replicas."""
        tf, samples = sys.modules["tensorflow"], self._samples
        if _is_passed_over(tf):
            return
        obstacle, strategy = _obstacle(tf), _strategy(tf)
        usable = [(at, x, _plain(y)) for at, (x, y) in enumerate(given) if _is_sampled(tf, x, _plain(y))]
        if not usable or (obstacle and not (obstacle == _XLA and self._is_fitting)):
            samples.give_up(obstacle or "its optimizer's variables are not TensorFlow's")
            return
        if strategy and getattr(strategy.extended, "_num_workers", 1) > 1:
            samples.take_init()
        chosen = evenly([each for each in usable if id(each[2]) in self._tapped] or usable)
        names = [getattr(given[at][1], "path", None) or each.name for at, _, each in chosen]
        about = [{"key": id(x), "label": f"{at} {x.shape}", "name": name} for (at, _, x), name in zip(chosen, names)]
        variables = [(isinstance(gradient, tf.IndexedSlices), each) for _, gradient, each in chosen]
        key, inner = id(optimizer), getattr(optimizer, "inner_optimizer", optimizer)
        api = "horovod" if "horovod" in sys.modules and not strategy else "distribute"
        update = Update(api, type(inner).__name__, blind=obstacle or (_OTHER_LOSS if strategy else _NO_TAPE))
        replicas = strategy.num_replicas_in_sync if strategy else 1
        in_process = len(strategy.extended.worker_devices) if strategy else 1

        def read() -> List[Any]:
            applied = () if obstacle else chosen
            weights = [_some_weights(tf, *each) for each in variables]
            return [_rate(tf, inner), *weights, *(_some_of(tf, *each[1:]) for each in applied)]

        def take(got: Sequence[Any]) -> None:
            made = update._replace(rate=float(got[0]))
            if strategy and reduces:
                share = self._loss_shares.get(id(chosen[0][2]))
                made = made._replace(reduced=True, factor=share and share * replicas, replicas=replicas)
            if self._size:
                samples.take_batch_size(self._size * in_process * _passes(optimizer))
            samples.take_step(key, made, about, got[1 : len(about) + 1], got[len(about) + 1 :])

        if obstacle:
            self._compiled[key] = lambda: self._tap(read, take)
        else:
            self._tap(read, take)

    def between_calls(self) -> None:
        """Keras is about to train on a batch. The weights of a step that XLA has compiled are read from out here."""
        self._is_fitting = True
        for sample in self._compiled.values():
            sample()

    def _tap(self, read: Callable[[], List[Any]], take: Callable[[List[Any]], None]) -> None:
        """Give `take` the values of the tensors that `read` makes: now if eager, else each time the graph runs."""
        tf, samples = sys.modules["tensorflow"], self._samples
        if tf.executing_eagerly():
            take([each.numpy().astype(float) for each in read()])
            return

        def take_safely(*values: Any) -> bool:
            with samples.guarded():
                take([each.astype(float) for each in values])
            return samples.active

        def sample() -> Any:
            values = read()
            with tf.device("/CPU:0"):
                goes_on = tf.reshape(tf.numpy_function(take_safely, values, tf.bool), [])
                self._switch.assign(goes_on, read_value=False)
                return goes_on

        if self._switch is None:  # made directly, or a strategy would mirror it and a tf.function would own it
            with tf.init_scope(), tf.device("/CPU:0"):
                variables = sys.modules["tensorflow.python.ops.resource_variable_ops"]
                self._switch = variables.ResourceVariable(True, trainable=False, name="hvdctr_audit")
        with tf.name_scope("hvdctr_audit"):
            graph = tf.compat.v1.get_default_graph()
            if not hasattr(graph, "hvdctr_audit"):  # a second read would have to wait for the first tap
                graph.hvdctr_audit = self._switch.read_value()
            tf.cond(graph.hvdctr_audit, sample, lambda: tf.constant(False))
