"""`launch --image`: one command from an image to a job, and nothing left afterwards."""

import os
import shlex
import signal

import pytest

from tests.cluster.conftest import assert_allreduce, need_runtime
from tests.harness import needs
from tests.harness.cluster import SUBNET, UID, eventually
from tests.harness.command import refused


@pytest.fixture
def launch(cluster, login, image):
    def launch(line, *more, runtime="bwrap", cwd="work", **options):
        line = f"launch --image {image} --runtime {need_runtime(cluster, runtime)} {line}"
        return login.hvdctr(line, *more, cwd=cwd, **options)

    return launch


def leftovers(cluster):
    return cluster.leftovers() + [name for name in "abc" if cluster[name].path(".config/hvdctr").exists()]


@pytest.mark.fault(9, 10, 17)
@pytest.mark.thorough(runtime=["docker", "bwrap"])
def test_one_command_with_an_existing_mpirun_line(cluster, login, launch, runtime):
    login.write("work/hosts", "# ours\r\na slots=2\r\n\r\nb slots=1\r\nc slots=1\r\n")
    line = (
        "-np 4 -hostfile hosts -bind-to none -map-by slot -x NCCL_DEBUG=INFO -x PATH -mca pml ob1 -mca btl ^openib "
        "-mca btl_tcp_if_exclude lo,docker0 -x NCCL_SOCKET_IFNAME=ens3 -mca plm_rsh_no_tree_spawn 1"
    )

    done = launch(f"{line} python mpi_allreduce.py", runtime=runtime)

    assert_allreduce(done, UID, "aabc")
    assert leftovers(cluster) == []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.fault(29)
@pytest.mark.thorough(runtime=["docker"])
def test_nothing_is_left_however_it_ends(cluster, login, image, runtime, ending):
    line = f"hvdctr launch --image {image} --runtime {runtime} -H a,b,c sh -c"
    with login.started(*line.split(), "trap '' TERM; setsid -f sleep 601; echo up; sleep 600", cwd="work") as job:
        assert ["up" in job.stdout.readline() for _ in "abc"] == [True] * 3

        os.kill(job.inner, ending)

        assert job.wait(30) == (130 if ending == signal.SIGINT else -ending)
    eventually(lambda: not leftovers(cluster), 15)


def test_a_host_that_fails_leaves_nothing_on_the_others(cluster, launch):
    refused(launch("-H a,b,nowhere true", status=1), "nowhere: ssh does not know this name")

    assert leftovers(cluster) == []


def test_an_agent_that_is_killed_before_any_rank_leaves_nothing(cluster, launch):
    agents = "$(grep -l 'hvdctr-agen[t]' /proc/*/cmdline | cut -d/ -f3)"  # those of that test host
    killer = f"#!/bin/sh\ncase $* in *enter) kill -9 {agents}; exec sleep 600 ;; esac\n"

    with cluster["b"].having("bwrap", killer):
        refused(launch("-H a,b true", status=1), "b: the connection was lost")

    assert leftovers(cluster) == []


@pytest.mark.fault(8)
def test_jobs_share_hosts(cluster, login, image):
    line = f"hvdctr launch --image {image} --runtime {need_runtime(cluster, 'bwrap')} -H a,b"
    meet = (
        "touch $0.up; timeout 60 sh -c 'until ls one.up two.up three.up; do sleep 0.1; done' >/dev/null 2>&1 && echo $0"
    )
    jobs = " & ".join(
        f"{line} --port-range 20000-20019 sh -c {shlex.quote(meet)} {name}" for name in ("one", "two", "three")
    )

    done = login.run("sh", "-c", f"{jobs} & wait", cwd="work")

    assert sorted(line[4:] for line in done.stdout.splitlines()) == ["one", "one", "three", "three", "two", "two"]


def test_sync_sends_the_code_and_collect_brings_the_results(cluster, login, launch):
    needs.program("git")
    script = "#!/bin/sh\nls -A | xargs; mkdir -p out/deep; hostname >out/deep/$(hostname)\n"
    login.write("work/mine/run it", script, mode=0o755)
    for name, text in ((".gitignore", "*.big\nout\n"), ("data.big", "ignored"), ("empty", "")):
        login.write(f"work/mine/{name}", text)
    login.run("git", "init", "-q", cwd="work/mine")

    done = launch("-H a,b --sync --collect out --collect missing './run it'", cwd="work/mine")

    assert ".gitignore empty run it" in done.stdout
    assert [login.path(f"work/mine/out/deep/{name}").read_text() for name in "ab"] == ["a\n", "b\n"]
    assert "warning: no host has missing to collect" in done.stderr
    assert not cluster["a"].path("work/mine").exists()
    assert leftovers(cluster) == []


