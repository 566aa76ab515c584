"""Inside a submitted job: putting it back in the queue when Slurm is about to take its nodes."""

import os
import re
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from hvdctr.cluster.transport.srun import ask
from hvdctr.core import report, signals
from hvdctr.core.errors import HvdctrError
from hvdctr.jobs.schedulers.supervised import Requeued
from hvdctr.remote.monitor import restarts

if TYPE_CHECKING:
    from hvdctr.launch.execute import Running
    from hvdctr.launch.spec import JobSpec

_MARGIN_SECONDS = 30  # for collecting and requeueing, after the ranks have ended
_EARLY_SECONDS = 60  # Slurm may send its warning so much sooner
_MOST_SECONDS = 65535


def warning_option(grace: int) -> str:
    """Slurm's warning goes to the batch script alone, in time for the ranks to have their grace."""
    return f"--signal=B:{signals.TIME_IS_UP.name[3:]}@{min(grace + _MARGIN_SECONDS, _MOST_SECONDS)}"


def is_warned_at_once(limit: str, grace: int) -> bool:
    """`limit` is sbatch's --time. One with days is long enough."""
    found = re.fullmatch(r"(?:(\d{1,6}):(?=.*:))?(\d{1,6})(?::(\d{1,6}))?", limit)
    hours, minutes, seconds = (int(each or 0) for each in found.groups()) if found else (0, 0, 0)
    return 0 < hours * 3600 + minutes * 60 + seconds <= grace + _MARGIN_SECONDS + _EARLY_SECONDS


def run_or_requeue(run: Callable[..., object], job: "JobSpec", started: Callable[["Running"], None]) -> None:
    number = os.environ["SLURM_JOB_ID"]
    signals.exit_on(signals.TIME_IS_UP)
    try:
        run(job, started)
    except (SystemExit, signals.Stopped) as ending:
        described = ask("scontrol", "--all", "show", "job", number)
        is_preempted = re.search(r"(?m)^\s*(\S+ )?PreemptTime=\d", described)
        if not is_preempted and not isinstance(ending, signals.TimeIsUp):
            raise
        cause = "Slurm has preempted it" if is_preempted else "it has reached Slurm's time limit"
        attempts = restarts.Restarts(job.max_restarts, job.attempts_file)
        attempts.correct(cause)
        if not re.search(r"(?m)^\s*JobState=RUNNING ", described):  # it is cancelled, or Slurm requeues it itself
            raise
        if not attempts.attempts or attempts.next_number > job.max_restarts + 1:
            error = HvdctrError(f"the job was ended, since {cause}", "raise --time, or --max-restarts")
            error.exit_status = 128 + signal.SIGTERM
            raise error from None
        report.note(f"the job goes back into the queue, since {cause}")
        ask("scontrol", "requeue", number)
        raise Requeued(0) from None
