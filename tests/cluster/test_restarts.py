"""Grace, restarts and spares on ssh hosts."""

import os
import signal
import time

import pytest

from tests.harness import jobs
from tests.harness.cluster import HOME, eventually
from tests.harness.images import DATA

SAVED = "begun\nafter 1 SIGTERM\n"
# Only rank 0 saves, and all load. On SIGTERM it would save something stale.
CHECKPOINTS = """\
echo "up $HVDCTR_ATTEMPT $(hostname) from $(cat ckpt/last 2>/dev/null)"
[ $HVDCTR_ATTEMPT = {last} ] && {{ [ $RANK != 0 ] || echo final >ckpt/last; exit; }}
[ $RANK != 0 ] || {{ mkdir -p ckpt; echo $HVDCTR_ATTEMPT >ckpt/last; trap 'touch ckpt/on-sigterm-$(hostname)' TERM; }}
sleep 600
"""


@pytest.fixture
def line(login, image, workers):
    login.write("work/job/saving.py", (DATA / "saving.py").read_text())
    return f"launch {workers(image)} --sync"


@pytest.fixture
def started(login, line):
    return lambda rest, *more: login.started("hvdctr", *f"{line} {rest}".split(), *more, cwd="work/job")


def up(job, ranks):
    lines = sorted(job.stdout.readline().strip() for _ in range(ranks))
    assert all("up" in each for each in lines), job.stderr.read()
    return [each[4:] for each in lines]


def kill_rank(host):
    eventually(lambda: host.running("sleep 600"))
    host.run(
        "kill", "-9", *(pid for pid, line in host.running("sleep 600").items() if "hvdctr" not in line), status=None
    )


@pytest.mark.parametrize("launcher", ["mpirun", "torch"])
def test_each_rank_has_the_whole_grace_and_what_it_saves_is_collected(cluster, login, started, launcher):
    with started(f"-H a:2,b --launcher {launcher} --collect saved-* --grace 30 python saving.py 4") as job:
        up(job, 3)
        os.kill(job.inner, signal.SIGUSR1)
        assert [job.stdout.readline()[4:] for _ in range(3)] == ["heard 10\n"] * 3

        os.kill(job.inner, signal.SIGTERM)

        shown = job.stdout.read()
        assert (job.wait(), shown.count("heard 15"), shown.count("saved")) == (143, 3, 3)
    assert [login.path(f"work/job/saved-{rank}").read_text() for rank in range(3)] == [SAVED] * 3
    eventually(lambda: not cluster.leftovers(), 15)


@pytest.mark.thorough
def test_ranks_have_their_grace_when_the_controller_dies(cluster, login, started):
    with started("-H a,b --grace 30 python saving.py 5") as job:
        up(job, 2)
        login.run("kill", "-9", *login.running("hvdctr launch"))

    login.hvdctr("collect", cwd="work/job")

    assert login.path("work/job/saved-0").read_text() == SAVED


@pytest.mark.parametrize("other", [None, "docker", "enroot"])
@pytest.mark.thorough(other=["docker", "enroot"])
def test_workers_are_used_again_and_all_get_the_checkpoint(cluster, login, image, workers, started, other):
    script = CHECKPOINTS.format(last=4)
    with started(f"-H a,b {workers(image, other) if other else ''} --max-restarts 3 sh -c", script) as job:
        assert up(job, 2) == ["up 1 a from", "up 1 b from"]
        worker = cluster["a"].running("worker.json")
        kill_rank(cluster["b"])
        assert up(job, 2) == ["up 2 a from 1", "up 2 b from 1"]
        assert cluster["a"].running("worker.json") == worker

        eventually(lambda: cluster["a"].running("sleep 600"))
        login.write("work/job/saving.py", "edited while the job runs")
        cluster["a"].hvdctr("stop-worker --all")  # the host is well, and has the only copy of the checkpoint
        assert up(job, 2) == ["up 3 a from 2", "up 3 b from 2"]
        copies = cluster["a"].path(".local/share/hvdctr/results").glob("*/work/saving.py")
        assert {each.read_text() for each in copies} == {(DATA / "saving.py").read_text()}

        eventually(lambda: cluster["a"].running("sleep 600"))
        kill_rank(cluster["b"])
        assert up(job, 2) == ["up 4 a from 3", "up 4 b from 3"]
        assert job.wait(60) == 0, job.stderr.read()
    assert sorted(each.name for each in login.path("work/job/ckpt").glob("last*")) == ["last"]
    assert login.path("work/job/ckpt/last").read_text() == "final\n"
    eventually(lambda: not cluster.leftovers(), 15)


