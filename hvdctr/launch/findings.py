"""Telling the user what the checks have found."""

from collections.abc import Sequence

from hvdctr.core import report
from hvdctr.core.errors import HostErrors, HvdctrError
from hvdctr.remote.checks.findings import Finding, grouped
from hvdctr.workloads.reports import wording


def enforce(findings: Sequence[Finding]) -> None:
    errors = []
    for each in grouped(findings):
        if each.refusal:
            errors.append(HvdctrError(each.fact, each.fix_or_skip, ", ".join(each.hosts), each.detail))
        else:
            report.warn(str(each), each.fix)
    if errors:
        raise HostErrors(errors)


def as_error(found: wording.Finding) -> HvdctrError:
    """The error for a finding of one of our workloads."""
    return HvdctrError(found["fact"], found["fix"], ", ".join(found["hosts"]) or None)
