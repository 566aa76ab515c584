"""Choosing the network for a job: by subnet, from connections really made, and never by an interface's name."""

import collections
import itertools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from ipaddress import IPv4Interface, IPv4Network

from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.transport.connection import Connection, Pending
from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common import network as remote

_PROBE_SECONDS = 3.0
_ALL_PAIRS_UP_TO = 16
_ROUTED_GUESSES = 3


@dataclass(frozen=True)
class Interface:
    name: str
    address: IPv4Interface
    speed: int  # megabits a second; 0 if unknown

    @property
    def device(self) -> str:
        return self.name.partition(":")[0]  # eth0:1 is an address of eth0


@dataclass(frozen=True)
class Member:
    label: str
    stack: str  # equal for members that share one loopback interface
    interfaces: tuple[Interface, ...]
    has_ipv6: bool = False

    def addresses_beside(self, interface: Interface) -> list[Interface]:
        """All that its device has, in the kernel's order."""
        return [each for each in self.interfaces if each.device == interface.device]


@dataclass(frozen=True)
class Network:
    subnets: tuple[IPv4Network, ...]  # they hold these interfaces' addresses, and those of no other device
    interfaces: tuple[Interface, ...]  # one for each member

    @property
    def is_loopback(self) -> bool:
        return self.subnets[0].is_loopback

    def __str__(self) -> str:
        return ",".join(map(str, self.subnets))


@dataclass(frozen=True)
class NetworkOptions:
    names: tuple[str, ...] = ()  # of interfaces and subnets; none means any
    port_range: tuple[int, int] | None = None
    tried: bool = True  # False: take the most promising network on trust
    mca_included: tuple[str, ...] = ()  # the user's lists for Open MPI, which limit the choice as `names` does
    mca_excluded: tuple[str, ...] = ()


class Unconnected(HvdctrError):
    def __init__(self, fact: str, fix: str, detail: str, hosts: Sequence[str]) -> None:
        super().__init__(fact, fix, detail=detail)
        self.hosts = tuple(dict.fromkeys(hosts))  # those that cannot be reached


def member(label: str, found: remote.Addresses) -> Member:
    listed = (Interface(each.interface, IPv4Interface(each.address), each.speed) for each in found.listed)
    return Member(label, found.stack, tuple(listed), found.has_ipv6)


def member_at(connection: Connection) -> Member:
    return member(connection.host, connection.call(remote.survey))


def _fits(interface: Interface, entries: Sequence[str]) -> bool:
    """Whether it has one of these names, or lies in one of these subnets."""

    def fits(entry: str) -> bool:
        try:
            return interface.address.ip in IPv4Network(entry, strict=False)
        except ValueError:
            return entry in (interface.name, interface.device)

    return any(map(fits, entries))


def allowed(member: Member, options: NetworkOptions, one_machine: bool) -> tuple[Interface, ...]:
    """The interfaces that the user's options leave. Ranks on one machine need no network, whatever Open MPI is told."""
    wanted, flag = options.names, "--network-interfaces"
    if not wanted and not one_machine:
        wanted, flag = options.mca_included, "-mca btl_tcp_if_include"
    kept = [each for each in member.interfaces if not wanted or _fits(each, wanted)]
    fact = f"it has no interface that is {' or '.join(wanted)}"
    fix = f"give {flag} a subnet, or a name for each host"
    if kept and not options.names and not one_machine and (unwanted := options.mca_excluded):
        kept = [each for each in kept if not _fits(each, unwanted) and not each.address.is_loopback]
        fact, fix = f"it has no interface but {' and '.join(unwanted)}", "leave out -mca btl_tcp_if_exclude"
    if not kept:
        listed = ", ".join(f"{each.name} ({each.address})" for each in member.interfaces)
        raise HvdctrError(fact, f"{fix}; this one has {listed}", member.label)
    return tuple(kept)


