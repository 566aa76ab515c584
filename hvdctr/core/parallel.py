"""Doing things side by side, a bounded number at a time."""

import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_UNWIND_SECONDS = 2.0


def run_all(
    work: Callable[[Item], Result], items: Sequence[Item], limit: int, cancelled: threading.Event | None = None
) -> list[Result]:
    """Return `work(item)` for each item, in order. The first error or Ctrl-C sets `cancelled` and is raised.

    Unlike an executor's threads, these cannot keep the program alive while they wait on a dead network.
    """
    cancelled = cancelled or threading.Event()
    pending = iter(list(enumerate(items)))
    results: dict[int, Result] = {}
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def serve() -> None:
        for index, item in pending:
            if cancelled.is_set():
                return
            try:
                results[index] = work(item)
            except BaseException as error:
                outcomes.put(error)
                return
            outcomes.put(None)

    threads = [threading.Thread(target=serve, daemon=True) for _ in range(min(limit, len(items)))]
    try:
        for thread in threads:
            thread.start()
        for _ in items:
            if (failure := outcomes.get()) is not None:
                raise failure
    except BaseException:
        cancelled.set()
        deadline = time.monotonic() + _UNWIND_SECONDS
        for thread in threads:
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))
        raise
    return [results[index] for index in range(len(items))]


def read_ahead(items: Iterator[Item], depth: int) -> Generator[Item, None, None]:
    """Yield the items while another thread produces up to `depth` more. Close the generator to stop that thread."""
    ready: queue.SimpleQueue[tuple[Item] | BaseException | None] = queue.SimpleQueue()
    room: queue.SimpleQueue[bool] = queue.SimpleQueue()  # a True for each free place, and False to stop

    def produce() -> None:
        try:
            for item in items:
                ready.put((item,))
                if not room.get():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    for _ in range(depth - 1):
        room.put(True)
    threading.Thread(target=produce, daemon=True).start()
    try:
        while (made := ready.get()) is not None:
            if isinstance(made, BaseException):
                raise made
            room.put(True)
            yield made[0]
    finally:
        room.put(False)
