"""Getting into TensorFlow and Horovod as the user's script loads them."""

import atexit
import contextlib
import functools
import importlib.machinery
import importlib.util
import re
import sys
import threading
from typing import Any, Callable, Optional

from .samples import Samples
from .taps import Taps

_OPTIMIZERS = re.compile(r"(.*keras\..*\.(base_)?optimizer(_v2)?|tensorflow(_core)?\.python\.training\.optimizer)")
_TAPES = re.compile(r"tensorflow(_core)?\.python\.eager\.backprop")
_SCALERS = re.compile(r".*keras\.(src\.)?mixed_precision\.loss_scale_optimizer")
_MODELS = re.compile(r".*keras\.(src\.)?engine\.training")


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace a method with a call of `around(original, *arguments)`."""
    original = vars(owner).get(name)
    if not callable(original):
        return

    @functools.wraps(original)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        return around(original, *arguments, **named)

    wrapper.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph is to leave it as it is
    setattr(owner, name, wrapper)


def _wrap_all(module: Any, name: str, around: Callable[..., Any]) -> None:
    for each in {each for each in vars(module).values() if isinstance(each, type)}:
        if each.__module__ == module.__name__:
            _wrap(each, name, around)


class _Hooks:
    def __init__(self) -> None:
        self._samples = Samples()
        self._taps = Taps(self._samples)
        self._applying = threading.local()
        atexit.register(self._samples.at_exit)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """An import hook: let the other finders find the module, and patch it once it has loaded."""
        patch = self._patch_for(name)
        if not patch:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            load = spec.loader.exec_module

            def load_and_patch(module: Any) -> None:
                load(module)
                self._samples.uses_tensorflow = True
                with self._samples.guarded():
                    patch(module)

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec

    def _patch_for(self, name: str) -> Optional[Callable[[Any], None]]:
        if name == "horovod.common.basics":
            return lambda module: _wrap(module.HorovodBasics, "init", self._init)
        if _TAPES.fullmatch(name):
            return lambda module: _wrap(module.GradientTape, "gradient", self._gradient)
        if _MODELS.fullmatch(name):
            return self._patch_model
        if _SCALERS.fullmatch(name):
            return lambda module: _wrap_all(module, "get_unscaled_gradients", self._unscale)
        if _OPTIMIZERS.fullmatch(name):
            return lambda module: _wrap_all(module, "apply_gradients", self._apply)
        return None

    def _patch_model(self, module: Any) -> None:
        _wrap(module.Model, "make_train_function", self._make_train_function)
        _wrap(module.Model, "train_step", self._train_step)

    def _is_tapping(self) -> bool:
        """A traced function is tapped even after the audit has ended here, since it may still run on other ranks.

        Taps shift the numbers in the names of TensorFlow's conditionals, by which Horovod matches the ranks' tensors.
        """
        tf = sys.modules["tensorflow"]
        return self._samples.active or (hasattr(tf, "inside_function") and tf.inside_function())

    def _init(self, original: Any, *arguments: Any, **named: Any) -> Any:
        self._samples.take_init()
        return original(*arguments, **named)

    def _make_train_function(self, original: Any, model: Any, *arguments: Any, **named: Any) -> Any:
        with contextlib.suppress(Exception):  # an old Keras, or a graph
            self._samples.steps_in_a_call = int(model._steps_per_execution.numpy())
        return original(model, *arguments, **named)

    def _tap(self, tap: Callable[..., None], *arguments: Any) -> None:
        if self._is_tapping():
            with self._samples.guarded():
                tap(*arguments)

    def _train_step(self, original: Any, model: Any, data: Any) -> Any:
        self._tap(self._taps.batch, data)
        return original(model, data)

    def _unscale(self, original: Any, scaler: Any, *arguments: Any, **named: Any) -> Any:
        self._tap(self._taps.scale, scaler)
        return original(scaler, *arguments, **named)

    def _gradient(self, original: Any, tape: Any, target: Any, sources: Any, *more: Any, **named: Any) -> Any:
        """Horovod's tapes and optimizers call this one, so these gradients are the rank's own."""
        gradients = original(tape, target, sources, *more, **named)
        self._tap(self._taps.gradients, sources, gradients)
        return gradients

    def _apply(self, original: Any, optimizer: Any, grads_and_vars: Any, *more: Any, **named: Any) -> Any:
        if not self._is_tapping() or getattr(self._applying, "now", False):  # an optimizer calls its base class
            return original(optimizer, grads_and_vars, *more, **named)
        pairs = list(grads_and_vars)
        with self._samples.guarded():
            self._taps.step(optimizer, pairs)
        self._applying.now = True
        try:
            return original(optimizer, pairs, *more, **named)
        finally:
            self._applying.now = False


def install() -> None:
    sys.meta_path.insert(0, _Hooks())
