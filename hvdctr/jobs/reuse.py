"""Giving a finished job's name to a new one. The earlier one keeps all it has, as NAME-old1, then NAME-old2."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

from hvdctr.cluster.results import records as result_records
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.jobs import history, records, schedulers


@contextlib.contextmanager
def name_freed(name: str) -> Iterator[None]:
    """If the block leaves no job of this name, as when one is refused, the earlier job gets it back."""
    if not records.exists(name):
        yield
        return
    record = schedulers.describe(records.load(name)).record
    if record.state not in records.ENDED:
        fix = f"choose another --name, or end that job with `hvdctr stop {name}`"
        raise HvdctrError(f"there is a job named {name} already, and its status is {record.state}", fix)
    schedulers.of(record).stop(record)  # a cluster may still have objects of that name
    names = (f"{name[:32].rstrip('-')}-old{number}" for number in itertools.count(1))
    aside = next(each for each in names if not records.exists(each))
    _rename(name, aside)
    report.note(f"the earlier job of this name is now called {aside}")
    try:
        yield
    finally:
        if not records.exists(name) and records.exists(aside):
            _rename(aside, name)
            report.note(f"{aside} is called {name} again")


def _rename(old: str, new: str) -> None:
    record = records.load(old)
    record.folder.rename(replace(record, name=new).folder)
    history.rename(old, new)
    for each in result_records.load_all(old):
        each.rename(new)
