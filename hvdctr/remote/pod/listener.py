"""Hearing from the workers while mpirun runs, and making the report of a benchmark or an audit."""

import contextlib
import importlib
import os
import select
import socket
import sys
from typing import Any, Dict, List, Optional

from . import WORKLOADS
from .common import fail, open_notes, say


class Listener:
    """The launcher's end of the links to the workers, and of its own pod's notes."""

    def __init__(self, links: Dict[socket.socket, str], settings: Dict[str, Any]) -> None:
        self._links, self._settings, self._own = links, settings, open_notes()
        self._notes: List[Any] = []
        self._reader = _workload("notes").Reader() if WORKLOADS.exists() else None
        self.has_begun = False  # whether any rank has
        self._audit = _workload("reports.audit").Audit(settings["counts"][0]) if settings["audit"] else None

    def listen(self, seconds: float) -> Optional[str]:
        """Takes in all that has come. Returns a pod whose link has ended, if there is one."""
        sources: List[Any] = [self._own, *self._links]
        while True:
            ready, seconds = select.select(sources, [], [], seconds)[0], 0
            for source in ready:
                data = b""
                with contextlib.suppress(OSError):
                    data = os.read(source if source == self._own else source.fileno(), 1 << 16)
                if not data:
                    return self._links.pop(source)
                self.has_begun, pod = True, self._links.get(source) or socket.gethostname()
                for note in self._reader.feed(pod, data) if self._reader else []:
                    self._notes.append(note)
                    os.write(2, self._audit.hear(note).encode() if self._audit else b"")
            if not ready:
                return None

    def conclude(self, succeeded: bool) -> None:
        if not WORKLOADS.exists():
            return
        for link in self._links:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_WR)
        while self.listen(1 if self._links else 0) or self._links:
            pass
        if self._audit:
            os.write(2, self._audit.conclude(succeeded).encode())
        elif succeeded and self._settings["bench"]:
            self._report(**self._settings["bench"])

    def _report(self, name: str, limits: Any, as_json: bool, save: str, plot: str, **_: Any) -> None:
        latest = {(each["about"]["ranks"], each["rank"]): each for each in self._notes}  # after --retry
        arguments = name, list(latest.values()), self._settings["counts"], limits, as_json, save, plot
        text, findings = _workload("reports.bench").report(*arguments)
        sys.stdout.buffer.write(f"{text}\n".encode())
        sys.stdout.buffer.flush()
        wording, errors = _workload("reports.wording"), [each for each in findings if each["level"] == "error"]
        for each in (each for each in findings if each not in errors[:1]):
            say(wording.worded(each))
        for each in errors:
            fail(wording.stated(each), each["fix"])


def _workload(name: str) -> Any:
    if str(WORKLOADS) not in sys.path:
        sys.path.insert(0, str(WORKLOADS))
    return importlib.import_module(f"hvdctr_workloads.{name}")
