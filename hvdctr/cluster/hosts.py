"""Host lists, as people write them after -H."""

import contextlib
import ipaddress
import itertools
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass, replace

from hvdctr.core.errors import UsageError
from hvdctr.remote.common.facts import user_name

MOST_HOSTS = 4096
MOST_SLOTS = 256
_MOST_MENTIONS = 1 << 17  # PBS names a host once for each slot
_LONGEST_NAME = 253
_SPELLING = "write hosts as a:4,b:4, user@a:4 or gpu[01-16]:8"
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_USER = re.compile(r"\w[\w.@-]{0,127}", re.ASCII)
_NUMBER = re.compile(r"[0-9]{1,9}")


@dataclass(frozen=True)
class Host:
    name: str  # whatever the user's ssh understands: a host name, an address or an alias
    slots: int | None = None  # None: one for each of its GPUs
    user: str | None = None
    slots_without_gpus: int = 1
    port: int | None = None  # of the sshd to log in to: the host's, or else that of a worker that is up
    slots_are_cpus: bool = False  # as in an allocation: with GPUs, it has no more slots than those

    @property
    def label(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name

    @property
    def is_local(self) -> bool:
        """Whether this is plainly the user, on this machine. No name server is asked."""
        own = socket.gethostname().lower()
        if self.port or (self.user and self.user != user_name()):
            return False
        return self.name.lower() in ("localhost", own, own.partition(".")[0]) or _is_own_address(self.name)

    def resolves_here(self) -> bool:
        with contextlib.suppress(OSError, UnicodeError):
            return self.is_local or replace(self, name=socket.gethostbyname(self.name)).is_local
        return False


LOCAL = Host("localhost")


def _is_own_address(text: str) -> bool:
    with contextlib.suppress(ValueError, OSError), socket.socket() as probe:
        probe.bind((str(ipaddress.IPv4Address(text)), 0))
        return True
    return False


def parse(text: str) -> list[Host]:
    if len(text) > 1 << 18:
        raise UsageError("the host list is longer than 256 KiB", "use ranges, as in gpu[001-512]:8")
    items = [item.strip() for item in re.findall(r"(?:\[[^\[\]]*\]|[^,])+", text)]
    for name, item in itertools.pairwise(items):
        if item.isdigit() and ":" not in name and not name.isdigit():
            raise UsageError(f"{item!r} stands where a host should", f"for {item} slots, write {name}:{item}")
    hosts = merged(host for item in items if item for host in parse_item(item))
    if not hosts:
        raise UsageError("the host list is empty", _SPELLING)
    return hosts


def merged(hosts: Iterable[Host]) -> list[Host]:
    """List each host once. As for mpirun, one that is named again gets more slots."""
    found: dict[tuple[str | None, str], Host] = {}
    for mentions, host in enumerate(hosts, 1):
        key = (host.user, host.name.lower())
        if key in found and found[key].port != host.port:
            raise UsageError(f"{host.label} is named with two ports", "give each its own name in ~/.ssh/config")
        if key in found:
            host = replace(found[key], slots=(found[key].slots or 1) + (host.slots or 1))
        found[key] = host
        if (host.slots or 1) > MOST_SLOTS:
            raise UsageError(
                f"{host.label} has {host.slots} slots, and the limit is {MOST_SLOTS}",
                "the number after a host counts its ranks; give the port with -p",
            )
        if len(found) > MOST_HOSTS:
            raise _too_many()
        if mentions > _MOST_MENTIONS:
            raise UsageError(f"the list names hosts more than {_MOST_MENTIONS:,} times", _SPELLING)
    return list(found.values())


def _too_many() -> UsageError:
    return UsageError(f"the list has more than {MOST_HOSTS} hosts, which is the limit", "check its ranges")


def parse_item(item: str) -> list[Host]:
    """Parse [USER@]NAME[:SLOTS], where NAME may hold ranges."""
    if len(item.split()) > 1:
        raise UsageError(f"{item!r} has a space in it", f"separate hosts with commas: {','.join(item.split())}")
    user, at, rest = item.rpartition("@")
    name, *numbers = rest.split(":")
    if len(numbers) == 2 and all(map(_NUMBER.fullmatch, numbers)):
        slots, port = sorted(map(int, numbers))
        raise UsageError(f"{item!r} has two numbers", f"write -H {user}{at}{name}:{slots} -p {port}")
    if len(numbers) > 1:
        raise UsageError(f"{item!r} is not a host", "IPv6 addresses cannot be used; " + _SPELLING)
    if numbers and not (_NUMBER.fullmatch(numbers[0]) and int(numbers[0])):
        raise UsageError(f"{item!r} does not end in a number of slots, from 1 up", _SPELLING)
    names = expand(name)
    if (at and not _USER.fullmatch(user)) or not all(map(_NAME.fullmatch, names)):
        raise UsageError(f"{item!r} is not a host", _SPELLING)
    return [Host(each, int(numbers[0]) if numbers else None, user or None) for each in names]


def expand(pattern: str) -> list[str]:
    """Expand Slurm's ranges, as in gpu[01-04,7] and rack[1-2]n[1-8]. Leading zeros fix the width."""
    parts = re.split(r"\[([^\[\]]*)\]", pattern)
    choices, count, length = [], 1, 0
    for index, part in enumerate(parts):
        choices.append(_numbers(part, pattern) if index % 2 else [part])
        count, length = count * len(choices[-1]), length + max(map(len, choices[-1]))
        if count > MOST_HOSTS:
            raise _too_many()
        if length > _LONGEST_NAME:
            raise UsageError(f"{pattern[:40]!r}… is too long for a host's name", _SPELLING)
    return ["".join(each) for each in itertools.product(*choices)]


def _numbers(ranges: str, pattern: str) -> list[str]:
    found: list[str] = []
    for span in ranges.split(","):
        first, dash, last = span.partition("-")
        last = last if dash else first
        if not (_NUMBER.fullmatch(first) and _NUMBER.fullmatch(last)) or int(first) > int(last):
            raise UsageError(f"{pattern!r} has the impossible range [{span}]", _SPELLING)
        if len(found) + int(last) - int(first) >= MOST_HOSTS:
            raise _too_many()
        found += [str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]
    return found
