"""Starts the agent from source texts in memory, so that nothing has to be installed on a node.

Its own text is the first thing that a node's Python runs, so even Python 3.5 must be able to read it.
"""

import importlib
import importlib.machinery
import sys
from types import ModuleType
from typing import Any, Dict, Optional

PACKAGE = "hvdctr_remote"


class _Importer:
    def __init__(self, sources: Dict[str, str]) -> None:
        self._sources = {PACKAGE + "." + name: text for name, text in sources.items()}
        self._packages = {name.rpartition(".")[0] for name in self._sources}
        self._sources.update(dict.fromkeys(self._packages, ""))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Optional[importlib.machinery.ModuleSpec]:
        if name not in self._sources:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=name in self._packages)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources[module.__name__], module.__name__, "exec"), module.__dict__)

    def get_source(self, name: str) -> str:
        return self._sources[name]


def boot(sources: Dict[str, str]) -> None:
    if sys.version_info < (3, 6):
        sys.exit("hvdctr-no-python")
    sys.meta_path.insert(0, _Importer(sources))
    importlib.import_module(PACKAGE + ".agent").main()
