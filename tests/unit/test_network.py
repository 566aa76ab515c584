from ipaddress import IPv4Interface

import pytest

from hvdctr.cluster.network import Interface, Member, candidates


def subnets(*machines, stacks=None):
    """Each machine is its addresses, with a speed after `@`."""
    members = []
    for index, text in enumerate(machines):
        parts = [each.partition("@") for each in f"127.0.0.1/8 172.17.0.1/16 {text}".split()]
        interfaces = tuple(Interface("any", IPv4Interface(address), int(speed or 0)) for address, _, speed in parts)
        members.append(Member(str(index), stacks[index] if stacks else str(index), interfaces))
    return [str(network.subnet) for network in candidates(members)]


@pytest.mark.parametrize(
    ("machines", "expected"),
    [
        (["10.0.0.1/24", "10.0.0.2/24"], ["10.0.0.0/24"]),
        (["10.0.0.1/24@1000 10.9.0.1/24@25000", "10.9.0.2/24@25000 10.0.0.2/24@1000"], ["10.9.0.0/24", "10.0.0.0/24"]),
        (["10.128.0.2/32", "10.128.0.5/32"], ["10.128.0.0/29"]),
        (["10.1.1.7/24", "10.1.2.7/24"], ["10.1.0.0/22"]),
        (["10.0.0.1/24 192.168.5.1/24", "10.0.0.2/24"], ["10.0.0.0/24"]),
        (["", ""], []),
    ],
    ids=["plain", "fastest first", "cloud", "a subnet a rack", "one host's own subnet", "only docker0"],
)
def test_candidates(machines, expected):
    assert subnets(*machines) == expected


def test_workers_on_one_machine_use_loopback():
    assert subnets("10.0.0.1/24", "10.0.0.1/24", stacks="xx")[0] == "127.0.0.0/8"


def test_two_workers_on_one_of_two_machines_share_its_address():
    assert subnets("10.0.0.1/24", "10.0.0.1/24", "10.0.0.2/24", stacks="xxy") == ["10.0.0.0/24"]
