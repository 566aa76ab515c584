"""What every back end can do with a job that it has started."""

import dataclasses
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, cast

from hvdctr.core.errors import HvdctrError
from hvdctr.core.parallel import run_all
from hvdctr.jobs.records import Record, load_all

_MODULES = {"ssh": "schedulers.supervised", "slurm": "schedulers.slurm.scheduler", "k8s": "schedulers.k8s.status"}


@dataclass(frozen=True)
class Instance:
    name: str
    role: str  # launcher or worker
    node: str | None
    status: str
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Status:
    record: Record  # brought up to date
    instances: tuple[Instance, ...] = ()
    reason: str | None = None  # why it waits

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self.record)
        for own in ("details", "format"):
            del fields[own]
        instances = [dataclasses.asdict(each) for each in self.instances]
        return {"status": fields.pop("state"), **fields, "reason": self.reason, "instances": instances}


class Backend(Protocol):
    """A module."""

    def describe(self, record: Record) -> Status: ...

    def logs(self, record: Record, rank: int | None, tail: int | None, follow: bool) -> Iterator[bytes]: ...

    def stop(self, record: Record) -> None:
        """End the job, remove all that it has made, and return once that is done."""


def of(record: Record) -> Backend:
    return cast(Backend, importlib.import_module(f"hvdctr.jobs.{_MODULES[record.backend]}"))


def describe_all() -> list[Status]:
    return run_all(_describe_or_unknown, load_all(), 8)


def _describe_or_unknown(record: Record) -> Status:
    """For lists, which one scheduler that is down must not spoil."""
    try:
        return of(record).describe(record)
    except HvdctrError as error:
        return Status(dataclasses.replace(record, state="unknown"), reason=str(error))
