"""Telling the user what was collected, what was not, and what the hosts still hold."""

import collections
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hvdctr.cluster.results import names
from hvdctr.cluster.results.delivery import Outcome
from hvdctr.cluster.results.records import HostResults, JobResults
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common import folders, patterns
from hvdctr.remote.common.files import is_within
from hvdctr.remote.host import transfer
from hvdctr.workloads.reports.wording import counted

_MOST_LINES = 20
_MOST_NAMES = 5


def _some(items: Sequence[str], total: int) -> str:
    listed = ", ".join(map(names.shown, items[:_MOST_NAMES]))
    return listed + (f" and {total - _MOST_NAMES:,} more" if total > _MOST_NAMES else "")


def _near(path: str) -> str:
    """A local path, from the current folder if it is below that."""
    try:
        return report.printable(str(Path(path).relative_to(Path.cwd())))
    except (ValueError, OSError):
        return report.printable(path)


def amount(files: int, size: int) -> str:
    return f"{counted(files, 'file')} ({report.size_text(size)})"


def tell(outcome: Outcome) -> None:
    """Print what came from a host, and each file of which two versions are now here."""
    host = outcome.host.host
    if outcome.collected:
        report.note(f"{host}: collected {amount(len(outcome.collected), sum(outcome.collected.values()))}")
    if outcome.running and (left := sorted(outcome.unfinished)):
        report.note(f"{host}: not collected yet, since the job is still using them: {_some(left, len(left))}")
    twins = [
        f"{host}: {names.shown(name)} differs from the one that is here, and was saved as {_near(path)}"
        for name, path in outcome.renamed.items()
    ] + [
        f"{host}: {names.shown(name)} may have been cut off as it was rewritten; the earlier one is {_near(path)}"
        for name, path in outcome.set_aside.items()
    ]
    for line in twins[:_MOST_LINES]:
        report.warn(line)
    if twins[_MOST_LINES:]:
        report.warn(f"{host}: two versions were kept of {counted(len(twins) - _MOST_LINES, 'more file')}")


def errors(outcome: Outcome, job: JobResults) -> Iterator[HvdctrError]:
    """Why a host's collection is incomplete: one error for each reason."""
    again = f"run `hvdctr collect {job.name}`"
    by_reason = collections.defaultdict(list)
    for name, reason in outcome.failed.items():
        by_reason[reason].append(name)
    for reason, failed in by_reason.items():
        elsewhere = "" if reason.endswith("on the host") else "; --to FOLDER brings results to another disk"
        fact = f"could not collect {_some(failed, len(failed))}: {reason}"
        yield HvdctrError(fact, f"mend that, and {again}{elsewhere}", outcome.host.host)
    if error := outcome.error:
        fix = f"{error.fix}; then {again}" if error.fix else again
        yield HvdctrError(f"could not collect its results: {error.fact}", fix, outcome.host.host, error.detail)


def unmatched(wanted: Sequence[str], outcomes: Sequence[Outcome], folder: Path) -> list[str]:
    """The patterns that fit nothing, neither among the job's changes nor here."""

    def is_found(pattern: str) -> bool:
        if any(each.error or any(patterns.matches(name, [pattern]) for name in each.wanted) for each in outcomes):
            return True
        here = transfer.find(folder, [pattern]) if os.access(folder, os.R_OK) else []
        return pattern == "." or any(patterns.matches(each.name, [pattern]) for each in here)

    return [names.shown(each) for each in wanted if not is_found(each)]


def host_line(host: HostResults) -> str:
    if not (waiting := host.waiting):
        return f"{host.host}: anything that the job wrote there is kept in {host.path}"
    where = " and ".join(waiting.folders)
    return f"{host.host}: kept {amount(waiting.files, waiting.bytes)} in {where}: {_some(waiting.names, waiting.files)}"


def kept(job: JobResults) -> list[str]:
    """The lines that say what the hosts still hold, and how to fetch it. Empty if they hold nothing."""
    if not (hosts := job.pending()):
        return []
    lines = [host_line(each) for each in hosts[:_MOST_LINES]]
    if hosts[_MOST_LINES:]:
        lines.append(f"in all: {total(hosts)}")
    for host in (each for each in hosts[:_MOST_LINES] if each.staging and not each.waiting):
        lines.append(f"{host.host}: its unfinished files, as last seen, are in {_near(host.staging[0])}")
    if any(is_within(each.path, *folders.TEMPORARY) for each in hosts):
        lines.append("warning: HVDCTR_HOME puts these in a temporary folder, which a reboot may empty")
    return [*lines, f"fetch them with: hvdctr collect {job.name}"]


def total(hosts: Iterable[HostResults]) -> str:
    """As in "3 files (1.2 GB) on 2 hosts, and perhaps some on c"."""
    hosts = list(hosts)
    known, unknown = [each.waiting for each in hosts if each.waiting], [each for each in hosts if not each.waiting]

    def on(some: Sequence[HostResults]) -> str:
        return ", ".join(each.host for each in some) if len(some) <= 3 else counted(len(some), "host")

    parts = []
    if known:
        size = amount(sum(each.files for each in known), sum(each.bytes for each in known))
        parts.append(f"{size} on {on([each for each in hosts if each.waiting])}")
    return ", and ".join(parts + ([f"perhaps some on {on(unknown)}"] if unknown else []))
