"""Which files each host has when a job is started again. The hosts are agents on this machine."""

import io
import os
import time
import zipfile
from pathlib import Path

import pytest

from hvdctr.cluster.fleet import Fleet
from hvdctr.cluster.hosts import LOCAL
from hvdctr.cluster.results.records import HostResults, JobResults
from hvdctr.cluster.results.resuming import Receiver
from hvdctr.cluster.results.tracking import Tracker
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.remote.host import results


class Job:
    """The test plays its ranks."""

    def __init__(self, fleet, here):
        self.here, self._fleet, self._agents, self._last = here, fleet, {}, ""
        self._tracker = Tracker(JobResults("job", ["true"], str(here), collect=["."]), ConnectOptions(), 0)

    def _on(self, host):
        if host not in self._agents:
            agent = self._fleet.to_host(LOCAL)
            self._agents[host] = agent, agent.call(results.create, "job")
            Path(self._agents[host][1].path, "work").mkdir()
        return self._agents[host]

    def path(self, host, name):
        return Path(self._on(host)[1].path, "work", name)

    def write(self, host, name, content, age=0):
        self.path(host, name).write_bytes(content)
        os.utime(self.path(host, name), (time.time() - age,) * 2)

    def run_on(self, hosts, lost=""):
        """Returns the files that each host has."""
        for host in lost:
            self._tracker.lose(HostResults(host, *self._on(host)[1]))
        before = {at: self._on(host)[1].path for at, host in enumerate(self._last)}
        receivers = [Receiver(*self._on(host), ["work"], before.get(at)) for at, host in enumerate(hosts)]
        self._tracker.hand_over(receivers, time.time())
        self._tracker.begin([each.place.path for each in receivers])
        for host in hosts:
            self._tracker.add(HostResults(host, *self._on(host)[1]), lambda host=host: self._on(host)[0])
        self._last = hosts
        return [{each.name: each.read_bytes() for each in self.path(host, "").iterdir()} for host in hosts]


@pytest.fixture
def job(tmp_path):
    (tmp_path / "here").mkdir()
    with Fleet(ConnectOptions()) as fleet:
        made = Job(fleet, tmp_path / "here")
        made.run_on("ab")
        yield made


def zipped(name):
    with zipfile.ZipFile(made := io.BytesIO(), "w") as archive:
        archive.writestr(name, bytes(100_000))
    return made.getvalue()


def test_each_spare_gets_and_keeps_the_shard_of_the_host_that_it_replaces(job):
    for host in "ab":
        job.write(host, "shard", host.encode())
    shards = [{"shard": b"a"}, {"shard": b"b"}]

    assert [job.run_on("ab"), job.run_on("cd", lost="ab"), job.run_on("cd"), job.run_on("ce")] == [shards] * 4


def test_what_the_job_has_rotated_away_is_not_sent(job):
    job.write("a", "step-1", b"1")
    job.run_on("ab")
    job.path("a", "step-1").rename(job.path("a", "step-2"))

    assert job.run_on("ac")[1] == {"step-2": b"1"}


def test_the_user_may_move_a_collected_checkpoint_or_change_its_mode(job):
    job.write("a", "last", b"1")
    job.run_on("ab")
    (job.here / "last").rename(job.here / "mine")
    assert job.run_on("ac") == [{"last": b"1"}] * 2

    (job.here / "last").chmod(0o400)
    assert job.run_on("dc", lost="a") == [{"last": b"1"}] * 2


@pytest.mark.parametrize("whole", [zipped("first"), bytes(100_000)], ids=["zip", "plain"])
def test_a_file_that_was_cut_off_gives_way_to_the_last_whole_one(job, whole):
    job.write("a", "model", whole)
    job.run_on("ab")

    for size in (50_000, 40_000):
        job.write("a", "model", whole[:size], age=60 * whole.startswith(b"PK"))
        job.write("a", "next", zipped("next")[:size])
        assert job.run_on("ab") == [{"model": whole}] * 2

    assert whole.startswith(b"PK") or (job.here / "model.torn").read_bytes() == whole[:50_000]


@pytest.mark.parametrize(("size", "age"), [(95_000, 0), (50_000, 3600)])
def test_a_whole_file_may_shrink(job, size, age):
    job.write("a", "model", bytes(100_000))
    job.run_on("ab")
    job.write("a", "model", bytes(size), age)

    assert job.run_on("ab") == [{"model": bytes(size)}] * 2
