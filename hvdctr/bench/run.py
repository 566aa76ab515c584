"""A benchmark from here: one job, or one for each number of ranks; and then the report."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from hvdctr.core import report
from hvdctr.core.errors import HostErrors, UsageError
from hvdctr.launch import lifecycle, placement
from hvdctr.launch.findings import as_error
from hvdctr.launch.placement import Placement
from hvdctr.launch.spec import Launch, Running
from hvdctr.workloads.reports import bench as reporting
from hvdctr.workloads.reports.wording import worded


def launch(asked: Launch, started: Callable[[Running], None] = lambda _: None) -> None:
    """The report alone goes to stdout. A wrong result is raised after it."""
    bench = asked.job.bench
    assert bench
    for path in filter(None, (bench.save, bench.plot)):
        if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
            raise UsageError(f"cannot write {path}", "name a file in a folder that exists, and that you may write to")
    streams = dict.fromkeys(("stdout", "stderr"), sys.stderr.buffer)
    placements: list[Placement] = []

    def first_started(running: Running) -> None:
        placements.extend(running.placements)
        started(running)

    notes = lifecycle.launch(asked, first_started, streams)
    ranks = sum(len(each.ranks) for each in placements)
    counts = reporting.rank_counts(ranks) if bench.scaling else [ranks]
    for count in counts[1:]:
        notes += lifecycle.launch(_smaller(asked, placements, count), streams=streams)
    text, findings = reporting.report(bench.name, notes, counts, bench.limits, bench.as_json, bench.save, bench.plot)
    print(text, end="\n" * bool(text), flush=True)
    errors = []
    for each in findings:
        if each["level"] == "error":
            errors.append(as_error(each))
        else:
            report.note(worded(each))
    if errors:
        raise HostErrors(errors)


def _smaller(asked: Launch, first: Sequence[Placement], ranks: int) -> Launch:
    """On the first hosts of the first job, which has passed the checks."""
    slots = [(each.host, each.slots) for each in first if each.slots]
    needed = [each for each in placement.place(slots, ranks, asked.job.map_by) if each.ranks]
    hosts = asked.hosts[: len(needed)] if placement.is_foreseeable(asked.job.map_by) else asked.hosts
    job = replace(asked.job, ranks=ranks, output_folder=None, tensorboard=False)
    return replace(asked, hosts=hosts, job=job)
