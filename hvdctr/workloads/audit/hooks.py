"""Getting into the frameworks as the user's script loads them."""

import atexit
import importlib.machinery
import re
import sys
from typing import Any

from .checkpoints import Checkpoints
from .patching import methods
from .pytorch import PyTorch
from .samples import Samples
from .tf_functions import Functions
from .tf_sessions import Sessions


class _Finder:
    def __init__(self) -> None:
        self._samples = Samples()
        tables = [each(self._samples).patches() for each in (Functions, Sessions, PyTorch)]
        tables += [Checkpoints().patches(), {r"horovod\.common\.basics": methods(init=self._init)}]
        self._patches = [(re.compile(name), patch) for table in tables for name, patch in table.items()]
        atexit.register(self._samples.at_exit)

    def _init(self, original: Any, *arguments: Any, **named: Any) -> Any:
        self._samples.take_init()
        return original(*arguments, **named)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """An import hook: let the other finders find the module, and patch it once it has loaded."""
        patches = [patch for pattern, patch in self._patches if pattern.fullmatch(name)]
        if not patches:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            load = spec.loader.exec_module

            def load_and_patch(module: Any) -> None:
                load(module)
                self._samples.has_framework = True
                with self._samples.guarded():
                    for patch in patches:
                        patch(module)

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
