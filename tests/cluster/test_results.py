"""What a job wrote survives every ending, on hosts that have their own homes."""

import contextlib
import json
import os
import re
import shlex
import signal
import sys

import pytest

from tests.cluster.conftest import RESULTS, need_runtime
from tests.harness import jobs, needs
from tests.harness.cluster import HOME, UID, eventually, find
from tests.harness.command import refused

HERE = "work/mine"
SAVE = "mkdir -p ckpt; echo saved >ckpt/last"
IDLE = "echo up; sleep 600"


class User:
    """Someone on the login host, in a folder that no node has."""

    def __init__(self, cluster, image):
        self.cluster, self.login = cluster, cluster["login"]
        self.line = f"launch --image {image} --runtime {need_runtime(cluster, 'bwrap')}"
        self.write("train.py", "")

    def write(self, name, text):
        self.login.write(f"{HERE}/{name}", text)

    def hvdctr(self, line, *more, **options):
        return self.login.hvdctr(line, *more, cwd=HERE, **options)

    def launch(self, line, script, **options):
        return self.hvdctr(f"{self.line} {line} sh -c", script, **options)

    @contextlib.contextmanager
    def running(self, line, script, ranks=1):
        with self.login.started("hvdctr", *shlex.split(f"{self.line} {line} sh -c"), script, cwd=HERE) as job:
            assert all("up" in job.stdout.readline() for _ in range(ranks)), job.stderr.read()
            yield job

    def files(self):
        root = self.login.path(HERE)
        found = {str(each.relative_to(root)): each for each in root.rglob("*") if each.is_file()}
        texts = {}
        for name in (each for each in found if not each.startswith((".git", "train.py"))):
            with contextlib.suppress(FileNotFoundError):  # it was still arriving, and has been moved into place
                texts[name] = found[name].read_text()
        return texts

    def listed(self):
        return json.loads(self.hvdctr("list --json").stdout)["jobs"]

    def kill_controller(self):
        self.login.run("kill", "-9", *self.login.running("hvdctr launch"))

    def assert_hosts_are_clean(self):
        eventually(lambda: not [each for name in "abc" for each in self.cluster[name].leftovers()], 15)
        assert [job for job in self.listed() if job["results"]] == []


@pytest.fixture
def user(cluster, image):
    return User(cluster, image)


def slow_link(host):
    """While this lasts, a host sends 1 MB a second."""
    return host.changed(
        f"tc qdisc add dev {host.interface} root tbf rate 8mbit burst 32kb latency 100ms",
        f"tc qdisc del dev {host.interface} root",
    )


@pytest.mark.thorough(runtime=["enroot"])
def test_what_was_not_collected_is_kept_and_named_last(cluster, user, runtime):
    script = f"{SAVE}; echo 1,2 >~/results.csv; mkdir -p __pycache__ ~/.cache/x; touch __pycache__/a ~/.cache/x/y"

    done = user.launch(f"--runtime {runtime} -H b --sync", script)

    *_, kept, how = done.stderr.splitlines()
    folder = re.fullmatch(r"b: kept 2 files \(10 B\) in (\S+)/home and \S+/work: ckpt/last, ~/results.csv", kept)[1]
    assert folder.startswith(f"{HOME}/{RESULTS}/")
    assert cluster["b"].run("find", "work", "home", "-not", "-type", "d", cwd=folder).stdout.split() == [
        "work/ckpt/last",
        "home/results.csv",
    ]
    (job,) = user.listed()
    assert (job["status"], job["results"]) == ("succeeded", [{"host": "b", "path": folder, "files": 2, "bytes": 10}])
    assert "10 B waiting" in user.hvdctr("list").stdout
    assert kept in user.hvdctr(f"get {job['name']}").stdout

    for _ in range(2):
        user.hvdctr(how.removeprefix("fetch them with: hvdctr "))

    assert user.files() == {"ckpt/last": "saved\n", "container-home/results.csv": "1,2\n"}
    assert user.listed() == []
    user.assert_hosts_are_clean()


