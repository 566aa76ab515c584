"""What can be asked of a running job's controller."""

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import cast

from hvdctr.cluster.transport.connection import wait_for
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.remote.common import wire
from hvdctr.remote.inspection.line import Line
from hvdctr.remote.inspection.messages import (
    INPUT_PIECE,
    WINDOW,
    Attach,
    Ended,
    Enter,
    Input,
    Left,
    Look,
    Output,
    Taken,
    Views,
)
from hvdctr.workloads.reports.wording import numbered

_START_SECONDS = 60  # for a job's ranks to start
_ANSWER_SECONDS = 60


class Client:
    def __init__(self, link: socket.socket) -> None:
        self._fd, self._line = link.fileno(), Line(link)
        self.send = self._line.send

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self._line.close(1)

    def _receive(self) -> wire.Frame:
        frame = self._line.receive()
        if not frame:
            raise HvdctrError("the job has ended, or the connection to it has", "see its output")
        if isinstance(frame[0], wire.Failure):
            raise HvdctrError(frame[0].fact, frame[0].fix)
        return frame

    def look(self, what: str) -> Views:
        self.send(Look(what))
        if not wait_for(self._fd, select.POLLIN, _ANSWER_SECONDS):
            raise HvdctrError("the job's controller does not answer", "see whether it is stopped, or its machine hangs")
        return cast(Views, self._receive()[0])

    def wait_for_ranks(
        self, enough: Callable[[Views], bool] = lambda _: False, seconds: float = _START_SECONDS
    ) -> Views:
        """Wait until all ranks of a new job have started, or enough of them, but no longer than this."""
        deadline = time.monotonic() + seconds
        while True:
            views = self.look("ranks")
            known = len(hosts_by_rank(views)) + len(views.ended)
            if enough(views) or views.silent or known >= max(views.size, 1) or time.monotonic() > deadline:
                return views
            time.sleep(0.05)

    def find_rank(self, rank: int | None, host: str | None) -> tuple[str, int]:
        """The first running rank that fits, after its host."""

        def fitting(views: Views) -> list[tuple[str, int]]:
            rows = sorted(hosts_by_rank(views).items())
            return [
                (at, each) for each, at in rows if rank in (None, each) and host in (None, at, at.partition(":")[0])
            ]

        is_named = rank is not None or host is not None
        views = self.wait_for_ranks(lambda views: is_named and bool(fitting(views)))
        if found := fitting(views):
            return found[0]
        has = [
            f"{numbered([each.rank for each in view.ranks])} on {at}"
            for at, view in views.by_host.items()
            if view.ranks
        ]
        silent = [f"{at} does not answer" for at in views.silent]
        fact = "no rank" if rank is None else f"no rank {rank}"
        fix = f"choose another: the job has {'; '.join(has + silent)}" if has else "see the job's output"
        raise UsageError(f"{fact} is running" + (f" on {host}" if host else ""), fix)

    def converse(self, opening: Enter | Attach, stdin: int | None) -> int:
        """Pass this descriptor's bytes to a command or to rank 0, and show its output. Returns its exit status."""
        window, over = threading.Semaphore(WINDOW), threading.Event()

        def pieces(fd: int) -> Iterator[bytes]:
            while not over.is_set():  # what comes later is not ours to take
                if select.select([fd], [], [], 0.1)[0] and not over.is_set():
                    if not (data := os.read(fd, INPUT_PIECE)):
                        return
                    yield data

        def feed() -> None:
            with contextlib.suppress(OSError):
                for data in () if stdin is None else pieces(stdin):
                    window.acquire()
                    self.send(Input(), data)
            if over.is_set():
                return
            if isinstance(opening, Enter) and opening.terminal:
                self.send(Left())  # ours has been hung up
            else:
                self.send(Input())

        self.send(opening)
        threading.Thread(target=feed, daemon=True).start()
        try:
            while True:
                message, data = self._receive()
                if isinstance(message, Ended):
                    return message.status
                if isinstance(message, Output):
                    wire.write_all(message.fd, data)
                    self.send(Taken())
                else:
                    window.release()
        finally:
            over.set()
            window.release()


def hosts_by_rank(views: Views) -> dict[int, str]:
    return {rank.rank: host for host, view in views.by_host.items() for rank in view.ranks}


def feed_rank_0(link: socket.socket) -> None:
    """Pass our own stdin on, from a thread, for as long as the job runs."""

    def feed() -> None:
        with Client(link) as client, contextlib.suppress(HvdctrError):
            while 0 not in (hosts := hosts_by_rank(client.look("ranks"))):
                time.sleep(0.05)
            client.converse(Attach(hosts[0], with_output=False), 0)

    threading.Thread(target=feed, daemon=True).start()
