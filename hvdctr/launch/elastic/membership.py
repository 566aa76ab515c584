"""The hosts of an elastic job, as they come and go. The launcher reads them from a file that is kept in step."""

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
from hvdctr.launch.launchers.rsh import Peer
from hvdctr.launch.spec import Elastic
from hvdctr.launch.workers import Worker
from hvdctr.remote.job.runner import Change

_RETRY_SECONDS = 30.0


@dataclass
class Participant:
    worker: Worker
    peer: Peer
    slots: int  # 0 while the host is not listed


class Membership:
    """Follows the list and prepares new hosts, in threads. Only `changes` talks to the running job."""

    def __init__(
        self,
        elastic: Elastic,
        members: Sequence[Participant],
        join: Callable[[Host, int], Participant],
        files_for: Callable[[Sequence[Peer], dict[int, int]], dict[str, str]],
    ) -> None:
        self._elastic, self._join, self._files_for = elastic, join, files_for
        self._primary = members[0].worker.connection
        self._first = [member.worker.host for member in members if member.slots]
        self._members = {member.worker.label: member for member in members}
        self._next_index = len(members)
        self._told = {member.peer.index: member.slots for member in members}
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
        """Drop a host. As in Horovod, it is tried again only after a cooldown, or once it is listed anew."""
        cooldown = self._elastic.cooldown
        with self._lock:
            self._members.pop(connection.host, None)
            self._barred_until[connection.host] = time.monotonic() + cooldown[0] if cooldown else float("inf")

    def changes(self) -> list[Participant]:
        """Tell the job what has changed. Returns the hosts that are new to it."""
        with self._lock:
            members = list(self._members.values())
            slots = {member.peer.index: member.slots for member in members}
        before, self._told = self._told, slots
        if slots != before:
            files = self._files_for([member.peer for member in members], slots)
            with contextlib.suppress(HvdctrError):  # receiving will tell
                for member in members:
                    if (count := slots[member.peer.index]) > before.get(member.peer.index, 0):
                        member.worker.connection.send(Change(slots=count))
                self._primary.send(Change(files=files))
        return [member for member in members if member.peer.index not in before]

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
            for label, member in self._members.items():
                member.slots = (listed[label].slots or member.worker.slots) if label in listed else 0
            now = time.monotonic()
            self._barred_until = {key: at for key, at in self._barred_until.items() if key in listed and at > now}
            known = {*self._members, *self._barred_until, *self._joining}
            new = [host for label, host in listed.items() if label not in known]
            self._joining |= {host.label for host in new}
        for index, host in enumerate(new, self._next_index):
            threading.Thread(target=self._admit, args=(host, index), daemon=True).start()
        self._next_index += len(new)

    def _admit(self, host: Host, index: int) -> None:
        try:
            member = self._join(host, index)
        except HvdctrError as error:
            self._complain(host.label, f"{host.label} cannot join the job: {error.fact}", error.fix)
            with self._lock:
                self._barred_until[host.label] = time.monotonic() + _RETRY_SECONDS
        else:
            report.note(f"{host.label} joins the job")
            with self._lock:
                self._members[host.label] = member
        with self._lock:
            self._joining.remove(host.label)

    def _complain(self, about: str, text: str, fix: str | None) -> None:
        if self._complaints.get(about) != text and not self._over.is_set():
            report.warn(text, fix)
        self._complaints[about] = text
