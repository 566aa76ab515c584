"""What a check is given, and what it finds."""

from typing import Dict, Iterable, List, NamedTuple, Tuple

from ..job.container import ContainerFacts


class Checked(NamedTuple):
    """A worker, as a check sees it."""

    label: str
    ranks: int
    facts: ContainerFacts


class Finding(NamedTuple):
    hosts: Tuple[str, ...]
    fact: str
    fix: str
    refusal: bool = False
    detail: str = ""
    check: str = ""

    def __str__(self) -> str:
        return f"{', '.join(self.hosts)}: {self.fact}" if self.hosts else self.fact

    @property
    def fix_or_skip(self) -> str:
        return f"{self.fix} (--skip-check {self.check} goes on regardless)"


def warning(host: str, fact: str, fix: str) -> Finding:
    return Finding((host,), fact, fix)


def refusal(host: str, fact: str, fix: str) -> Finding:
    return Finding((host,), fact, fix, refusal=True)


def grouped(findings: Iterable[Finding]) -> List[Finding]:
    """Merge findings that differ only in their hosts. Refusals come last, where they are seen."""
    hosts: Dict[Finding, Dict[str, None]] = {}
    for finding in findings:
        hosts.setdefault(finding._replace(hosts=()), {}).update(dict.fromkeys(finding.hosts))
    return sorted((each._replace(hosts=tuple(names)) for each, names in hosts.items()), key=lambda each: each.refusal)
