"""Finding the job that `hvdctr stop` means, named or not, and ending it."""

import time

from hvdctr.cluster.results import records as result_records
from hvdctr.core.errors import HvdctrError
from hvdctr.jobs import inside, records, schedulers
from hvdctr.jobs.records import ENDED
from hvdctr.launch.inside import running

_UNNAMED_SECONDS = 13 * 3600  # more than any grace


def the_only_job() -> str:
    """One that waits in a queue counts too."""
    found = [*inside.unnamed_records(), *(each.record for each in schedulers.describe_all())]
    return inside.the_only_one({each.name: each.command for each in found if each.state not in ENDED})


def _is_unnamed(name: str) -> bool:
    return any(each.name == name for each in inside.unnamed_records())


def ended_state(name: str) -> str | None:
    state = "running" if _is_unnamed(name) else schedulers.describe(records.load(name)).record.state
    return state if state in ENDED else None


def stop(name: str) -> None:
    """Return once the job has ended, and its results have been collected."""
    if not _is_unnamed(name):
        record = records.load(name)
        schedulers.of(record).stop(record)
    elif not running.ask_to_stop(name, _UNNAMED_SECONDS):
        raise HvdctrError(f"{name} has not ended", "press Ctrl-C where it was launched")
    while any(each.is_running for each in result_records.load_all(name)):
        time.sleep(0.1)