def test_a_pattern_is_collected_and_a_typo_loses_nothing(user):
    done = user.launch("-H a --sync --collect ckpts --collect 'epoch-*.h5'", f"{SAVE}; echo 1 >epoch-1.h5")

    assert "warning: no host has ckpts to collect" in done.stderr
    assert user.files() == {"epoch-1.h5": "1\n"}
    refused(user.hvdctr("collect --path ckpts", status=1), "no host has ckpts")
    user.hvdctr("collect --path '**/last'")
    assert user.files() == {"epoch-1.h5": "1\n", "ckpt/last": "saved\n"}
    user.assert_hosts_are_clean()


def test_after_ctrl_c_while_collecting_the_rest_is_fetched_later(cluster, user):
    with slow_link(cluster["a"]), user.running("-H a --sync --collect big", "seq 3000000 >big; echo up") as job:
        eventually(lambda: any(each.stat().st_size > 3e6 for each in user.login.path(HERE).glob(".hvdctr-*/*/big")))

        os.kill(job.inner, signal.SIGINT)

        assert job.wait(30) == 130
        assert "a: kept 1 file (23 MB)" in job.stderr.read()
    assert "big" not in user.files()
    before = cluster["a"].bytes_sent()
    user.hvdctr("collect")
    assert user.files() == {"big": "".join(f"{each}\n" for each in range(1, 3000001))}
    assert cluster["a"].bytes_sent() - before < 22e6


def test_a_second_ctrl_c_loses_nothing(user):
    with user.running("-H a --sync --collect ckpt", f"trap '' TERM; {SAVE}; {IDLE}") as job:
        while job.poll() is None:
            os.kill(job.inner, signal.SIGINT)
            with contextlib.suppress(Exception):
                job.wait(0.2)

    user.hvdctr("collect")

    assert user.files() == {"ckpt/last": "saved\n"}
    user.assert_hosts_are_clean()


def test_a_full_disk_or_an_unreadable_file_does_not_stop_the_rest(cluster, user):
    script = "cd out; head -c 2000000 /dev/zero >big; echo secret >closed; chmod 0 closed; echo fine >small"
    with user.login.small_disk(f"{HOME}/{HERE}/out", "1m"):
        done = user.launch("-H a --sync --collect out", script, status=1)

        refused(done, f"could not collect out/big: No space left on device, in {HOME}/{HERE}\n", "--to FOLDER")
        assert "could not collect out/closed: Permission denied, on the host" in done.stderr
        assert done.stderr.splitlines()[-1].startswith("fetch them with: hvdctr collect")
        assert user.files() == {"out/small": "fine\n"}
    cluster["a"].run("sh", "-c", f"chmod 600 {RESULTS}/*/work/out/closed")

    user.hvdctr("collect --to elsewhere")

    assert user.files() == {"elsewhere/out/big": "\0" * 2000000, "elsewhere/out/closed": "secret\n"}
    user.assert_hosts_are_clean()


def test_a_dropped_connection_does_not_stop_the_other_hosts(cluster, user):
    script = "mkdir out; [ $(hostname) = b ] || head -c 9000000 /dev/zero >out/a; hostname >>out/$(hostname); echo up"
    with slow_link(cluster["a"]), user.running("-H a,b --sync --collect out", script, ranks=2) as job:
        eventually(lambda: list(user.login.path(HERE).glob(".hvdctr-*/*/out/a")))

        user.login.run("kill", *user.login.running("-- a exec"))

        assert job.wait(30) == 1
        assert "error: a: could not collect its results: the connection was lost" in job.stderr.read()
    assert user.files()["out/b"] == "b\n"
    user.hvdctr("collect")
    assert user.files() == {"out/a": "\0" * 9000000 + "a\n", "out/b": "b\n"}
    user.assert_hosts_are_clean()


@pytest.mark.parametrize("ending", ["killed", "lease", "reboot"])
def test_a_detached_job_that_is_lost(cluster, user, ending):
    a = cluster["a"]
    user.launch("-H a --sync --name mine --detach --lease 5 --host-timeout 4", f"{SAVE}; echo weight= >~/log; {IDLE}")
    eventually(lambda: "up" in user.hvdctr("logs mine").stdout)

    if ending == "killed":
        user.kill_controller()
    elif ending == "lease":
        with user.login.unplugged():
            eventually(lambda: not a.running("hvdctr", "sleep") and not user.login.running("hvdctr"), 60)
    else:
        a.run("kill", "-STOP", *a.running("hvdctr", "reaper.py"))
        a.run("sh", "-c", f"kill -9 -1; rm -rf /tmp/hvdctr-{UID} /dev/shm/*", status=None)
        a.run("sh", "-c", f"rm -rf /tmp/hvdctr-{UID} /dev/shm/*")

    eventually(lambda: jobs.described(user.login, "mine")["results"])
    assert "maybe waiting" in user.hvdctr("list").stdout
    user.hvdctr("collect mine")
    assert user.files() == {"ckpt/last": "saved\n", "container-home/log": "weight=\n"}
    user.assert_hosts_are_clean()