def test_a_spare_goes_on_from_the_lost_hosts_checkpoint_and_that_host_stays_out(cluster, login, started):
    line = "-H a,b --spare c --name long --max-restarts 2 --host-timeout 5 --collect ckpt --collect-every 1 sh -c"
    with started(line, CHECKPOINTS.format(last=3)) as job:
        up(job, 2)
        eventually(login.path("work/job/ckpt/last").exists)
        with cluster["a"].unplugged():
            (there,) = cluster["a"].path(".local/share/hvdctr/results").glob("*/work/ckpt")
            (there / "stale").write_text("written after the cut")
            assert up(job, 2) == ["up 2 c from 1", "up 2 b from 1"]
            eventually(lambda: not cluster["a"].running("sleep 600"))
        eventually(lambda: login.path("work/job/ckpt/last").read_text() == "2\n")
        time.sleep(2)  # for the rounds that would take the returned host's files

        kill_rank(cluster["b"])

        assert up(job, 2) == ["up 3 c from 2", "up 3 b from 2"]
        said = job.stderr.read()
    assert (job.returncode, "c takes the place of a" in said) == (0, True), said
    assert sorted(os.listdir(login.path("work/job/ckpt"))) == ["last", "on-sigterm-c"]
    assert sorted(os.listdir(there)) == ["last", "stale"]
    first = jobs.described(login, "long")["attempts"][0]
    assert (first["hosts"], first["cause"][:20], first["lost_seconds"] >= 5) == (
        ["a", "b"],
        "a: the host was lost",
        True,
    )
    login.hvdctr("collect long")
    assert login.path("work/job/ckpt/last").read_text() == "final\n"


def test_a_spare_takes_over_from_a_stopped_worker_with_its_newest_checkpoint(cluster, started):
    with started("-H a,b --spare c --max-restarts 1 --collect-every 0 sh -c", CHECKPOINTS.format(last=2)) as job:
        up(job, 2)
        eventually(lambda: cluster["a"].running("sleep 600"))

        cluster["a"].hvdctr("stop-worker --all")

        assert up(job, 2) == ["up 2 c from 1", "up 2 b from 1"]
        said = job.stderr.read()
    assert (job.returncode, said.count("the worker has ended")) == (0, 1), said


@pytest.mark.thorough
def test_without_a_spare_a_lost_host_is_waited_for(cluster, started):
    with started("-H a,b --max-restarts 1 --host-timeout 4 --collect-every 0 sh -c", CHECKPOINTS.format(last=2)) as job:
        up(job, 2)
        eventually(lambda: cluster["a"].running("sleep 600"))
        with cluster["a"].unplugged():
            assert any("the restart waits" in each for each in job.stderr)

        assert (up(job, 2), job.wait(60)) == (["up 2 a from 1", "up 2 b from 1"], 0)


def test_a_host_that_alone_fails_twice_is_replaced(login, line):
    script = "[ $(hostname) != b ] || exit 9; [ $HVDCTR_ATTEMPT = 3 ] || exec sleep 600; hostname"

    done = login.hvdctr(f"{line} -H a,b --spare nowhere.invalid,c --max-restarts 5 sh -c", script, cwd="work/job")

    assert sorted(done.stdout.splitlines()) == ["[0] a", "[1] c"]
    assert "nowhere.invalid cannot be a spare" in done.stderr


def test_running_workers_restart_too(cluster, login, start):
    start("-H a,b")

    done = login.hvdctr("launch -H a,b --max-restarts 1 sh -c", "[ $HVDCTR_ATTEMPT = 2 ] && hostname", cwd="work")

    assert sorted(done.stdout.splitlines()) == ["[0] a", "[1] b"]


@pytest.mark.parametrize("flags", ["--launcher horovodrun", "--gloo", "--min-np 2"])
@pytest.mark.thorough
@pytest.mark.tensorflow
def test_under_horovodrun(login, started, flags):
    script = "[ $HVDCTR_ATTEMPT = 2 ] && exec python saving.py 3"
    with started(f"-H a,b {flags} --elastic-timeout 2 --max-restarts 1 sh -c", script) as job:
        assert up(job, 2) == ["up 2"] * 2
        os.kill(job.inner, signal.SIGINT)
        assert job.wait(60) == 130
    assert [login.path(f"work/job/saved-{rank}").read_text() for rank in range(2)] == [SAVED] * 2


def test_a_detached_job_restarts_after_the_login_that_started_it_has_gone(cluster, login, line):
    """With the login go its ssh-agent, and the ssh connection that others share."""
    login.write("work/config", "ControlMaster auto\nControlPath /tmp/shared-%h\n")
    with login.started("ssh", "-F", "work/config", "a", "echo; while echo; do sleep 0.2; done") as master:
        master.stdout.readline()
        rest = "-H a,b --ssh-config ../config --name long --detach --max-restarts 1 sh -c"
        login.hvdctr(f"{line} {rest}", CHECKPOINTS.format(last=2), cwd="work/job")
    with login.changed(f"mv {HOME}/.ssh/id_ed25519 {HOME}/key", f"mv {HOME}/key {HOME}/.ssh/id_ed25519"):
        eventually(lambda: cluster["a"].running("sleep 600"))
        kill_rank(cluster["b"])

        assert "up 2 b from 1" in login.hvdctr("logs -f long").stdout
    job = jobs.described(login, "long")
    assert (job["status"], job["attempts"][0]["cause"]) == ("succeeded", "b: rank 1 was killed by SIGKILL")
