"""A job that was given no name. It has no record and no log, and is listed only for the results that it has left."""

from collections.abc import Iterator

from hvdctr.core.errors import HvdctrError
from hvdctr.jobs.records import ENDED, Record
from hvdctr.jobs.schedulers.base import Scheduler, Status


class Unnamed(Scheduler[None]):
    def submit(self, request: None) -> None:
        raise NotImplementedError("such a job runs in the user's own command")

    def describe(self, record: Record) -> Status:
        return Status(record)

    def logs(self, record: Record, rank: int | None, tail: int | None, follow: bool) -> Iterator[bytes]:
        raise _unrecorded(record, "log")

    def stop(self, record: Record) -> None:
        if record.state not in ENDED:
            raise HvdctrError(f"it runs in the foreground on {record.launcher}", "press Ctrl-C there")

    def tensorboard(self, record: Record, logdir: str | None, port: int) -> None:
        raise _unrecorded(record, "TensorBoard")


def _unrecorded(record: Record, what: str) -> HvdctrError:
    return HvdctrError(f"{record.name} has no {what}, since it was launched without a name", "launch with --name")