def candidates(members: Sequence[Member], options: NetworkOptions) -> list[Network]:
    """The networks that could join all members, the most promising first."""
    one_machine = len({member.stack for member in members}) == 1
    owners = collections.Counter(ip for ip, _ in {(x.address.ip, m.stack) for m in members for x in m.interfaces})
    # An address that two machines both have, as docker0's and loopback's are, joins nothing.
    offered = [
        _primary([each for each in interfaces if owners[each.address.ip] == 1])
        for interfaces in on_each(members, lambda member: allowed(member, options, one_machine))
    ]
    found: dict[Network, tuple[bool, int, int, int]] = {}
    for own, guess in itertools.product(offered[0] if all(offered) else [], range(_ROUTED_GUESSES)):
        chosen = tuple(_nearest(own, interfaces, guess) for interfaces in offered)
        if any(each.address.is_loopback != own.address.is_loopback for each in chosen):
            continue
        distance = max(int(each.address.ip) ^ int(own.address.ip) for each in chosen).bit_length()
        is_routed = any(each.address.ip not in own.address.network for each in chosen)
        rank = (not own.address.is_loopback, distance if is_routed else 0, -min(each.speed for each in chosen), guess)
        found.setdefault(Network(_subnets(members, chosen), chosen), rank)
    return sorted(found, key=found.__getitem__)


def _primary(interfaces: Sequence[Interface]) -> list[Interface]:
    """Of a device's addresses in one subnet, only the first, from which the kernel sends."""
    first: dict[tuple[str, IPv4Network], Interface] = {}
    for each in interfaces:
        first.setdefault((each.device, each.address.network), each)
    return list(first.values())


def _nearest(own: Interface, offered: Sequence[Interface], guess: int) -> Interface:
    """The address in the same subnet. Clouds give each host a /32, and racks may have a subnet each: then the one that
    shares the longest prefix, or for a later guess the next best."""
    ordered = sorted(offered, key=lambda each: int(each.address.ip) ^ int(own.address.ip))
    return ordered[0 if ordered[0].address.ip in own.address.network else min(guess, len(ordered) - 1)]


def _subnets(members: Sequence[Member], chosen: Sequence[Interface]) -> tuple[IPv4Network, ...]:
    """The shortest list that holds these addresses and no other device's, since Open MPI uses all that it is given."""
    around = chosen[0].address.network
    while any(each.address.ip not in around for each in chosen):
        around = around.supernet()
    others = {
        each.address.ip
        for member, used in zip(members, chosen, strict=True)
        for each in member.interfaces
        if each.device != used.device
    }
    for subnets in ({around}, {each.address.network for each in chosen}):
        if not any(address in subnet for subnet in subnets for address in others):
            return tuple(sorted(subnets))
    return tuple(sorted({IPv4Network(each.address.ip) for each in chosen}))


def choose(
    members: Sequence[Member],
    connections: Sequence[Connection],
    options: NetworkOptions,
    logins: Sequence[int | None] = (),
) -> Network:
    """The first candidate on which the members can really connect to each other, on ports that they pick.

    `logins` has each member's ssh port, which the first must reach too.
    """
    possible = candidates(members, options)
    if not possible:
        raise _nothing_in_common(members)
    if possible[0].is_loopback or not options.tried or len(members) == 1:
        return possible[0]
    trial = _Trial(members, connections, options, logins)
    failures = trial.failures(possible[:1])
    wants_all = len(options.mca_included) > 1 and not options.names  # Open MPI then spreads its traffic over them
    if (failures[possible[0]] or wants_all) and possible[1:]:  # all at once, since each may take its time to fail
        failures |= trial.failures(possible[1:])
    if working := [network for network, found in failures.items() if not found]:
        best = working[0]
        apart = [each for each in working[1:] if wants_all and not set(each.interfaces) & set(best.interfaces)]
        return replace(best, subnets=tuple(dict.fromkeys(net for each in (best, *apart) for net in each.subnets)))
    nearest = min(failures.values(), key=len)
    hosts, facts, fixes = zip(*nearest, strict=True)
    raise Unconnected(facts[0], fixes[0], "\n".join(facts[1:6]), hosts)


