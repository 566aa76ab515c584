"""Choosing the network for a job: by subnet, from connections really made, and never by an interface's name."""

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


@dataclass(frozen=True)
class Interface:
    name: str
    address: IPv4Interface
    speed: int  # megabits a second; 0 if unknown


@dataclass(frozen=True)
class Member:
    label: str
    stack: str  # equal for members that share one loopback interface
    interfaces: tuple[Interface, ...]


@dataclass(frozen=True)
class Network:
    subnet: IPv4Network
    interfaces: tuple[Interface, ...]  # one for each member


@dataclass(frozen=True)
class NetworkOptions:
    names: tuple[str, ...] = ()  # of interfaces and subnets; none means any
    port_range: tuple[int, int] | None = None
    tried: bool = True  # False: take the most promising network on trust


class Unconnected(HvdctrError):
    def __init__(self, fact: str, fix: str, detail: str, hosts: Sequence[str]) -> None:
        super().__init__(fact, fix, detail=detail)
        self.hosts = tuple(dict.fromkeys(hosts))  # those that cannot be reached


def member(label: str, found: remote.Addresses) -> Member:
    listed = (Interface(each.interface, IPv4Interface(each.address), each.speed) for each in found.listed)
    return Member(label, found.stack, tuple(listed))


def member_at(connection: Connection) -> Member:
    return member(connection.host, connection.call(remote.survey))


def limited_to(member: Member, wanted: Sequence[str]) -> Member:
    """The member with only the interfaces that have one of these names, or lie in one of these subnets."""

    def fits(interface: Interface, entry: str) -> bool:
        try:
            return interface.address.ip in IPv4Network(entry, strict=False)
        except ValueError:
            return interface.name == entry

    kept = tuple(each for each in member.interfaces if not wanted or any(fits(each, entry) for entry in wanted))
    if not kept:
        listed = ", ".join(f"{each.name} ({each.address})" for each in member.interfaces)
        fix = f"give --network-interfaces a subnet, or a name for each host; this one has {listed}"
        raise HvdctrError(f"it has no interface that is {' or '.join(wanted)}", fix, member.label)
    return replace(member, interfaces=kept)


def candidates(members: Sequence[Member]) -> list[Network]:
    """The networks that could join all members, the most promising first."""
    one_machine = len({member.stack for member in members}) == 1
    found: list[tuple[tuple[bool, bool, int], Network]] = []
    for own in members[0].interfaces:
        if own.address.is_loopback and not one_machine:
            continue
        chosen = tuple(_nearest(own, member.interfaces) for member in members)
        # An address that two machines both have, as docker0's is, joins nothing.
        owners = {(interface.address.ip, member.stack) for interface, member in zip(chosen, members, strict=True)}
        if len(owners) != len({address for address, _ in owners}):
            continue
        subnet = own.address.network
        routed = any(interface.address.ip not in subnet for interface in chosen)
        while any(interface.address.ip not in subnet for interface in chosen):
            subnet = subnet.supernet()
        # Open MPI uses every address in the subnet that it is given, so a widened one must take in no other.
        if routed and any(sum(each.address.ip in subnet for each in member.interfaces) > 1 for member in members):
            continue
        rank = (not own.address.is_loopback, routed, -min(interface.speed for interface in chosen))
        found.append((rank, Network(subnet, chosen)))
    return list(dict.fromkeys(network for _, network in sorted(found, key=lambda each: each[0])))


def _nearest(own: Interface, offered: Sequence[Interface]) -> Interface:
    """The address that shares the longest prefix. Clouds give each host a /32, and racks may have a subnet each."""
    return min(
        offered,
        key=lambda each: (
            each.address.is_loopback != own.address.is_loopback,
            int(each.address.ip) ^ int(own.address.ip),
        ),
    )


def choose(
    members: Sequence[Member],
    connections: Sequence[Connection],
    options: NetworkOptions,
    logins: Sequence[int | None] = (),
) -> Network:
    """The first candidate on which the members can really connect to each other, on ports that they pick.

    `logins` has each member's ssh port, which the first must reach too.
    """
    members = on_each(members, lambda each: limited_to(each, options.names))
    possible = candidates(members)
    if not possible:
        listed = (f"{each.label}: {' '.join(str(one.address) for one in each.interfaces)}" for each in members)
        fact, fix = "the hosts have no network in common", "MPI needs one that joins them all"
        raise Unconnected(fact, fix, "\n".join(listed), [each.label for each in members])
    if possible[0].subnet.is_loopback or not options.tried or len(members) == 1:
        return possible[0]
    trial = _Trial(members, connections, options, logins)
    failures = trial.failures(possible[:1])
    if failures[possible[0]] and possible[1:]:  # all at once, since each may take its time to fail
        failures |= trial.failures(possible[1:])
    for network, found in failures.items():
        if not found:
            return network
    nearest = min(failures.values(), key=len)
    hosts, facts, fixes = zip(*nearest, strict=True)
    raise Unconnected(facts[0], fixes[0], "\n".join(facts[1:6]), hosts)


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
                    fact = f"{host} cannot be reached from {origin} on {network.subnet}: {cause[0]}"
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


def place_in(subnet: IPv4Network, member: Member) -> Interface:
    """The interface by which a host that joins a running job is on the job's subnet."""
    for interface in member.interfaces:
        if interface.address.ip in subnet and not subnet.is_loopback:
            return interface
    fix = "name a subnet that all hosts have with --network-interfaces"
    raise HvdctrError(f"it is not on the job's network, {subnet}", fix, member.label)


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
