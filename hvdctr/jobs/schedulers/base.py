"""The Scheduler interface."""

import dataclasses
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from hvdctr.cluster.results.records import HostResults
from hvdctr.core.errors import HvdctrError
from hvdctr.jobs.records import Record
from hvdctr.remote.monitor import restarts
from hvdctr.remote.monitor.restarts import Attempt

Request = TypeVar("Request", contravariant=True)


@dataclass(frozen=True)
class Instance:
    name: str
    role: str  # launcher or worker
    node: str | None
    status: str
    ranks: tuple[int, ...] = ()
    port: int | None = None  # by which stop-worker knows a worker


@dataclass(frozen=True)
class Status:
    record: Record  # brought up to date
    instances: tuple[Instance, ...] = ()
    reason: str | None = None  # why it waits
    results: tuple[HostResults, ...] = ()  # the hosts that have results of it, or may have

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self.record)
        for own in ("details", "format"):
            del fields[own]
        instances = [dataclasses.asdict(each) for each in self.instances]
        results = [
            {"host": each.host, "path": each.path}
            | {"files": each.waiting and each.waiting.files, "bytes": each.waiting and each.waiting.bytes}
            for each in self.results
        ]
        more = {"reason": self.reason, "instances": instances, "results": results}
        return {"status": fields.pop("state"), **fields, **more}


class Scheduler(Protocol[Request]):
    def submit(self, request: Request) -> None:
        """Make the job's record, and start the job or queue it."""

    def describe(self, record: Record) -> Status: ...

    def logs(self, record: Record, rank: int | None, tail: int | None, follow: bool) -> Iterator[bytes]: ...

    def stop(self, record: Record) -> None:
        """End the job, with its grace, and remove all that it has made but its record, log and results."""

    def discard(self, record: Record) -> None:
        """As `stop`, for a job whose log is not wanted."""
        self.stop(record)

    def connect(self, record: Record) -> socket.socket:
        """Connect to the controller of a running job, unless that is listed in hvdctr.launch.inside.running."""
        fix = "if an earlier release of hvdctr started it, start it again; else try again once its ranks run"
        raise HvdctrError(f"{record.name} cannot be looked into", fix)

    def attempts(self, record: Record) -> list[Attempt]:
        return restarts.load(record.attempts_file)

    def hang(self, record: Record) -> str:
        """The report on a running job, for as long as it hangs."""
        return ""

    def tensorboard(self, record: Record, logdir: str | None, port: int) -> None:
        """Reach the TensorBoard beside the job's first worker, or start one where its files are."""
