"""The hosts of an elastic job, as they come and go. horovodrun reads them from a file that is kept in step."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hvdctr.cluster.hosts import Host
from hvdctr.cluster.transport.connection import Connection
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch.elastic import discovery
from hvdctr.launch.launchers import horovodrun
from hvdctr.launch.launchers.rsh import Peer
from hvdctr.launch.spec import Elastic
from hvdctr.launch.workers import Worker

_RETRY_SECONDS = 30.0


@dataclass
class Participant:
    worker: Worker
    peer: Peer
    slots: int  # 0 while the host is not listed


class Membership:
    """A thread follows the list and prepares new hosts. Only `changes`, in the watcher's thread, talks to the job."""

    def __init__(
        self,
        elastic: Elastic,
        seats: Sequence[Participant],
        join: Callable[[Host, int], Participant],
        login_files: Callable[[Sequence[Peer]], dict[str, str]],
    ) -> None:
        self._elastic, self._join, self._login_files = elastic, join, login_files
        self._primary = seats[0].worker.connection
        self._first = [seat.worker.host for seat in seats if seat.slots]
        self._seats = {seat.worker.label: seat for seat in seats}
        self._next_index = len(seats)
        self._told = {seat.peer.index: seat.slots for seat in seats}
        self._barred_until: dict[str, float] = {}
        self._joining: set[str] = set()
        self._complaints: dict[str, str] = {}
        self._lock, self._over = threading.Lock(), threading.Event()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        threading.Thread(target=self._follow, daemon=True).start()
        try:
            yield
        finally:
            self._over.set()

    def lose(self, connection: Connection) -> None:
        """As in Horovod, a host is tried again only after a cooldown, or once it is listed anew."""
        cooldown = self._elastic.cooldown
        with self._lock:
            self._seats.pop(connection.host, None)
            self._barred_until[connection.host] = time.monotonic() + cooldown[0] if cooldown else float("inf")

    def changes(self) -> list[Participant]:
        """Tell the job what has changed. Returns the hosts that are new to it."""
        with self._lock:
            seats = list(self._seats.values())
            slots = {seat.peer.index: seat.slots for seat in seats}
        before, self._told = self._told, slots
        if slots != before:
            files = self._login_files([seat.peer for seat in seats])
            with contextlib.suppress(HvdctrError):  # receiving will tell
                for seat in (seat for seat in seats if slots[seat.peer.index] > before.get(seat.peer.index, 0)):
                    seat.worker.connection.send({"slots": slots[seat.peer.index]})
                self._primary.send({"files": files | {horovodrun.HOSTS_FILE: horovodrun.host_lines(slots)}})
        return [seat for seat in seats if seat.peer.index not in before]

    def _follow(self) -> None:
        script = self._elastic.script
        while not self._over.wait(discovery.POLL_SECONDS):
            try:
                listed = discovery.discover(script, self._elastic.slots_per_host) if script else self._first
            except HvdctrError as error:
                self._complain("", f"{error}; the hosts stay as they are", error.fix)
            else:
                self._adopt({host.label: host for host in listed})

    def _adopt(self, listed: dict[str, Host]) -> None:
        with self._lock:
            for label, seat in self._seats.items():
                seat.slots = (listed[label].slots or seat.worker.slots) if label in listed else 0
            now = time.monotonic()
            self._barred_until = {key: at for key, at in self._barred_until.items() if key in listed and at > now}
            known = {*self._seats, *self._barred_until, *self._joining}
            new = [host for label, host in listed.items() if label not in known]
            self._joining |= {host.label for host in new}
        for index, host in enumerate(new, self._next_index):
            threading.Thread(target=self._admit, args=(host, index), daemon=True).start()
        self._next_index += len(new)

    def _admit(self, host: Host, index: int) -> None:
        try:
            seat = self._join(host, index)
        except HvdctrError as error:
            self._complain(host.label, f"{host.label} cannot join the job: {error.fact}", error.fix)
            with self._lock:
                self._barred_until[host.label] = time.monotonic() + _RETRY_SECONDS
        else:
            report.note(f"{host.label} joins the job")
            with self._lock:
                self._seats[host.label] = seat
        with self._lock:
            self._joining.remove(host.label)

    def _complain(self, about: str, text: str, fix: str | None) -> None:
        if self._complaints.get(about) != text and not self._over.is_set():
            report.warn(text, fix)
        self._complaints[about] = text
