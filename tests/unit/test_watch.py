"""Orders of events that real hosts produce too rarely to test. The cluster tests have the usual ones."""

import io
import os
import threading
from types import SimpleNamespace

import pytest

from hvdctr.cluster.hosts import Host
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.transport.connection import Connection
from hvdctr.core.errors import HvdctrError
from hvdctr.launch.elastic.membership import Membership, Participant
from hvdctr.launch.monitor import hosts as watching
from hvdctr.launch.spec import Elastic
from hvdctr.remote.common.wire import Failure, Reply
from hvdctr.remote.job.liveness import Lost
from hvdctr.remote.job.ranks import Exit, State
from hvdctr.remote.job.runner import Stop
from hvdctr.remote.monitor.job import Monitor, Settings
from hvdctr.remote.monitor.printer import Printer
from tests.harness.cluster import eventually

LOST_C = Lost(2)
BROKEN = Failure("the connection was lost")


class Scripted(Connection):
    """An agent that says these things at once, and ends its part when it is told to."""

    def __init__(self, host, *messages):
        super().__init__(host, 20)
        self.told_to_end, self._messages, self._ready = False, list(messages), os.eventfd(1, os.EFD_NONBLOCK)

    def fileno(self):
        return self._ready

    def send(self, message, data=b""):
        if isinstance(message, Stop):
            self.told_to_end = True
            self.say(Reply(None))

    def fill(self):
        os.eventfd_write(self._ready, 1)
        os.eventfd_read(self._ready)

    def _take(self):
        return (self._messages.pop(0), b"") if self._messages else None

    def say(self, message):
        self._messages.append(message)
        os.eventfd_write(self._ready, 1)

    def hang_up(self):
        pass

    def close(self, patience=0):
        pass


def member_of(connection, index):
    worker = SimpleNamespace(connection=connection, label=connection.host, host=connection.host, patience=0)
    return Participant(worker, SimpleNamespace(index=index), 1)


def follow(connections, elastic, launching=(0,), **settings):
    """With so short a lease, a host that is never told to end fails the test instead of hanging it."""
    members = [member_of(each, index) for index, each in enumerate(connections)]
    membership = Membership(Elastic(), members, None, lambda *_: {}) if elastic else None
    printer = Printer({"stdout": io.BytesIO(), "stderr": io.BytesIO()})
    monitor = Monitor(Settings(len(members), elastic=elastic, launcher_recovers=elastic, **settings), printer, {})
    options = ConnectOptions(host_timeout=3, lease=3)
    if error := watching.Watch(members, launching, monitor, membership, options, threading.Event()).run(60):
        raise error


@pytest.fixture(autouse=True)
def short_gathering(monkeypatch):
    monkeypatch.setattr(watching, "_GATHER_SECONDS", 0.05)


@pytest.mark.parametrize("elastic", [False, True])
def test_a_job_that_succeeds_just_after_a_cut_is_ended_everywhere(elastic):
    hosts = [Scripted("a", LOST_C, Reply(0)), Scripted("b"), Scripted("c")]

    follow(hosts, elastic)

    assert hosts[1].told_to_end


def test_a_launcher_that_succeeds_first_leaves_the_others_to_finish():
    hosts = [Scripted("a", Reply(0)), Scripted("b")]
    threading.Timer(0.3, hosts[1].say, [Reply(0)]).start()

    follow(hosts, elastic=False, launching=(0, 1))

    assert not hosts[1].told_to_end


def test_a_launcher_that_fails_ends_the_others():
    hosts = [Scripted("a"), Scripted("b", Reply(3))]

    with pytest.raises(HvdctrError, match="exited with status 3") as raised:
        follow(hosts, elastic=False, launching=(0, 1))

    assert (hosts[0].told_to_end, raised.value.exit_status) == (True, 3)


def test_an_elastic_job_that_loses_its_primary_just_after_a_cut_says_so():
    hosts = [Scripted("a", LOST_C, BROKEN), Scripted("b"), Scripted("c")]

    with pytest.raises(HvdctrError, match="a: the connection was lost"):
        follow(hosts, elastic=True)

    assert hosts[1].told_to_end


def test_a_host_whose_connection_fails_just_after_a_cut_is_the_one_to_blame():
    hosts = [Scripted("a", Lost(1)), Scripted("b", BROKEN)]

    with pytest.raises(HvdctrError, match="b: the host was lost"):
        follow(hosts, elastic=False)


def test_a_lost_host_is_blamed_although_a_rank_has_failed_first(monkeypatch):
    monkeypatch.setattr(watching, "_GATHER_SECONDS", 60)
    hosts = [Scripted("a", Exit(rank=0, status=137, told=False, memory=False), Lost(1)), Scripted("b")]
    hosts[1].heard -= 3.5
    hosts[1].send = lambda *_: None

    with pytest.raises(HvdctrError, match="b: the host was lost"):
        follow(hosts, elastic=False)


def test_an_elastic_job_outlives_a_lost_host_and_a_cut_link_at_once(capsys):
    hosts = [Scripted("a", Lost(1), LOST_C), Scripted("b"), Scripted("c")]
    hosts[1].heard -= 3.5
    hosts[2].close = lambda _: hosts[0].say(Reply(0))

    follow(hosts, elastic=True)

    warnings = capsys.readouterr().err
    assert "b: the host was lost" in warnings
    assert "c: its link to a has been down" in warnings


def test_an_elastic_job_that_has_lost_a_rank_is_still_watched_for_stalls():
    failed = Exit(rank=0, status=1, told=False, memory=False)
    hosts = [Scripted("a", failed), Scripted("b", State(1, "stopped"))]

    with pytest.raises(HvdctrError, match="rank 1 on b got a stop signal"):
        follow(hosts, elastic=True, stall_timeout=1)


def test_a_host_that_leaves_the_list_and_returns_while_it_joins_is_admitted_once():
    joins, done, listed = [], threading.Event(), {"c": Host("c")}

    def join(host, index):
        joins.append(host.label)
        done.wait(10)
        return member_of(Scripted(host.label), index)

    membership = Membership(Elastic(), [member_of(Scripted("a"), 0)], join, lambda *_: {})
    for hosts in (listed, {}, listed):
        membership._adopt(hosts)
    done.set()

    eventually(membership.changes)
    assert joins == ["c"]
