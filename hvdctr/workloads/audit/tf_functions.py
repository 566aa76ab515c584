"""The adapter for TensorFlow 2, with Keras 2 or 3, and with Horovod or tf.distribute: where it gets in."""

import contextlib
import sys
import threading
from typing import Any, Callable, Sequence, Tuple

from .patching import KERAS, TENSORFLOW, Patches, methods, wrap
from .samples import Samples
from .tf_taps import Taps

_OPTIMIZERS = KERAS + r"(.*\.(base_)?optimizer(_v2)?|optimizers\.loss_scale_optimizer)"
_OPTIMIZERS += "|" + TENSORFLOW + r"training\.optimizer"


class Functions:
    def __init__(self, samples: Samples) -> None:
        self._samples, self._taps = samples, Taps(samples)
        self._applying = threading.local()

    def patches(self) -> Patches:
        return {
            TENSORFLOW + r"eager\.backprop": lambda module: wrap(module.GradientTape, "gradient", self._gradient),
            KERAS + r"(engine\.training|backend\.tensorflow\.trainer)": methods(
                make_train_function=self._make_train_function, train_step=self._train_step, __call__=self._call_model
            ),
            KERAS + r"callbacks(\.callback_list)?": self._patch_callbacks,
            KERAS + r"mixed_precision\.loss_scale_optimizer": methods(get_unscaled_gradients=self._unscale),
            KERAS + r"models\.(functional|sequential)": methods(call=self._call_model),  # Keras 3's
            _OPTIMIZERS: methods(apply_gradients=self._apply_gradients, apply=self._apply),
        }

    def _patch_callbacks(self, module: Any) -> None:
        if hasattr(module, "CallbackList"):
            wrap(module.CallbackList, "on_train_batch_begin", self._before_batch)

    def _is_tapping(self) -> bool:
        """A traced function is tapped even after the audit has ended here, since it may still run on other ranks.

        Taps shift the numbers in the names of TensorFlow's conditionals, by which Horovod matches the ranks' tensors.
        """
        tf = sys.modules.get("tensorflow")
        if not tf or not tf.__version__.startswith("2.") or not tf.compat.v1.executing_eagerly_outside_functions():
            return False  # see tf_sessions.py
        return self._samples.active or (hasattr(tf, "inside_function") and tf.inside_function())

    def _tap(self, tap: Callable[..., None], *arguments: Any) -> None:
        if self._is_tapping():
            with self._samples.guarded():
                tap(*arguments)

    def _make_train_function(self, original: Any, model: Any, *arguments: Any, **named: Any) -> Any:
        with contextlib.suppress(Exception):  # an old Keras, or a graph
            steps = getattr(model, "_steps_per_execution", None)
            self._samples.steps_in_a_call = int(model.steps_per_execution if steps is None else steps.numpy())
        return original(model, *arguments, **named)

    def _before_batch(self, original: Any, *arguments: Any, **named: Any) -> Any:
        if self._samples.active:
            self._tap(self._taps.between_calls)
        return original(*arguments, **named)

    def _train_step(self, original: Any, model: Any, data: Any) -> Any:
        self._tap(self._taps.batch, data)
        return original(model, data)

    def _call_model(self, _original: Any, *arguments: Any, **named: Any) -> Any:
        """The keywords are the user's own, and may have any name."""
        if self._samples.active and arguments[1:] and named.get("training") is True:
            self._tap(self._taps.model_input, arguments[1])
        return _original(*arguments, **named)

    def _unscale(self, original: Any, scaler: Any, *arguments: Any, **named: Any) -> Any:
        self._tap(self._taps.scale, scaler)
        return original(scaler, *arguments, **named)

    def _gradient(self, original: Any, tape: Any, target: Any, sources: Any, *more: Any, **named: Any) -> Any:
        """Horovod's tapes and optimizers call this one, so these gradients are the rank's own."""
        gradients = original(tape, target, sources, *more, **named)
        self._tap(self._taps.gradients, target, sources, gradients)
        return gradients

    def _apply_gradients(self, original: Any, optimizer: Any, grads_and_vars: Any, *more: Any, **named: Any) -> Any:
        if hasattr(optimizer, "stateless_apply") or not self._is_tapping():  # Keras 3 goes on to `apply`
            return original(optimizer, grads_and_vars, *more, **named)
        pairs = list(grads_and_vars)
        reduces = named.get("experimental_aggregate_gradients", True) and not named.get("skip_gradients_aggregation")
        return self._stepping(optimizer, pairs, reduces, lambda: original(optimizer, pairs, *more, **named))

    def _apply(self, original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        trainable_variables = None if trainable_variables is None else list(trainable_variables)
        variables = trainable_variables or getattr(optimizer, "_trainable_variables", None)
        if not variables or not self._is_tapping():
            return original(optimizer, grads, trainable_variables)
        pairs = list(zip(grads, variables))
        return self._stepping(optimizer, pairs, True, lambda: original(optimizer, grads, trainable_variables))

    def _stepping(self, optimizer: Any, pairs: Sequence[Tuple[Any, Any]], reduces: bool, go: Callable[[], Any]) -> Any:
        if getattr(self._applying, "now", False):  # an optimizer calls its base class
            return go()
        self._tap(self._taps.step, optimizer, pairs, reduces)
        self._applying.now = True
        try:
            return go()
        finally:
            self._applying.now = False
