"""A benchmark from here: one job, or one for each number of ranks; and then the report."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from hvdctr.core import report
from hvdctr.core.errors import HostErrors, UsageError
from hvdctr.launch import lifecycle, placement
from hvdctr.launch.execute import Running
from hvdctr.launch.findings import as_error
from hvdctr.launch.placement import Placement
from hvdctr.launch.spec import JobSpec
from hvdctr.workloads.reports import bench as reporting
from hvdctr.workloads.reports.wording import worded


def launch(job: JobSpec, started: Callable[[Running], None] = lambda _: None) -> None:
    """Run a benchmark and print its report, which alone goes to stdout. A wrong result is then raised."""
    bench = job.bench
    assert bench
    for path in filter(None, (bench.save, bench.plot)):
        if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
            raise UsageError(f"cannot write {path}", "name a file in a folder that exists, and that you may write to")
    streams = dict.fromkeys(("stdout", "stderr"), sys.stderr.buffer)
    first = lifecycle.launch(job, started, streams)
    notes, placements = list(first.notes), [host.placement for host in first.plan.topology.hosts]
    ranks = sum(len(each.ranks) for each in placements)
    counts = reporting.rank_counts(ranks) if bench.scaling else [ranks]
    for count in counts[1:]:
        notes += lifecycle.launch(_smaller(job, placements, count), streams=streams).notes
    text, findings = reporting.report(bench.name, notes, counts, bench.limits, bench.as_json, bench.save, bench.plot)
    if text:
        print(text, flush=True)
    errors = []
    for each in findings:
        if each["level"] == "error":
            errors.append(as_error(each))
        else:
            report.note(worded(each))
    if errors:
        raise HostErrors(errors)


def _smaller(job: JobSpec, first: Sequence[Placement], ranks: int) -> JobSpec:
    """The same job with fewer ranks, on the first of the hosts that the full job ran on."""
    slots = [(each.host, each.slots) for each in first if each.slots]
    needed = [each for each in placement.place(slots, ranks, job.map_by) if each.ranks]
    counts = {each.host: each.slots for each in first}
    hosts = tuple(replace(host, slots=counts.get(host.label, host.slots)) for host in job.hosts)
    hosts = hosts[: len(needed)] if placement.is_foreseeable(job.map_by) else hosts
    return replace(job, hosts=hosts, ranks=ranks, output_folder=None, tensorboard=False)
