"""What runs the jobs that have a name: our own supervisor, Slurm or Kubernetes."""

import dataclasses
import pkgutil
import threading
from typing import Any

from hvdctr.cluster.results import records as result_records
from hvdctr.cluster.results.records import HostResults
from hvdctr.core.errors import HvdctrError
from hvdctr.core.parallel import run_all
from hvdctr.jobs.records import UNNAMED, Record, load_all
from hvdctr.jobs.schedulers.base import Scheduler, Status
from hvdctr.jobs.schedulers.unnamed import Unnamed

# By the name that records hold. Each is loaded on use, since the Kubernetes client is optional and slow to load.
SCHEDULERS = {"ssh": "ssh:Ssh", "slurm": "slurm.scheduler:Slurm", "k8s": "k8s.scheduler:Kubernetes"}
_loading = threading.Lock()  # two threads that import the same package at once may see it half made


def of(record: Record) -> Scheduler[Any]:
    if UNNAMED in record.details:
        return Unnamed()
    if record.backend not in SCHEDULERS:
        fact = f"the job {record.name} runs on {record.backend!r}, which this hvdctr does not know"
        raise HvdctrError(fact, f"upgrade hvdctr; if the job has ended, you can remove {record.folder}")
    with _loading:
        scheduler: Scheduler[Any] = pkgutil.resolve_name(f"{__name__}.{SCHEDULERS[record.backend]}")()
    return scheduler


def waiting_results(record: Record) -> tuple[HostResults, ...]:
    """The hosts that have results of an ended job, or may have, as last seen. No host is asked."""
    jobs = result_records.load_all(record.name)
    return tuple(host for each in jobs if not each.is_running for host in each.pending())


def describe(record: Record) -> Status:
    return dataclasses.replace(of(record).describe(record), results=waiting_results(record))


def describe_all() -> list[Status]:
    return run_all(_describe_or_unknown, load_all(), 8)


def _describe_or_unknown(record: Record) -> Status:
    """A job's status, or `unknown` if its scheduler is down, so that the others are still listed."""
    try:
        return describe(record)
    except HvdctrError as error:
        return Status(dataclasses.replace(record, state="unknown"), (), str(error), waiting_results(record))
