"""What runs in a rank's Python as `sitecustomize`, before the user's script."""

import importlib.machinery
import importlib.util
import os
import sys

from . import handover


def install(audit: bool) -> None:
    """Install the job's hooks, then run the user's own `sitecustomize`, which ours hides."""
    handover.install()
    if audit:
        from .audit import hooks

        hooks.install()
    if "JAX_COORDINATOR_ADDRESS" in os.environ:
        from . import jax_exit

        jax_exit.install()
    ours = os.path.dirname(sys.modules["sitecustomize"].__file__ or "")
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [each for each in sys.path if each != ours])
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])
