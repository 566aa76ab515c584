"""Getting into the user's Python: as `sitecustomize`, and then into TensorFlow and Horovod as they load."""

import atexit
import functools
import importlib.machinery
import importlib.util
import os
import re
import sys
import threading
from typing import Any, Callable, Optional

from .samples import Samples
from .taps import Taps

_OPTIMIZERS = re.compile(r"(.*keras\..*\.(base_)?optimizer(_v2)?|tensorflow(_core)?\.python\.training\.optimizer)")
_TAPES = re.compile(r"tensorflow(_core)?\.python\.eager\.backprop")
_MODELS = re.compile(r".*keras\.(src\.)?engine\.training")


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the original, and its arguments."""
    original = vars(owner).get(name)
    if not callable(original):
        return

    @functools.wraps(original)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        return around(original, *arguments, **named)

    wrapper.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph is to leave it as it is
    setattr(owner, name, wrapper)


class _Hooks:
    def __init__(self) -> None:
        self._samples = Samples()
        self._taps = Taps(self._samples)
        self._applying = threading.local()
        atexit.register(self._samples.at_exit)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """As the first of sys.meta_path: has the others find the module, and patches it once it has loaded."""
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
            return lambda module: _wrap(module.Model, "train_step", self._train_step)
        return self._patch_optimizers if _OPTIMIZERS.fullmatch(name) else None

    def _patch_optimizers(self, module: Any) -> None:
        for each in {each for each in vars(module).values() if isinstance(each, type)}:
            if each.__module__ == module.__name__:
                _wrap(each, "apply_gradients", self._apply)

    def _init(self, original: Any, *arguments: Any, **named: Any) -> Any:
        self._samples.initialised = True
        return original(*arguments, **named)

    def _train_step(self, original: Any, model: Any, data: Any) -> Any:
        if self._samples.active:
            with self._samples.guarded():
                self._taps.batch(model, data)
        return original(model, data)

    def _gradient(self, original: Any, tape: Any, target: Any, sources: Any, *more: Any, **named: Any) -> Any:
        """Horovod's tapes and optimizers call this one, so these gradients are the rank's own."""
        gradients = original(tape, target, sources, *more, **named)
        if self._samples.active:
            with self._samples.guarded():
                self._taps.gradients(sources, gradients)
        return gradients

    def _apply(self, original: Any, optimizer: Any, grads_and_vars: Any, *more: Any, **named: Any) -> Any:
        if not self._samples.active or getattr(self._applying, "now", False):  # an optimizer calls its base class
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
    """Then runs the `sitecustomize` that ours hides, if there is one."""
    sys.meta_path.insert(0, _Hooks())
    ours = os.path.dirname(sys.modules["sitecustomize"].__file__ or "")
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [each for each in sys.path if each != ours])
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])
