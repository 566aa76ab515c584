"""What the `hvdctr` command does about signals. A program that calls hvdctr.api keeps its own handlers."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from hvdctr.core.errors import HvdctrError

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
FOR_RANKS = (signal.SIGUSR1, signal.SIGUSR2)
TIME_IS_UP = signal.SIGURG  # what we ask Slurm to send. Frameworks use the two above, and this one is harmless
ALL = (*STOPPING, *FOR_RANKS, TIME_IS_UP)


class TimeIsUp(SystemExit):
    """The scheduler is about to take the hosts back."""


class Stopped(HvdctrError):
    """The job was ended on purpose, but not by a signal to this process."""

    exit_status = 128 + signal.SIGTERM

    def __init__(self, by_slurm: bool = False) -> None:
        who = "Slurm, which sent its processes SIGTERM" if by_slurm else "`hvdctr stop`"
        super().__init__(f"the job was ended by {who}", "`hvdctr rerun` starts it again")


def _terminate(number: int, _frame: Any) -> None:
    """As an exception, so that temporary files and containers are removed. A second signal must not cut that short."""
    for each in (signal.SIGTERM, signal.SIGHUP, TIME_IS_UP):
        signal.signal(each, _overlook)
    if number == TIME_IS_UP:
        raise TimeIsUp(128 + signal.SIGTERM)
    sys.exit(128 + number)


def _overlook(_number: int, _frame: Any) -> None:
    """Unlike SIG_IGN, this is not inherited."""


def exit_on(*numbers: int) -> None:
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _terminate)


@contextlib.contextmanager
def never_dropped() -> Iterator[None]:
    """Python drops a signal's exception if it lands in a finalizer, such as an import's. Here it is raised again."""
    sys.unraisablehook = _raise_again
    try:
        yield
    finally:
        sys.unraisablehook = sys.__unraisablehook__
        signal.setitimer(signal.ITIMER_REAL, 0)  # or SIGALRM might kill a Python that is exiting


def _raise_again(dropped: "sys.UnraisableHookArgs") -> None:
    ending = dropped.exc_value
    if not isinstance(ending, KeyboardInterrupt | SystemExit):
        sys.__unraisablehook__(dropped)
        return

    def once_outside(_number: int, frame: Any) -> None:
        if frame.f_code is not _raise_again.__code__:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise ending

    signal.signal(signal.SIGALRM, once_outside)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)


def overlook(*numbers: int) -> None:
    for number in numbers:
        signal.signal(number, _overlook)


def overlook_time_limit() -> None:
    if signal.getsignal(TIME_IS_UP) is _terminate:
        overlook(TIME_IS_UP)


@contextlib.contextmanager
def diverted(action: Callable[[int], None]) -> Iterator[None]:
    """Have Ctrl-C, and the signals that have our handlers, call a function instead."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ours = [each for each in ALL if signal.getsignal(each) in (_terminate, _overlook)]
    before = {each: signal.signal(each, lambda number, _: action(number)) for each in (signal.SIGINT, *ours)}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def act_on(number: int) -> None:
    """Raise what a signal that was diverted would have raised."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    _terminate(number, None)
