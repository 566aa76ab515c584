"""The adapter for TensorFlow 1 graphs, whatever runs their sessions: a loop, a supervisor, an estimator or Keras.

An added operation would shift the seeds of the random ones after it. So the graph is only read, and the variables are
fetched, before each step, through tensors that it has already.
"""

import collections
import math
import re
import sys
import threading
from typing import Any, Callable, Dict, FrozenSet, Iterator, List, Mapping, NamedTuple, Optional, Set, Tuple

from . import tf_graphs
from .patching import TENSORFLOW, Patches, wrap
from .samples import Samples, Update, evenly, places, stride

_WRITES = re.compile(r"(Resource)?(Sparse)?(Apply|Assign|Scatter)\w*|If")
_INPUTS = re.compile(r"IteratorGetNext(Sync)?|QueueDequeue(Many|UpTo)?(V2)?|Unstage")
_READS = ("Variable", "VariableV2", "VarHandleOp", "ReadVariableOp")
_MOST_VALUES = 1 << 24  # of a variable, since it is fetched whole


class _Gradient(NamedTuple):
    variable: Any  # a tensor with its value
    name: str
    own: Any
    loss: Any


class _Step(NamedTuple):
    """What a call of a session does, if it trains."""

    chosen: List[_Gradient]
    update: Update
    rate: Any  # a tensor that can be fetched alone, or None
    forward: Set[Any]  # the operations that lead to the loss
    inputs: List[Any]  # the tensors in which the graph reads its batch
    loss: Any  # None if the ranks have it in common
    batch_size: Optional[int]


def _flat(fetches: Any) -> Iterator[Any]:
    """tf.nest sorts a dictionary's keys, and a monitored session has its hooks for keys."""
    if isinstance(fetches, (Mapping, list, tuple)):
        for each in fetches.values() if isinstance(fetches, Mapping) else fetches:
            yield from _flat(each)
    elif fetches is not None:
        yield fetches


def _operation(graph: Any, fetch: Any) -> Any:
    """None for what is no element of the graph, such as a sparse tensor."""
    try:
        element = graph.as_graph_element(fetch)
    except (TypeError, ValueError, KeyError):
        return None
    return getattr(element, "op", element)


def _has_effect(operation: Any) -> bool:
    is_stateful = operation.op_def.is_stateful or _WRITES.fullmatch(operation.type)
    return operation.type == "Placeholder" or (bool(is_stateful) and operation.type not in _READS)


def _harmless(tensor: Any) -> bool:
    """Whether it can be fetched without a feed, and without an effect."""
    return bool(tensor.graph.is_fetchable(tensor)) and not any(map(_has_effect, tf_graphs.ancestors([tensor.op])))


def _rate(apply: Any) -> Any:
    names = [each.name for each in apply.op_def.input_arg]
    tensor = next((each for name, each in zip(names, apply.inputs) if name in ("lr", "alpha")), None)
    while tensor is not None and not _harmless(tensor):  # it may just be made to wait for something
        tensor = tensor.op.inputs[0] if tensor.op.type in ("Identity", "Cast", "Switch") else None
    return tensor


def _images_in_a_batch(forward: Set[Any], trained: Set[str]) -> Optional[int]:
    """For a graph that makes up its own: the length of what is convolved, or else of a variable that holds images."""
    held = [each for each in forward if each.type in _READS and each.name not in trained]
    held = [each for each in held if all(one.op.name not in trained for one in each.inputs)]
    images = [each.inputs[0] for each in forward if each.type == "Conv2D"] or [each.outputs[0] for each in held]
    sizes = {each.shape.as_list()[0] for each in images if each.shape.ndims == 4}
    return sizes.pop() if len(sizes) == 1 else None