def _nothing_in_common(members: Sequence[Member]) -> Unconnected:
    listed = "\n".join(f"{each.label}: {' '.join(str(one.address) for one in each.interfaces)}" for each in members)
    counts = collections.Counter(each.address.ip for member in members for each in member.interfaces)
    if only_ipv6 := [m.label for m in members if m.has_ipv6 and all(counts[x.address.ip] > 1 for x in m.interfaces)]:
        fact = f"{', '.join(only_ipv6)}: only IPv6 leads to the other hosts, and a job needs IPv4"
        fix = "have a private IPv4 subnet added between the hosts: Open MPI is usually built without IPv6"
        return Unconnected(fact, fix, listed, only_ipv6)
    fact, fix = "the hosts have no network in common", "MPI needs one that joins them all"
    return Unconnected(fact, fix, listed, [each.label for each in members])


class _Trial:
    def __init__(
        self,
        members: Sequence[Member],
        connections: Sequence[Connection],
        options: NetworkOptions,
        logins: Sequence[int | None],
    ) -> None:
        self._members, self._connections, self._logins, self._range = members, connections, logins, options.port_range
        self._tokens = [secrets.token_hex(16) for _ in members]
        self._ports = on_each(
            range(len(members)), lambda at: connections[at].call(remote.listen, self._tokens[at], self._range)
        )

    def failures(self, networks: Sequence[Network]) -> dict[Network, list[tuple[str, str, str]]]:
        """For each network: the host, the fact and the fix of each connection that fails."""
        found: dict[Network, list[tuple[str, str, str]]] = {network: [] for network in networks}
        for index, answers in enumerate(on_each(range(len(self._members)), lambda at: self._probe(at, networks))):
            for network, other in dict.fromkeys(key[:2] for key in answers):
                login = self._logins[other] if (network, other, True) in answers else None
                cause = self._cause(answers[network, other, False], login, answers.get((network, other, True)))
                if cause:
                    host, origin = self._members[other].label, self._members[index].label
                    fact = f"{host} cannot be reached from {origin} on {network}: {cause[0]}"
                    found[network].append((host, fact, cause[1]))
        return found

    def _probe(self, index: int, networks: Sequence[Network]) -> dict[tuple[Network, int, bool], str | None]:
        """What went wrong with each of one member's connections, by network, peer and whether to its sshd."""
        asked: dict[tuple[Network, int, bool], remote.Endpoint] = {}
        for network, other in itertools.product(networks, peers_of(index, len(self._members))):
            address = str(network.interfaces[other].address.ip)
            asked[network, other, False] = remote.Endpoint(address, self._ports[other], self._tokens[other])
            if index == 0 and self._logins and (port := self._logins[other]):
                asked[network, other, True] = remote.Endpoint(address, port, token="")
        answers = self._connections[index].call(remote.probe, list(asked.values()), _PROBE_SECONDS)
        return dict(zip(asked, answers, strict=True))

    def _cause(self, problem: str | None, login: int | None, login_problem: str | None) -> tuple[str, str] | None:
        fix = "open a range of ports in the firewall between the hosts, and pass it as in --port-range 20000-20099"
        if self._range:
            fix = f"open all of the ports {self._range[0]} to {self._range[1]} in the firewall between the hosts"
        if problem and login and not login_problem:
            return f"port {login} answers, other ports do not ({problem})", fix
        if problem:
            return problem, fix
        if login_problem:
            fix = f"open port {login} in the firewall between the hosts, or start the workers on another"
            return f"other ports answer, but not the worker's port {login} ({login_problem})", fix
        return None


def place_in(subnets: str, member: Member) -> Interface:
    """The interface by which a host that joins a running job is on the job's network."""
    for interface in member.interfaces:
        if _fits(interface, subnets.split(",")) and not interface.address.is_loopback:
            return interface
    fix = "name a subnet that all hosts have with --network-interfaces"
    raise HvdctrError(f"it is not on the job's network, {subnets}", fix, member.label)


def peers_of(index: int, count: int) -> list[int]:
    """The members that one connects to: all, or in a large job only the primary and its two neighbours."""
    everyone = count <= _ALL_PAIRS_UP_TO or index == 0
    return sorted(set(range(count) if everyone else (0, index - 1, (index + 1) % count)) - {index})


def common_port(connections: Sequence[Connection], port_range: tuple[int, int]) -> int:
    """Reserve one port of the range on every member."""
    while True:  # each try reserves another on the first, which fails when it has none left
        port = connections[0].call(remote.free_port, port_range)
        if all(on_each([each.begin(remote.reserve, port) for each in connections[1:]], Pending.result)):
            return port
