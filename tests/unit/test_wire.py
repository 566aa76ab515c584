"""The frames between the controller and an agent."""

import json
import random
import select
import signal
import struct
import subprocess
import sys

import pytest

from hvdctr.cluster.fleet import Fleet
from hvdctr.cluster.hosts import LOCAL
from hvdctr.cluster.transport import connection
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.transport.connection import program
from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common import network, wire
from hvdctr.remote.host import workers


def any_value(chance, depth):
    if not depth:
        return chance.choice([None, True, 7, 0.5, "", "list", ".common.wire:Reply", "é\udcff"])
    items = [any_value(chance, chance.randrange(depth)) for _ in range(chance.randrange(4))]
    return chance.choice([items, tuple(items), dict(zip(["list", "b", ""], items, strict=False)), wire.Reply(items)])


def test_any_message_arrives_with_its_types_however_it_is_cut():
    chance = random.Random(3)
    for _ in range(500):
        message, data = any_value(chance, 4), chance.randbytes(chance.randrange(3))
        sent = wire.encode(message, data)
        cut = chance.randrange(len(sent))
        buffer = bytearray(sent[:cut])

        assert wire.take(buffer) is None
        buffer += sent[cut:]
        assert (repr(wire.take(buffer)), buffer) == (repr((message, data)), b"")


def test_a_frame_cannot_have_a_function_called(tmp_path):
    text = json.dumps([".common.files:hold_folder", str(tmp_path)]).encode()

    with pytest.raises(AttributeError, match="_make"):
        wire.take(bytearray(struct.pack(">II", len(text), 0) + text))


def test_an_agent_returns_named_results_and_raises_its_errors():
    with Fleet(ConnectOptions()) as fleet:
        agent = fleet.to_host(LOCAL)

        assert network.Address("lo", "127.0.0.1/255.0.0.0", 0) in agent.call(network.survey).listed
        with pytest.raises(HvdctrError, match=r"localhost: .*/1/log: No such file"):
            agent.call(workers.log, port=1)


@pytest.mark.parametrize("busy", [True, False])
def test_a_slow_call_is_mentioned_only_if_the_host_is_idle(capsys, busy):
    """The other end is a stand-in that beats for a while, and then replies."""
    beat, reply = wire.encode(wire.Beat(busy=busy)), wire.encode(wire.Reply(7))
    script = f"import sys, os, time\nsys.stdin.buffer.read({len(program())})\nos.write(1, {wire.GREETING + beat!r})\n"
    script += f"for each in [{beat!r}] * 15 + [{reply!r}]: time.sleep(0.1); os.write(1, each)"

    with Fleet(ConnectOptions()) as fleet:
        agent = fleet.open("a", [sys.executable, "-c", script])

        assert agent.begin(network.survey).result(slow_after=1) == 7
    assert ("still waiting" in capsys.readouterr().err) != busy


@pytest.mark.slow
def test_a_transport_that_overlooks_sigterm_is_ended():
    link = connection.Direct("a", ["sh", "-c", "trap '' TERM; echo deaf; exec sleep 600"], 5)
    connection.wait_for(link.fileno(), select.POLLIN, 30)

    link.close(0)

    with pytest.raises(HvdctrError, match="the connection was lost"):
        link.take()


def test_an_agent_whose_text_stops_arriving_ends(monkeypatch):
    monkeypatch.setattr(connection, "_BOOT_SECONDS", 1)
    with subprocess.Popen(connection.local_command(), stdin=subprocess.PIPE) as agent:
        agent.stdin.write(program()[:5000])
        agent.stdin.flush()

        assert agent.wait(60) == -signal.SIGALRM