class Sessions:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._gradients: Dict[Any, List[_Gradient]] = {}  # by graph
        self._steps: Dict[FrozenSet[Any], Optional[_Step]] = {}  # by the operations that are fetched
        self._ours = threading.local()

    def patches(self) -> Patches:
        return {
            TENSORFLOW + r"ops\.gradients_util": lambda module: wrap(module, "_GradientsHelper", self._differentiate),
            TENSORFLOW + r"eager\.backprop": lambda module: wrap(module.GradientTape, "gradient", self._from_tape),
            TENSORFLOW + r"client\.session": self._patch_session,
        }

    def _patch_session(self, module: Any) -> None:
        wrap(module.BaseSession, "run", self._run)
        wrap(module.BaseSession, "_make_callable_from_options", self._make_callable)  # for Keras
        wrap(module.BaseSession._Callable, "__call__", self._call)

    def _differentiate(self, original: Any, ys: Any, xs: Any, *more: Any, **named: Any) -> Any:
        gradients = original(ys, xs, *more, **named)
        self._remember(ys, xs, gradients)
        return gradients

    def _from_tape(self, original: Any, tape: Any, target: Any, sources: Any, *more: Any, **named: Any) -> Any:
        gradients = original(tape, target, sources, *more, **named)
        self._remember(target, sources, gradients)
        return gradients

    def _remember(self, losses: Any, sources: Any, gradients: Any) -> None:
        tf = sys.modules["tensorflow"]
        if not self._samples.active or tf.executing_eagerly() or tf.compat.v1.get_default_graph().building_function:
            return
        with self._samples.guarded():
            loss = next(_flat(losses))
            for source, own in zip(tf.nest.flatten(sources), tf.nest.flatten(gradients)):
                operation = getattr(source, "op", None)
                if own is not None and operation and operation.type in _READS:
                    found = _Gradient(operation.graph.as_graph_element(source), operation.name, own, loss)
                    self._gradients.setdefault(operation.graph, []).append(found)
            self._steps = {}

    def _run(self, original: Any, session: Any, fetches: Any, feed_dict: Any = None, *more: Any, **named: Any) -> Any:
        step = self._step_of(session, fetches) if self._samples.active else None
        if not step:
            return original(session, fetches, feed_dict, *more, **named)
        finish, extra = self._begin(session, step, feed_dict or {})
        results, values = original(session, [fetches, extra], feed_dict, *more, **named)
        finish(values)
        return results

    def _make_callable(self, original: Any, session: Any, options: Any) -> Any:
        made = original(session, options)
        made.hvdctr_audit = [*options.fetch, *options.target], list(options.feed)
        return made

    def _call(self, original: Any, call: Any, *values: Any, **named: Any) -> Any:
        fetches, feeds = getattr(call, "hvdctr_audit", ([], []))
        step = self._step_of(call._session, fetches) if self._samples.active else None
        if not step:
            return original(call, *values, **named)
        finish, _ = self._begin(call._session, step, dict(zip(feeds, values)))
        results = original(call, *values, **named)
        finish([])
        return results

    def _step_of(self, session: Any, fetches: Any) -> Optional[_Step]:
        if session.graph not in self._gradients or getattr(self._ours, "now", False):
            return None
        with self._samples.guarded():
            key = frozenset(filter(None, (_operation(session.graph, each) for each in _flat(fetches))))
            if key not in self._steps:
                self._steps[key] = self._read(session, tf_graphs.ancestors(key))
            return self._steps[key]
        return None

    def _read(self, session: Any, operations: Set[Any]) -> Optional[_Step]:
        tf, graph = sys.modules["tensorflow"], session.graph
        computed = [each for each in self._gradients[graph] if each.own.op in operations]
        if not computed or not any(_WRITES.fullmatch(each.type) for each in operations):
            return None
        if session.sess_str or any(each.type.startswith("Collective") for each in operations):
            self._samples.give_up("its graph is spread over TensorFlow's own servers")
            return None
        small = {each.name: each for each in computed if 0 < (each.variable.shape.num_elements() or 0) <= _MOST_VALUES}
        chosen, loss = evenly(list(small.values())), computed[0].loss
        if not chosen:
            return None
        size = sys.modules["horovod.tensorflow"].size() if self._samples.initialised else 1
        dense = (each.own for each in chosen if not isinstance(each.own, tf.IndexedSlices))
        factors = {tf_graphs.reduction_factor(each, operations, size) for each in dense}
        factor = factors.pop() if len(factors) == 1 else None
        reduced = True if factor else None if tf_graphs.has_collective(operations) else False
        apply = min((x for x in operations if tf_graphs.APPLIES.fullmatch(x.type)), key=lambda x: x.name, default=None)
        update = Update("graph", apply.type.partition("Apply")[2] if apply else "", math.nan, reduced, factor)
        update = update._replace(blind=f"the graph does {'not' if reduced is False else 'more than'} reduce them")
        forward = tf_graphs.ancestors([loss.op], with_control=False)
        readers = sorted((each for each in forward if _INPUTS.fullmatch(each.type)), key=lambda each: each.name)
        outputs = (each for one in readers if one in operations and graph.is_fetchable(one) for each in one.outputs)
        inputs = [each for each in outputs if each.dtype.is_floating or each.dtype.is_integer]
        is_own = graph.is_fetchable(loss) and not tf_graphs.has_collective(forward)
        is_own = is_own and not any(map(_has_effect, tf_graphs.ancestors([loss.op]) - operations))
        has_towers = len(computed) > len({each.name for each in computed})
        batch_size = None if has_towers else _images_in_a_batch(forward, {each.name for each in computed})
        return _Step(chosen, update, apply and _rate(apply), forward, inputs, loss if is_own else None, batch_size)

    def _begin(
        self, session: Any, step: _Step, feeds: Mapping[Any, Any]
    ) -> Tuple[Callable[[List[Any]], None], List[Any]]:
        """Returns what to call after the step, with the values of the tensors that are to be fetched in it."""
        numpy, samples = sys.modules["numpy"], self._samples
        fed: List[Any] = []
        read: List[Any] = []
        self._ours.now = True
        with samples.guarded():
            given = ((_operation(session.graph, key), value) for key, value in feeds.items())
            named = {each.name: numpy.asarray(value) for each, value in given if each in step.forward}
            fed = [each for _, each in sorted(named.items()) if each.ndim]
            wanted = [each.variable for each in step.chosen] + ([] if step.rate is None else [step.rate])
            read = [each.ravel()[places(each.size)] for each in map(numpy.asarray, session.run(wanted))]
        self._ours.now = False
        extra = [] if fed else step.inputs or ([] if step.loss is None else [step.loss])

        def finish(values: List[Any]) -> None:
            with samples.guarded():
                self._take_batch(step, fed or list(map(numpy.asarray, values)), is_loss=not fed and not step.inputs)
                about = [{"key": each.name, "label": each.name, "name": each.name} for each in step.chosen]
                update = step.update if step.rate is None else step.update._replace(rate=float(read[-1][0]))
                samples.take_step(tuple(each.name for each in step.chosen), update, about, read[: len(about)])
            if not samples.active:
                self._gradients, self._steps = {}, {}

        return finish, extra

    def _take_batch(self, step: _Step, arrays: List[Any], is_loss: bool) -> None:
        numbers = [each.ravel()[:: stride(each.size)] for each in arrays if each.dtype.kind in "fiub"]
        if numbers:
            self._samples.take_batch([each.astype(float) for each in numbers], "losses" if is_loss else "batches")
        lengths = collections.Counter(len(each) for each in arrays if each.ndim and not is_loss)
        size = lengths.most_common(1)[0][0] if lengths else step.batch_size
        if size:
            self._samples.take_batch_size(size)
