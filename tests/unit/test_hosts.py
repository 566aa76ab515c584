import random

import pytest

from hvdctr.cluster.hosts import Host, parse
from hvdctr.core.errors import UsageError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:2,b", [Host("a", 2), Host("b")]),
        (" a:2 , me@b.example:4, ", [Host("a", 2), Host("b.example", 4, "me")]),
        ("a,b,A:2", [Host("a", 3), Host("b")]),
        ("gpu[09-10,3]:8", [Host("gpu09", 8), Host("gpu10", 8), Host("gpu3", 8)]),
        ("r[1-2]n[0-1]", [Host("r1n0"), Host("r1n1"), Host("r2n0"), Host("r2n1")]),
        ("me@site@10.0.0.1", [Host("10.0.0.1", None, "me@site")]),
    ],
)
def test_host_lists(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a:2 b:2", "a:2,b:2"),
        ("a:12345:4", "-H a:4 -p 12345"),
        ("a:12345", "give the port with -p"),
        ("a:0", "from 1 up"),
        ("-oProxyCommand=x", "is not a host"),
        ("a;id", "is not a host"),
        ("fe80::1:2", "IPv6"),
        ("gpu[5-1]", "impossible range"),
        ("gpu[1-999999999]", "more than 4096 hosts"),
        ("a[1-999]b[1-999]c[1-999]", "more than 4096 hosts"),
        (",", "empty"),
        ("[1-4096]" * 30_000, "more than 4096 hosts"),
        ("a" * 250_000 + "[1-4096]", "too long"),
        ("[1]" * 80_000 + "[1-4096]", "too long"),
        ("a[1-4096]," * 300, "more than 131,072 times"),
    ],
    ids=lambda text: text[:24],
)
def test_refusals(text, words):
    with pytest.raises(UsageError) as raised:
        parse(text)

    assert words in f"{raised.value.fact} {raised.value.fix}"


def test_any_text_gives_safe_names_or_a_refusal():
    chance, read = random.Random(5), 0
    for _ in range(20_000):
        try:
            hosts = parse("".join(chance.choices("ab019:,,[]-@. $²\n", k=chance.randint(0, 9))))
        except UsageError:
            continue
        read += 1
        assert all(host.label[0].isalnum() and set(host.label) <= set("ab0123456789-.@") for host in hosts)
        assert parse(",".join(host.label + (f":{host.slots}" if host.slots else "") for host in hosts)) == hosts
    assert read > 1000
