"""Starts the agent from source texts in memory, so that nothing has to be installed on a node.

Its own text is the first thing that a node's Python runs, so even Python 3.5 must be able to read it.
"""

import contextlib
import importlib
import importlib.machinery
import marshal
import os
import signal
import sys
from types import ModuleType
from typing import Any, Dict, Optional

PACKAGE = "hvdctr_remote"
_KEPT = "/run/hvdctr/compiled"  # only a worker that outlives a job has this folder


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
        exec(_compiled(module.__name__, self._sources[module.__name__]), module.__dict__)

    def get_source(self, name: str) -> str:
        return self._sources[name]


def _compiled(name: str, source: str) -> Any:
    """A worker keeps compiled modules in its private folder, since compiling is half of an agent's start."""
    path = "/".join([_KEPT, name + "." + str(sys.implementation.cache_tag)])
    try:
        with open(path, "rb") as stream:
            known, code = marshal.loads(stream.read())
        if known == source:
            return code
    except (OSError, ValueError, EOFError, TypeError):
        pass
    code, temporary = compile(source, name, "exec"), path + "." + str(os.getpid())
    with contextlib.suppress(OSError):
        with open(temporary, "wb") as stream:
            stream.write(marshal.dumps((source, code)))
        os.rename(temporary, path)
    return code


def boot(sources: Dict[str, str]) -> None:
    signal.alarm(0)  # which was set while this text arrived
    if sys.version_info < (3, 6):
        sys.exit("hvdctr-no-python")
    sys.meta_path.insert(0, _Importer(sources))
    importlib.import_module(PACKAGE + ".agent").main()
    os._exit(0)  # all is cleaned up, and the controller waits