def test_an_unnamed_job_whose_controller_is_killed(user):
    with user.running("-H a --sync", f"{SAVE}; {IDLE}"):
        user.kill_controller()

    assert [job["status"] for job in user.listed()] == ["lost"]
    user.hvdctr("collect")
    assert user.files() == {"ckpt/last": "saved\n"}
    user.assert_hosts_are_clean()


def test_a_bug_in_the_controller_is_an_ending_like_any_other(user):
    crash = "from hvdctr.remote.monitor.job import Monitor; Monitor.conclude = None; import hvdctr.__main__"
    line = shlex.split(f"{user.line} -H a --sync --collect ckpt sh -c")

    done = user.login.run(sys.executable, "-c", crash, *line, f"{SAVE}; touch more", cwd=HERE, status=1)

    assert ("TypeError" in done.stderr, "a: kept 1 file" in done.stderr) == (True, True)
    assert user.files() == {"ckpt/last": "saved\n"}


def test_only_what_a_host_changed_comes_back(user):
    user.write("out/shard0", "old")
    user.write("out/shard1", "old")

    user.launch("-H a,b --sync --collect out", "hostname >out/shard$OMPI_COMM_WORLD_RANK")

    assert user.files() == {"out/shard0": "a\n", "out/shard1": "b\n"}
    user.assert_hosts_are_clean()


def test_a_rerun_resumes_from_a_checkpoint_that_git_ignores(user):
    needs.program("git")
    user.write(".gitignore", "out\n")
    user.write("out/ckpt", "100\n")
    user.login.run("git", "init", "-q", cwd=HERE)
    step = "mkdir -p out; touch out/ckpt; echo $(( $(cat out/ckpt) + 1 )) >out/ckpt"

    user.launch("-H a --sync --collect out", step)
    assert user.files() == {"out/ckpt": "101\n"}

    user.launch("-H a --sync", step)
    assert "does not get the results that job-" in user.launch("-H a --sync", "true").stderr
    assert "out/ckpt differs from the one that is here, and was saved as out/ckpt.a" in user.hvdctr("collect").stderr
    assert user.files() == {"out/ckpt": "101\n", "out/ckpt.a": "1\n"}


def test_the_controllers_machine_is_a_host_like_any_other(user):
    for name in ("theirs", "ours", "both"):
        user.write(f"out/{name}", "old")
    script = "hostname >out/both; if [ $(hostname) = a ]; then hostname >out/theirs; else hostname >out/ours; fi"

    user.launch("-H a,login --sync --collect out", script)

    assert user.files() == {"out/theirs": "a\n", "out/ours": "login\n", "out/both": "login\n", "out/both.a": "a\n"}


def test_a_hosts_old_folder_is_neither_run_nor_changed(cluster, user):
    user.write("run.sh", "echo new; cat data/set; echo 1 >made")
    cluster["a"].write(f"{HERE}/run.sh", "echo old")
    cluster["a"].write(f"{HERE}/data/set", "data")

    done = user.launch("-H a --sync --mount data --collect .", ". ./run.sh")

    assert (done.stdout, "a has another folder at" in done.stderr) == ("[0] new\n[0] data\n", True)
    assert "warning: --collect does not look into the mount data" in done.stderr
    assert sorted(each.name for each in cluster["a"].path(HERE).iterdir()) == ["data", "run.sh"]
    user.assert_hosts_are_clean()


def test_a_shared_folder_is_not_copied(cluster, user):
    user.login.run("mkdir", "/home/shared/both")

    done = user.login.hvdctr(f"{user.line} -H a --sync --collect made touch made", cwd="/home/shared/both")

    assert (done.stderr.count("copying"), os.listdir(cluster.shared / "both")) == (0, ["made"])
    assert (cluster.leftovers(), list(user.login.path(".local/state/hvdctr/results").iterdir())) == ([], [])


