"""The errors that a user can act on. Anything else that reaches the top is a bug, and keeps its traceback."""

import signal
from collections.abc import Sequence

from hvdctr.remote.common.errors import HvdctrError, from_os_error, out_of_processes

__all__ = ["HostErrors", "HvdctrError", "UsageError", "exit_status_of", "from_os_error", "out_of_processes"]


class UsageError(HvdctrError):
    """The command line itself is wrong."""

    exit_status = 2


class HostErrors(HvdctrError):
    """Failures on several hosts. Hosts that failed alike are named together."""

    def __init__(self, errors: Sequence[HvdctrError]) -> None:
        self.parts = errors
        hosts: dict[tuple[str, str | None, str], list[str]] = {}
        for error in errors:
            hosts.setdefault((error.fact, error.fix, error.detail), []).extend([error.host] if error.host else [])
        self.errors = [
            HvdctrError(fact, fix, ", ".join(dict.fromkeys(names)) or None, detail)
            for (fact, fix, detail), names in hosts.items()
        ]
        first = self.errors[0]
        super().__init__(first.fact, first.fix, first.host, first.detail)

    def __str__(self) -> str:
        return "; ".join(map(str, self.errors))


def exit_status_of(ending: BaseException) -> int:
    """The status with which this exception ends the command."""
    if isinstance(ending, SystemExit) and isinstance(ending.code, int):
        return ending.code
    if isinstance(ending, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return ending.exit_status if isinstance(ending, HvdctrError) else 1
