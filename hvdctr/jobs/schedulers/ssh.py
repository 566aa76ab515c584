"""Named jobs on ssh hosts: `hvdctr launch --name` and `--detach`. A supervisor on this machine runs them."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.jobs import logs as log_files
from hvdctr.jobs import records
from hvdctr.jobs.records import ENDED, Record
from hvdctr.jobs.schedulers import supervised
from hvdctr.jobs.schedulers.base import Status
from hvdctr.launch.output import supervisor

if TYPE_CHECKING:
    from hvdctr.launch.execute import Running

_STOP_SECONDS = 600  # results may be on their way back


@dataclass(frozen=True)
class Request:
    record: Record
    run: Callable[[Callable[["Running"], None]], object]  # runs the job, and calls its argument once that has started
    detach: bool
    with_input: bool = False


def is_submitted(name: str) -> bool:
    """Whether we are the batch script of the job of this name, for which `submit slurm` has made a record."""
    return os.environ.get("SLURM_JOB_NAME") == name and records.exists(name) and records.load(name).backend == "slurm"


class Ssh(supervised.Supervised[Request]):
    def submit(self, request: Request) -> None:
        """Run the job under a supervisor. This returns in that process, and only when the job has ended."""
        record = request.record
        in_slurm = is_submitted(record.name)
        record = replace(records.load(record.name), details=record.details) if in_slurm else records.create(record)
        logged_by_slurm = in_slurm and record.log.exists() and os.path.samestat(os.fstat(1), record.log.stat())
        output, has_started = supervisor.split(None if logged_by_slurm else record.log, request.with_input), False
        try:
            with supervised.recording(record) as note_start:

                def started(running: "Running") -> None:
                    nonlocal has_started
                    is_first, has_started = not has_started, True
                    note_start(running)
                    if request.detach and is_first:
                        report.note(f"{record.name} runs; `hvdctr logs -f {record.name}` follows it")
                        sys.stdout.flush()
                        output.detach(f"{record.name}\n")

                request.run(started)
        finally:
            if not has_started and not in_slurm:  # the user has seen why, and will want the name again
                record.remove()

    def describe(self, record: Record) -> Status:
        live = supervised.is_live(record)
        record = records.load(record.name)  # it may have ended just now
        if not live and record.state not in ENDED:
            error = f"its supervisor on {record.launcher} has died, or that machine has; the workers end without it"
            record = replace(record, state="lost", error=error)
        record = replace(record, tensorboard=None) if record.state in ENDED else record
        return Status(record, supervised.instances(record))

    def logs(self, record: Record, rank: int | None, tail: int | None, follow: bool) -> Iterator[bytes]:
        return log_files.read(record.log, rank, tail, lambda: follow and supervised.is_live(record))

    def stop(self, record: Record) -> None:
        if supervised.is_live(record) and not supervised.ask_to_stop(record, _STOP_SECONDS):
            fix = f"see `hvdctr logs {record.name}`, and whether that machine or one of its file systems hangs"
            raise HvdctrError(f"the job's supervisor has not ended within {_STOP_SECONDS} s", fix, record.launcher)