def test_a_host_that_dies_takes_only_the_last_interval(cluster, user):
    script = f"{SAVE}; exec 3>ckpt/next; echo half >&3; {IDLE}"
    with user.running("-H a --sync --collect ckpt --collect-every 1", script) as job:
        eventually(lambda: "ckpt/last" in user.files() and "half\n" in user.files().values())
        assert "the job is still using them: ckpt/next" in user.hvdctr("collect").stderr

        cluster["a"].run("kill", "-9", "-1", status=None)

        assert job.wait(60) == 1
        said = job.stderr.read()
    staged = re.search(r"a: its unfinished files, as last seen, are in (\S+)", said)[1]
    assert "ckpt/next" not in user.files()
    assert (user.files()["ckpt/last"], user.files()[f"{staged}/ckpt/next"]) == ("saved\n", "half\n")
    cluster["a"].run("sh", "-c", "rm -rf /dev/shm/*")


def test_delete_and_prune_keep_results_unless_forced(cluster, user):
    env = {"HVDCTR_HOME": f"{HOME}/work/own"}  # so that the other tests' staged image is not pruned
    for name in ("one", "two"):
        user.launch(f"-H a --sync --name {name}", SAVE, env=env)

    refused(user.hvdctr("delete one", status=1, env=env), "1 file (6 B) on a", "hvdctr collect one", "--force")
    refused(user.hvdctr("collect", status=2, env=env), "several jobs have results", "one: 1 file", "two: 1 file")
    assert user.hvdctr("images prune -H a", env=env).stdout.count("a: kept the results in") == 2

    assert "one: dropped 1 file (6 B) on a" in user.hvdctr("delete one --force", env=env).stderr
    assert user.hvdctr("images prune -H a --force", env=env).stdout.count("a: removed the results in") == 1
    assert user.hvdctr("delete two", env=env).stdout == "deleted two\n"
    assert list(cluster["a"].path("work/own/data/results").iterdir()) == []


def test_what_a_job_writes_into_its_clone_is_kept(user):
    jobs.repository(user.login, "work/models")

    user.launch("-H a --sync-source ../models", "echo 1 >code/models/weights")
    user.hvdctr("collect")

    assert user.files() == {"code/models/weights": "1\n"}
    user.assert_hosts_are_clean()


def test_the_home_of_a_stopped_worker_is_kept(user, start):
    start("-H a")
    user.hvdctr("launch -H a sh -c", "echo 1,2 >~/results.csv; mkdir ~/.cache; touch ~/.cache/x")

    assert "~/results.csv\nfetch them with: hvdctr collect worker-" in user.hvdctr("stop-worker -H a").stderr

    user.hvdctr("collect")
    assert user.files() == {"container-home/results.csv": "1,2\n"}
    user.assert_hosts_are_clean()


@pytest.mark.thorough
def test_a_home_that_docker_cannot_mount(cluster, user):
    """As on NFS with root_squash: the daemon does not see what the user does."""
    need_runtime(cluster, "docker")
    a, python = cluster["a"], (cluster["a"].folder / "bin/python3").readlink()
    a.run("mkdir", "-p", RESULTS, "work/aside")
    with_mount = f'mount --bind {HOME}/work/aside {HOME}/{RESULTS} && exec setpriv --ambient-caps=-all {python} "$@"'
    with a.having("python3", f'#!/bin/sh\nexec unshare -cm --keep-caps sh -c {shlex.quote(with_mount)} sh "$@"\n'):
        done = user.launch("--runtime docker -H a --workdir /", "echo 1,2 >~/results.csv")

    assert "warning: a: docker cannot mount" in done.stderr
    assert [each.read_text() for each in a.path("work/aside").glob("*/home/results.csv")] == ["1,2\n"]


def test_a_host_whose_sshd_has_another_port(cluster, user):
    user.write("hosts", "a slots=1 port=2222")
    a, sshd = cluster["a"], f"{find('sshd')} -De -f /run/host/sshd_config -p 2222"
    with a.started(*sshd.split(), root=True) as daemon, a.filtering("tcp dport 22 reject with tcp reset"):
        assert "Server listening" in daemon.stderr.readline()

        user.launch("--hostfile hosts --sync", SAVE)
        user.hvdctr("collect")

    assert user.files()["ckpt/last"] == "saved\n"
