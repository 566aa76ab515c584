from ipaddress import IPv4Interface

import pytest

from hvdctr.cluster.network import Interface, Member, NetworkOptions, candidates
from hvdctr.core.errors import HvdctrError


def subnets(*machines, stacks=None, **options):
    """Each machine is its addresses, with a speed after `@`. They are on lo, docker0, eth0, eth1 and so on."""
    members = []
    for index, text in enumerate(machines):
        parts = [each.partition("@") for each in f"127.0.0.1/8 172.17.0.1/16 {text}".split()]
        names = ["lo", "docker0", *(f"eth{number}" for number in range(len(parts) - 2))]
        interfaces = (
            Interface(name, IPv4Interface(address), int(speed or 0))
            for name, (address, _, speed) in zip(names, parts, strict=True)
        )
        members.append(Member(str(index), stacks[index] if stacks else str(index), tuple(interfaces)))
    return [str(network) for network in candidates(members, NetworkOptions(**options))]


@pytest.mark.parametrize(
    ("machines", "expected"),
    [
        (["10.0.0.1/24", "10.0.0.2/24"], ["10.0.0.0/24"]),
        (["10.0.0.1/24@1000 10.9.0.1/24@25000", "10.9.0.2/24@25000 10.0.0.2/24@1000"], ["10.9.0.0/24", "10.0.0.0/24"]),
        (["10.128.0.2/32", "10.128.0.5/32"], ["10.128.0.0/29"]),
        (["10.1.1.7/24", "10.1.2.7/24"], ["10.1.0.0/22"]),
        (["10.0.0.1/24 192.168.5.1/24", "10.0.0.2/24"], ["10.0.0.0/24"]),
        (["10.1.0.1/24", "192.168.7.2/24"], ["10.1.0.0/24,192.168.7.0/24"]),
        (["10.0.0.1/24 10.0.0.9/24", "10.0.0.2/24"], ["10.0.0.1/32,10.0.0.2/32", "10.0.0.2/32,10.0.0.9/32"]),
        (["", ""], []),
    ],
    ids=[
        "plain",
        "fastest first",
        "cloud",
        "a subnet a rack",
        "one host's own subnet",
        "routed",
        "two cards in one subnet",
        "only docker0",
    ],
)
def test_candidates(machines, expected):
    assert subnets(*machines)[: len(expected) or 1] == expected


def test_workers_on_one_machine_use_loopback():
    assert subnets("10.0.0.1/24", "10.0.0.1/24", stacks="xx")[0] == "127.0.0.0/8"


def test_two_workers_on_one_of_two_machines_share_its_address():
    assert subnets("10.0.0.1/24", "10.0.0.1/24", "10.0.0.2/24", stacks="xxy") == ["10.0.0.0/24"]


def test_a_routed_address_that_is_not_the_nearest_is_tried_too():
    assert "10.1.0.0/24,192.168.7.0/24" in subnets("10.1.0.1/24", "192.168.7.2/24 10.0.3.1/24")


def test_a_named_interface_never_widens_to_take_in_others():
    assert subnets("10.1.0.1/24", "192.168.7.2/24", names=("eth0",)) == ["10.1.0.0/24,192.168.7.0/24"]


def test_open_mpis_lists_limit_the_choice():
    machines = ("10.0.0.1/24 10.9.0.1/24", "10.0.0.2/24 10.9.0.2/24")

    assert subnets(*machines, mca_included=("eth1",)) == subnets(*machines, mca_excluded=("eth0",)) == ["10.9.0.0/24"]
    assert subnets(*machines[:1], mca_included=("ib0",))[0] == "127.0.0.0/8"
    with pytest.raises(HvdctrError, match="1: it has no interface that is eth1"):
        subnets(machines[0], "10.0.0.2/24", mca_included=("eth1",))
