"""Letting a JAX rank that has failed exit at once.

As Python exits, JAX waits for all other ranks, for five minutes. They are in a collective, and wait for this one.
"""

import builtins
import contextlib
import os
import sys
import threading
from typing import Any, NoReturn


def install() -> None:
    show, leave = sys.excepthook, sys.exit

    def on_exception(*raised: Any) -> None:
        show(*raised)
        _skip_the_wait(1)

    def on_exit(code: Any = None) -> NoReturn:
        if code and threading.current_thread() is threading.main_thread():
            raise _Failure(code)
        leave(code)

    sys.excepthook, sys.exit = on_exception, on_exit
    vars(builtins).update(exit=on_exit, quit=on_exit)


class _Failure(SystemExit):
    @property
    def code(self) -> Any:  # type: ignore[override]
        """If nothing has caught this exception, the interpreter itself asks for the code, and so with no caller."""
        status = self.args[0]
        if not sys._getframe().f_back:
            _skip_the_wait(status if isinstance(status, int) else 1)
        return status


def _skip_the_wait(status: int) -> None:
    """The exit handlers that were registered after JAX's still run."""

    def shutdown() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)

    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state and state.client:
        state.shutdown = shutdown
