"""Doing one thing for many items, a bounded number at a time."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_UNWIND_SECONDS = 2.0


def run_all(
    work: Callable[[Item], Result], items: Sequence[Item], limit: int, cancelled: threading.Event | None = None
) -> list[Result]:
    """The results, in order. The first exception, or Ctrl-C, sets `cancelled` and is raised.

    Unlike an executor's threads, these cannot keep the program alive while they wait on a dead network.
    """
    cancelled = cancelled or threading.Event()
    pending = iter(list(enumerate(items)))
    results: dict[int, Result] = {}
    failures: list[BaseException] = []
    finished = threading.Semaphore(0)

    def serve() -> None:
        for index, item in pending:
            if cancelled.is_set():
                return
            try:
                results[index] = work(item)
            except BaseException as error:
                failures.append(error)
                return
            finally:
                finished.release()

    threads = [threading.Thread(target=serve, daemon=True) for _ in range(min(limit, len(items)))]
    try:
        for thread in threads:
            thread.start()
        for _ in items:
            finished.acquire()
            if failures:
                raise failures[0]
    except BaseException:
        cancelled.set()
        deadline = time.monotonic() + _UNWIND_SECONDS
        for thread in threads:
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))
        raise
    return [results[index] for index in range(len(items))]
