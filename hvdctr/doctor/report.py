"""What `hvdctr doctor` has found so far."""

import contextlib
import platform
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field

from hvdctr import __version__
from hvdctr.cluster.network import Unconnected
from hvdctr.core.errors import HostErrors, HvdctrError
from hvdctr.remote.checks.findings import Finding, grouped


@dataclass(frozen=True)
class Link:
    source: str
    target: str
    round_trip_seconds: float
    bits_a_second: float

    @property
    def rate(self) -> str:
        bits = self.bits_a_second
        return f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.0f} Mbit/s"


@dataclass
class Report:
    notes: dict[str, dict[str, str]]  # by host, for each check that was made there: what it saw
    findings: list[Finding] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    facts: dict[str, dict[str, object]] = field(default_factory=dict)  # by host: what a bug report needs

    @property
    def ok(self) -> bool:
        return not any(each.refusal for each in self.findings)

    def as_json(self) -> dict[str, object]:
        hosts = [
            {"host": host, "checks": {name: {"status": self.status(host, name), "note": made[name]} for name in made}}
            | {"facts": self.facts.get(host, {})}
            for host, made in self.notes.items()
        ]
        findings, links = [each._asdict() for each in self.findings], list(map(asdict, self.links))
        versions = {"hvdctr": __version__, "python": platform.python_version(), "system": platform.platform()}
        return {"ok": self.ok, "hosts": hosts, "findings": findings, "links": links, "versions": versions}

    def record(self, check: str, hosts: Iterable[str], findings: Iterable[Finding] = (), note: str = "") -> None:
        for host in hosts:
            self.notes.setdefault(host, {})[check] = note or self.notes.get(host, {}).get(check, "")
        self.findings += [each._replace(check=check) for each in findings]

    def fail(self, check: str, error: HvdctrError, everyone: Iterable[str]) -> set[str]:
        """Record an error as a finding. Returns the hosts at fault: those that it names, or else everyone."""
        blamed: set[str] = set()
        for each in error.parts if isinstance(error, HostErrors) else [error]:
            named = tuple(each.host.split(", ")) if each.host else each.hosts if isinstance(each, Unconnected) else ()
            hosts = named or tuple(everyone)
            self.record(check, hosts, [Finding(hosts, each.fact, each.fix or "", True, each.detail)])
            blamed.update(hosts)
        return blamed

    def status(self, host: str, check: str) -> str:
        found = [each.refusal for each in self.findings if each.check == check and host in each.hosts]
        return "refused" if any(found) else "warning" if found else "ok"

    def is_refused(self, host: str) -> bool:
        return any(each.refusal and host in each.hosts for each in self.findings)

    @contextlib.contextmanager
    def trying(self, check: str, hosts: Sequence[str]) -> Iterator[None]:
        """The block is a check of these hosts. Its error becomes a finding."""
        self.record(check, hosts)
        try:
            yield
        except HvdctrError as error:
            self.fail(check, error, hosts)

    def without(self, checks: Collection[str]) -> "Report":
        """The report as it is shown: less these checks, and with equal findings merged."""
        notes = {host: {k: v for k, v in made.items() if k not in checks} for host, made in self.notes.items()}
        return Report(
            notes, grouped(each for each in self.findings if each.check not in checks), self.links, self.facts
        )
