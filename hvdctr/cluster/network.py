"""Choosing the network for a job: by subnet, from connections really made, and never by an interface's name."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from ipaddress import IPv4Interface, IPv4Network
from typing import Any

from hvdctr.cluster.connection import Connection
from hvdctr.cluster.fleet import on_each
from hvdctr.core.errors import HvdctrError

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
class Wishes:
    names: tuple[str, ...] = ()  # of interfaces and subnets; none means any
    port_range: tuple[int, int] | None = None


def member(label: str, found: Mapping[str, Any]) -> Member:
    """From what hvdctr.node.network.survey found."""
    listed = (Interface(each["name"], IPv4Interface(each["address"]), each["speed"]) for each in found["interfaces"])
    return Member(label, found["stack"], tuple(listed))


def member_at(connection: Connection) -> Member:
    return member(connection.host, connection.call("network.survey"))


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


def choose(members: Sequence[Member], connections: Sequence[Connection], wishes: Wishes) -> Network:
    """The first candidate on which the members can really connect to each other, on ports that they pick."""
    members = on_each(members, lambda each: limited_to(each, wishes.names))
    possible = candidates(members)
    if not possible:
        listed = (f"{each.label}: {' '.join(str(one.address) for one in each.interfaces)}" for each in members)
        raise HvdctrError(
            "the hosts have no network in common", "MPI needs one that joins them all", detail="\n".join(listed)
        )
    if possible[0].subnet.is_loopback:
        return possible[0]
    indexes = range(len(members))
    tokens = [secrets.token_hex(16) for _ in indexes]
    ports = on_each(
        indexes, lambda index: connections[index].call("network.listen", token=tokens[index], within=wishes.port_range)
    )

    def failures(network: Network) -> list[str]:
        def from_one(index: int) -> list[str]:
            others = _peers(index, len(members))
            peers = [
                {"address": str(network.interfaces[i].address.ip), "port": ports[i], "token": tokens[i]} for i in others
            ]
            answers = connections[index].call("network.probe", peers=peers, timeout=_PROBE_SECONDS)
            return [
                f"{members[other].label} cannot be reached from {members[index].label} on {network.subnet}: {answer}"
                for other, answer in zip(others, answers, strict=True)
                if answer
            ]

        return [failure for each in on_each(indexes, from_one) for failure in each]

    tried = []
    for network in possible:
        tried.append(failures(network))
        if not tried[-1]:
            return network
    first, *rest = min(tried, key=len)
    fix = "open a range of ports in the firewall between the hosts, and pass it as in --port-range 20000-20099"
    raise HvdctrError(first, fix, detail="\n".join(rest[:5]))


def place_in(network: Network, member: Member) -> Interface:
    """The interface of a host that comes after the choice."""
    for interface in member.interfaces:
        if interface.address.ip in network.subnet and not network.subnet.is_loopback:
            return interface
    fix = "name a subnet that all hosts have with --network-interfaces"
    raise HvdctrError(f"it is not on the job's network, {network.subnet}", fix, member.label)


def _peers(index: int, count: int) -> list[int]:
    """Whom a member tries. In a large job: the primary tries all, and the others the primary and their neighbours."""
    everyone = count <= _ALL_PAIRS_UP_TO or index == 0
    return sorted(set(range(count) if everyone else (0, index - 1, (index + 1) % count)) - {index})


def common_port(connections: Sequence[Connection], port_range: tuple[int, int]) -> int:
    """Reserve one port of the range on every member."""
    while True:  # each try reserves another on the first, which fails when it has none left
        port: int = connections[0].call("network.free_port", within=port_range)
        if all(on_each(connections[1:], partial(Connection.call, name="network.reserve", port=port))):
            return port
