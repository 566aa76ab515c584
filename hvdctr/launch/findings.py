"""What checks find, and how it is told."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from hvdctr.core import report
from hvdctr.core.errors import HostErrors, HvdctrError
from hvdctr.workloads.reports import wording


@dataclass(frozen=True)
class Finding:
    hosts: tuple[str, ...]
    fact: str
    fix: str
    refusal: bool = False
    detail: str = ""
    check: str = ""

    def __str__(self) -> str:
        return f"{', '.join(self.hosts)}: {self.fact}" if self.hosts else self.fact


def warning(host: str, fact: str, fix: str) -> Finding:
    return Finding((host,), fact, fix)


def refusal(host: str, fact: str, fix: str) -> Finding:
    return Finding((host,), fact, fix, refusal=True)


def grouped(findings: Iterable[Finding]) -> list[Finding]:
    """Merge findings that differ only in their hosts. Refusals come last, where they are seen."""
    hosts: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        hosts.setdefault(replace(finding, hosts=()), {}).update(dict.fromkeys(finding.hosts))
    return sorted((replace(each, hosts=tuple(names)) for each, names in hosts.items()), key=lambda each: each.refusal)


def enforce(findings: Sequence[Finding]) -> None:
    errors = []
    for each in grouped(findings):
        if each.refusal:
            fix = f"{each.fix} (--skip-check {each.check} goes on regardless)"
            errors.append(HvdctrError(each.fact, fix, ", ".join(each.hosts), each.detail))
        else:
            report.warn(str(each), each.fix)
    if errors:
        raise HostErrors(errors)


def as_error(found: wording.Finding) -> HvdctrError:
    """The error for a finding of one of our workloads."""
    return HvdctrError(found["fact"], found["fix"], ", ".join(found["hosts"]) or None)