def test_a_failed_jobs_results_are_collected_too(login, launch):
    launch("-H a --collect last sh -c", "echo saved >last; exit 3", status=3)

    assert login.path("work/last").read_text() == "saved\n"


def test_results_are_collected_after_ctrl_c(cluster, login, image):
    line = f"hvdctr launch --image {image} --runtime {need_runtime(cluster, 'bwrap')} -H a --collect last sh -c"
    with login.started(*line.split(), "echo saved >last; echo up; sleep 600", cwd="work") as job:
        assert "up" in job.stdout.readline()

        os.kill(job.inner, signal.SIGINT)

        assert job.wait(30) == 130
    assert login.path("work/last").read_text() == "saved\n"


def test_collect_keeps_each_hosts_version(login, launch):
    launch("-H a,b --collect out sh -c", "mkdir out; hostname >out/who; echo same >out/both; touch out/$(hostname)")

    files = {path.name: path.read_text() for path in login.path("work/out").iterdir()}
    assert files == {"who": "a\n", "who.b": "b\n", "both": "same\n", "a": "", "b": ""}


def test_a_job_file_in_a_slurm_allocation(cluster, login, image):
    settings = f"image: {image}\nruntime: {need_runtime(cluster, 'bwrap')}\nmap-by: node\noutput-filename: logs\n"
    login.write(
        "work/job.yaml", settings + "cycle-time-ms: 2\ncommand: [sh, -c, 'echo $(hostname) $HOROVOD_CYCLE_TIME']\n"
    )
    allocation = {"SLURM_JOB_NODELIST": "a,b", "SLURM_NTASKS": "4", "SLURM_TASKS_PER_NODE": "2(x2)"}

    done = login.hvdctr("launch --job-file job.yaml", cwd="work", env=allocation)

    assert sorted(done.stdout.splitlines()) == ["[0] a 2", "[1] b 2", "[2] a 2", "[3] b 2"]
    assert login.path("work/logs/rank.3/stdout").read_text() == "b 2\n"


@pytest.mark.fault(11)
def test_a_port_range_passes_a_firewall(launch, firewall):
    firewall("22, 20000-20019")

    assert_allreduce(launch("-H a:2,b:2 --port-range 20000-20019 python mpi_allreduce.py"), UID)


def test_the_launcher_makes_one_connection_to_each_host(cluster, login, launch):
    def logins():
        return [(cluster[name].folder / "sshd.log").read_text().count("Accepted publickey") for name in "ab"]

    before = logins()
    only_ssh = f"ip saddr {login.address} tcp dport != 22 drop"
    with cluster["a"].filtering(only_ssh), cluster["b"].filtering(only_ssh):
        launch("-H a,b --collect out touch out")

    assert logins() == [count + 1 for count in before]


@pytest.mark.fault(29)
def test_a_worker_that_is_stopped_under_its_job(cluster, login, image):
    line = f"hvdctr launch --image {image} --runtime {need_runtime(cluster, 'bwrap')} -H a,b --collect last sh -c"
    with login.started(*line.split(), "hostname >last; echo up; sleep 600", cwd="work") as job:
        assert ["up" in job.stdout.readline() for _ in "ab"] == [True, True]

        login.hvdctr("stop-worker -H b --all")

        assert job.wait(30) == 1
        assert "error: b: the worker has ended" in job.stderr.read()
    assert login.path("work/last.b").read_text() == "b\n"
    assert leftovers(cluster) == []


def test_an_image_without_python(cluster, login, bare_image):
    done = login.hvdctr(f"launch --image {bare_image} --runtime {need_runtime(cluster, 'bwrap')} -H a true", status=1)

    refused(done, "a: the image has no Python 3.6 or later")
    assert leftovers(cluster) == []


def test_naming_the_network(cluster, launch):
    names = f"{cluster['a'].interface},{cluster['b'].interface}"

    for wanted in (names, f"{SUBNET}.0/24"):
        assert f"on {cluster['b'].interface}" in launch(f"-H a,b --network-interfaces {wanted} --verbose true").stderr
    refused(
        launch(f"-H a,b --network-interface {cluster['a'].interface} true", status=1), "b: it has no interface that is"
    )
    refused(launch("-H a,b --network-interfaces docker0 true", status=1), "no network in common")
