import codecs
import json
import random

import pytest

from hvdctr.cluster import allocations, hostfiles
from hvdctr.cluster.hosts import Host
from hvdctr.core.errors import HvdctrError
from tests.harness.command import hvdctr

PLAIN = "a slots=2\nb slots=4\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "hosts").write_bytes(content.encode() if isinstance(content, str) else content)
        return hostfiles.read(tmp_path / "hosts")

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        "a:2\nb:4",
        "a\na\nb\nb\nb\nb\n",
        "a 2\nb 4\n",
        "a:2,b:4\n",
        "a slots=2 max_slots=8\nb max-slots=4\n",
        "# ours\r\n\r\n  a\tSLOTS = 2  # the first\r\nb\N{NO-BREAK SPACE}cpu=4\r\n\r\n",
        codecs.BOM_UTF8 + PLAIN.encode(),
        PLAIN.encode("utf-16"),
        "a 2 gpu.q@a UNDEFINED\nb 3 gpu.q@b 0,0:0,1\nb 1 all.q@b <NULL>\n",
        "a,2\nb, 4\n",
        "// ours\na count=2 boards=1 sockets=2 cores=8 /* the\nfirst */\nc\nb slots-max=4\n^c\n",
        "a:2 binding=user:0,1\nb:4 ifhn=b-ib\n",
    ],
    ids=range(13),
)
def test_styles(read, content):
    assert read(content) == [Host("a", 2), Host("b", 4)]


def test_users_ranges_and_hosts_without_slots(read):
    assert read("me@gpu[1-2] slots=8\nc\n") == [Host("gpu1", 8, "me"), Host("gpu2", 8, "me"), Host("c")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a\nb slots=two", "line 2: 'slots=two' is not a number of slots"),
        ("a b", "line 1: 'b' is not a number"),
        ("a:2 slots=4", "line 1: the slots are given twice"),
        ("\n\na:22:4", "line 3: 'a:22:4' has two numbers"),
        ("# none\n", "names no host"),
        ("".join(f"h{n}\n" for n in range(5000)), "more than 4096 hosts"),
        ("a,4,b,4", "line 1: '4' stands where a host should"),
        ("/* two\nlines */\na gpus=4", "line 3: a hostfile has no setting 'gpus'"),
        ("a port=ssh", "'port=ssh' is not a port"),
        ("a port=1\na port=2", "a is named with two ports"),
        ("a user=-oProxyCommand", "is not a host"),
        ("rank 0=a slot=1", "a line of a rankfile"),
        ("+n0 slots=2", "a position in an allocation"),
    ],
    ids=range(13),
)
def test_refusals(read, content, words):
    with pytest.raises(HvdctrError, match=words):
        read(content)


def test_any_file_is_read_or_refused():
    chance, outcomes = random.Random(14), set()
    pieces = ["a", "b", " ", "\t", "\n", "\r\n", "#", ":", "=", "slots", "max_slots", "0", "2", "²", ",", "[1-2]", "\0"]
    pieces += ["^", "/*", "*/", "@", "port", "user"]
    for _ in range(10_000):
        try:
            found = hostfiles.parse("".join(chance.choices(pieces, k=chance.randint(1, 8))).split("\n"), "hosts")
            outcomes.add(all(host.slots is None or host.slots > 0 for host in found))
        except HvdctrError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_slurm_allocation():
    given = {"SLURM_JOB_NODELIST": "lx[08-09],big", "SLURM_TASKS_PER_NODE": "2(x2),1"}

    def read(**more):
        return [(host.name, host.slots, host.slots_without_gpus) for host in allocations.slurm(given | more)]

    assert read(SLURM_NTASKS="5") == [("lx08", None, 2), ("lx09", None, 2), ("big", None, 1)]
    assert read() == read(SLURM_NTASKS="1", SLURM_TASKS_PER_NODE="1") == [(n, None, 1) for n in ("lx08", "lx09", "big")]
    assert read(SLURM_NTASKS="1", SLURM_TASKS_PER_NODE="2(x9999)," * 14_000 + "1") == read()
    assert allocations.slurm({}) == []


def test_a_hosts_own_user_and_port(read):
    expected = [Host("a", 2, "me", port=2222), Host("b", 1, "you")]

    assert read("a slots=2 port=2222 username=me\nb:1 user=you") == expected


@pytest.mark.parametrize(
    ("variable", "content"),
    [
        ("PBS_NODEFILE", "a\na\nb\nb\nb\nb\n"),
        ("PE_HOSTFILE", "a 2 gpu.q@a UNDEFINED\nb 4 gpu.q@b UNDEFINED\n"),
        ("LSB_DJOB_HOSTFILE", "a\nb\na\nb\nb\nb\n"),
        ("LSB_MCPU_HOSTS", "a 2 b 4 "),
        ("LSB_HOSTS", "a a b b b b"),
    ],
)
def test_the_allocation_of_another_scheduler_gives_the_hosts(tmp_path, variable, content):
    (tmp_path / "nodes").write_text(content)
    env = {variable: str(tmp_path / "nodes") if "FILE" in variable else content}

    plan = json.loads(hvdctr("launch --dry-run --json true", env=env).stdout)

    assert [(each["host"], each["slots"]) for each in plan["hosts"]] == [("a", 2), ("b", 4)]


def test_under_csm_the_launch_node_runs_no_rank():
    given = {"CSM_ALLOCATION_ID": "7", "LSB_MCPU_HOSTS": "batch1 1 a 42 b 42"}

    assert allocations.without_slurm(given) == [Host("a"), Host("b")]


@pytest.mark.parametrize("given", [{"PBS_NODEFILE": "/nowhere"}, {"LSB_MCPU_HOSTS": "a x"}, {"FLUX_JOB_ID": "f1"}])
def test_an_allocation_that_cannot_be_read_is_named(given, capsys):
    assert allocations.without_slurm(given) == []
    assert "runs on this machine alone" in capsys.readouterr().err
