"""Results that wait on a job's hosts: finding the job, fetching them, and refusing to drop them."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

from hvdctr.cluster.results import later, names, summary
from hvdctr.cluster.results import records as result_records
from hvdctr.cluster.results.delivery import Outcome
from hvdctr.cluster.results.records import JobResults
from hvdctr.core import report
from hvdctr.core.errors import HostErrors, HvdctrError, UsageError
from hvdctr.jobs import records, schedulers
from hvdctr.jobs.records import Record


def _the_one_job() -> list[JobResults]:
    """The job that may have results; or of several, the one that was launched from this folder."""
    waiting = [each for each in result_records.load_all() if each.pending()]
    here = [each for each in waiting if os.path.isdir(each.folder) and os.path.samefile(each.folder, ".")]
    candidates = here or waiting
    if len({each.name for each in candidates}) > 1:
        detail = "\n".join(f"{each.name}: {summary.total(each.pending())}" for each in candidates)
        raise UsageError("several jobs have results", f"name one: hvdctr collect {candidates[-1].name}", detail=detail)
    return candidates


def _named(name: str) -> list[JobResults]:
    if records.load(name).backend == "k8s":
        fix = "its results are on the volumes that it was given; `kubectl cp` reads from a pod that mounts one"
        raise HvdctrError(f"{name} ran on Kubernetes, where hvdctr keeps no files", fix)
    return [each for each in result_records.load_all(name) if each.pending()]


def _checked_with_slurm(job: JobResults) -> JobResults:
    """A controller that was killed on another node seems to live on for minutes. Slurm knows at once."""
    if job.allocation and job.is_running and records.exists(job.name):
        with contextlib.suppress(HvdctrError):
            if schedulers.describe(records.load(job.name)).record.state in records.ENDED:
                job.ended = time.time()
                job.save()
    return job


def collect(name: str | None, paths: Sequence[str], folder: Path | None) -> tuple[list[Outcome], list[HvdctrError]]:
    """Fetch a job's results, or those that match `paths`. Also returns why that is incomplete, if it is."""
    later.forget_finished()
    jobs = _named(name) if name else _the_one_job()
    if not jobs:
        report.note(f"{name} has no results waiting" if name else "no job has results waiting")
    outcomes: list[Outcome] = []
    errors: list[HvdctrError] = []
    for job in map(_checked_with_slurm, jobs):
        wanted = [_pattern(each, job) for each in paths] or ["."]
        try:
            found = later.collect(job, wanted, folder)
        finally:
            if not job.is_running and (lines := summary.kept(job)):
                report.at_the_end("\n".join(lines))
        for outcome in found:
            summary.tell(outcome)
            errors += summary.errors(outcome, job)
            if outcome.running and outcome.unfinished and not job.is_running:
                fix = "try again once its lease has ended, or end it with `hvdctr stop-worker --all` there"
                errors.append(HvdctrError("the job still runs there, without its controller", fix, outcome.host.host))
        if job is jobs[-1] and not any(each.wanted for each in outcomes):
            fix = "a path starts in the job's folder, and a pattern needs quotes"
            missing = summary.unmatched(wanted, found, folder or Path(job.folder))
            errors += [HvdctrError(f"no host has {each} to collect", fix) for each in missing]
        if not any(each.collected or each.error or each.failed for each in found):
            report.note(f"nothing new has come from {job.name}")
        outcomes += found
    return outcomes, errors


def _pattern(text: str, job: JobResults) -> str:
    try:
        return names.pattern(text, job.folder)
    except ValueError as wanted:
        raise UsageError(f"--path {text!r} cannot be collected from {job.folder}", f"give {wanted}") from None


def release(record: Record, force: bool) -> None:
    """Forget an ended job's results. Unless all have been collected, that takes `force`, which deletes them."""
    for job in map(_checked_with_slurm, result_records.load_all(record.name)):
        if job.is_running:  # it would not stop, and goes on needing its record
            continue
        failures = [each for outcome in later.collect(job, []) for each in summary.errors(outcome, job)]
        if (hosts := job.pending()) and not force:
            fix = f"fetch them with `hvdctr collect {job.name}`, or drop them with `hvdctr delete --force {job.name}`"
            detail = "\n".join([*map(summary.host_line, hosts), *map(str, failures)])
            fact = f"it has ended, but has results that were not collected: {summary.total(hosts)}"
            raise HvdctrError(fact, fix, job.name, detail)
        if hosts:
            _discard(job, summary.total(hosts))
        job.remove()


def _discard(job: JobResults, total: str) -> None:
    try:
        later.discard(job)
        report.note(f"{job.name}: dropped {total}")
    except HostErrors as failure:
        for error in failure.errors:
            fix = f"once it is back, `hvdctr images prune -H {error.host}` shows them"
            report.warn(f"results of {job.name} may stay on {error}", fix)
