"""Faults while a job runs: what is explained, and what must not end it."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.harness.cluster import UID, eventually
from tests.harness.command import beyond_staging
from tests.harness.images import DATA
from tests.harness.needs import CACHE

IDLE = "echo up; sleep 600"
COUNT = "for n in $(seq 140); do seq 500; sleep 0.1; done"


@pytest.fixture
def line(cluster, image, workers):
    for host in cluster.hosts.values():
        host.run("cp", DATA / "trouble.py", "work")
    return f"launch {workers(image)} -x TF_CPP_MIN_LOG_LEVEL=2"


@pytest.fixture
def launch(login, line):
    return lambda rest, *more, **options: login.hvdctr(f"{line} {rest}", *more, cwd="work", **options)


@pytest.fixture
def started(login, line):
    return lambda rest, script: login.started("hvdctr", *f"{line} {rest} sh -c".split(), script, cwd="work")


def verdict(said):
    """The last lines of a failed job's output: one error, and its fix."""
    assert said.count("\nerror: ") + said.startswith("error: ") == 1, said
    assert said.splitlines()[-1].startswith("  fix: "), said
    return said[("\n" + said).index("\nerror: ") :]


def wait_until_up(job, ranks):
    assert ["up" in job.stdout.readline() for _ in range(ranks)] == [True] * ranks


@pytest.mark.fault(26)
@pytest.mark.parametrize("flags", ["", "--gloo"])
@pytest.mark.thorough(flags=["--gloo"])
@pytest.mark.tensorflow
def test_one_rank_raises_and_the_others_only_follow(login, launch, flags):
    done = launch(f"-H a:2,b {flags} --output-filename logs python trouble.py raise", status=1)

    last = verdict(done.stderr)
    assert last.startswith("error: b: rank 2 raised ValueError: batch 3 is empty\n"), done.stderr
    assert "in load_batch" in last
    for noise in ("Horovod has been shut down", "mpirun", "[0] Traceback", "[1] Traceback"):
        assert noise not in done.stderr
    assert "ValueError" in login.path("work/logs/rank.2/stderr").read_text()


@pytest.mark.fault(26)
@pytest.mark.xdist_group("cpu-image-in-docker")
@pytest.mark.tensorflow
@pytest.mark.thorough
def test_a_rank_is_killed_for_memory(cluster, login, start, line):
    start("-H a,b", runtime="docker")
    cluster["b"].run("docker", "update", "--memory=900m", "--memory-swap=900m", f"hvdctr-{UID}-12345")
    bystander = "echo up; until [ -e over ]; do sleep 0.1; done; kill -9 $$"
    with login.started("hvdctr", "launch", "-H", "a", "sh", "-c", bystander, cwd="work") as other:
        assert "up" in other.stdout.readline()

        done = login.hvdctr("launch -H a,b python trouble.py hoard", cwd="work", status=137)

        assert verdict(done.stderr).startswith("error: b: rank 1 was killed by the kernel, for lack of memory")
        cluster["a"].write("work/over", "")
        assert "error: a: rank 0 was killed by SIGKILL" in other.stderr.read()


@pytest.mark.fault(26)
@pytest.mark.thorough
@pytest.mark.tensorflow
def test_a_rank_finishes_early(launch):
    done = launch("-H a,b python trouble.py leave", status=1)

    assert verdict(done.stderr).startswith("error: b: rank 1 finished while the others were still in a collective")


def test_an_error_that_all_ranks_have_is_shown_once(launch):
    done = launch("-H a:2,b:2 python -c", "import nothing_such", status=1)

    assert "raised ModuleNotFoundError: No module named 'nothing_such'" in verdict(done.stderr)
    assert done.stderr.count("] ModuleNotFoundError") == 1


@pytest.mark.parametrize(
    ("act", "words"),
    [
        ("kill -SEGV $$", "rank 1 was killed by SIGSEGV"),
        ("kill -9 0", "rank 1 was killed by signal 9"),
        ("kill -9 $(cut -d' ' -f4 /proc/$PPID/stat)", "Open MPI's daemon has died"),
        ("python -c 'x = = 1'", "rank 1 raised SyntaxError"),
        ("python -c 1/0 2>&1", "rank 1 raised ZeroDivisionError"),
        ("python -c 1/0; sleep 2; echo NaN >&2; exit 1", "rank 1 exited with status 1"),
    ],
)
def test_other_ways_to_die(launch, act, words):
    done = launch("-H a,b sh -c", f'[ "$OMPI_COMM_WORLD_RANK" = 0 ] && sleep 600; {act}', status=None)

    assert verdict(done.stderr).startswith(f"error: b: {words}"), done.stderr


def test_nothing_is_folded_in_a_job_that_succeeds(launch):
    done = launch("-H a,b sh -c", "python -c 1/0; echo Horovod has been shut down >&2")

    assert (done.stderr.count("ZeroDivisionError"), done.stderr.count("shut down")) == (2, 2)


def test_output_that_cannot_be_written(cluster, login, line):
    done = login.run("sh", "-c", f"hvdctr {line} -H a sh -c '{IDLE}' >/dev/full", cwd="work", status=1)

    assert "its output cannot be written: No space left on device" in verdict(done.stderr)
    assert cluster.leftovers() == []


@pytest.mark.fault(29)
def test_ctrl_c_does_not_wait_for_a_slow_reader(cluster, started):
    with started("-H a", "seq 1000000; touch printed; sleep 600") as job:
        eventually(cluster["a"].path("work/printed").exists)

        os.kill(job.inner, signal.SIGINT)

        assert job.wait(30) == 130
        assert "of output were not shown" in job.stderr.read()


@pytest.mark.fault(27)
@pytest.mark.thorough
@pytest.mark.tensorflow
def test_under_gloo_the_rank_that_never_came_is_named(launch):
    done = launch("-H a,b --gloo --gloo-timeout-seconds 3 python trouble.py never-init", status=None)

    assert verdict(done.stderr).startswith("error: b: rank 1 kept the others waiting"), done.stderr


@pytest.mark.fault(27)
@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("skip", "rank 2 on b did not join HorovodAllreduce"),
        ("stop", "rank 2 on b got a stop signal"),
        ("leave-before-init", "rank 2 on b finished without calling hvd.init()"),
        ("never-init", "rank 2 on b did not call hvd.init()"),
    ],
)
@pytest.mark.thorough(trouble=["stop", "leave-before-init", "never-init"])
@pytest.mark.tensorflow
def test_a_stall_is_named_and_then_ended(cluster, launch, trouble, words):
    # On a busy machine, one host may load TensorFlow ten seconds after another.
    done = launch(f"-H a:2,b --stall-timeout 24 python trouble.py {trouble}", status=1)

    assert f"warning: the job is waiting: {words}" in done.stderr
    assert verdict(done.stderr).startswith(f"error: the job was ended, since it had stalled: {words}"), done.stderr
    assert cluster.leftovers() == []


@pytest.mark.fault(11)
def test_a_daemon_that_cannot_call_back(cluster, launch):
    with cluster["a"].filtering("tcp dport 20000 drop"):
        done = launch("-H a,b --start-timeout 6 --stall-timeout 4 -mca oob_tcp_dynamic_ipv4_ports 20000 true", status=1)

    assert verdict(done.stderr).startswith("error: a: no rank has started within"), done.stderr


def test_a_stopped_child_is_a_stall_only_if_the_rank_waits_for_it(launch):
    start = "sleep 600 & kill -STOP $!"

    launch("-H a --stall-timeout 2 sh -c", f"{start}; sleep 4")
    done = launch("-H a --stall-timeout 2 sh -c", "sh -c 'kill -STOP $$'; echo never", status=1)

    assert "rank 0 on a got a stop signal" in verdict(done.stderr)


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_a_quiet_job_is_no_stall(launch):
    done = launch("-H a:2,b --stall-timeout 8 --host-timeout 4 python trouble.py pause 10")

    assert done.stdout.count("finished") == 3


@pytest.mark.fault(28)
@pytest.mark.parametrize(("name", "flags"), [("b", ""), ("a", "--host-timeout 4")], ids=["a worker", "the primary"])
@pytest.mark.thorough(name=["b"])
def test_a_host_goes_down(cluster, started, name, flags):
    with started(f"-H a,b,c {flags}", IDLE) as job:
        wait_until_up(job, 3)

        with cluster[name].unplugged():
            said = job.communicate(timeout=60)[1]
            eventually(lambda: not cluster.leftovers(), 30)  # on both sides of the cut

    assert job.returncode == 1
    assert verdict(said).startswith(f"error: {name}: the host was lost"), said


@pytest.mark.fault(28)
@pytest.mark.parametrize(
    ("host", "others"), [("c", "b"), ("a", "b, c")], ids=["between two workers", "from the primary to all"]
)
def test_links_go_down(cluster, started, host, others):
    """One after the other, so that the job is over before the last has timed out."""
    first, *later = (f"ip saddr {cluster[name].address} drop" for name in others.split(", "))
    with started("-H a,b,c --host-timeout 10", IDLE) as job:
        wait_until_up(job, 3)

        with cluster[host].filtering(first):
            for rule in later:
                time.sleep(1)
                cluster[host].run("nft", f"add rule inet test in {rule}", root=True)
            said = job.communicate(timeout=60)[1]

    assert verdict(said).startswith(f"error: {host}: its link to {others} has been down for 10 s"), said
    assert cluster.leftovers() == []


@pytest.mark.parametrize("absence", ["cut off", "suspended"])
def test_a_job_outlives_its_launchers_absence_and_loses_no_output(login, started, absence):
    with started("-H a,b --host-timeout 4" + " --lease 5" * (absence == "suspended"), f"echo up; {COUNT}") as job:
        assert "up" in job.stdout.readline()

        if absence == "cut off":
            with login.unplugged():
                time.sleep(10)
        else:
            os.kill(job.inner, signal.SIGSTOP)
            time.sleep(10)
            os.kill(job.inner, signal.SIGCONT)
            job.send_signal(signal.SIGCONT)  # nsenter stops when its child does

        lines, said = job.stdout.read().splitlines(), job.stderr.read()

    assert (job.returncode, len(lines)) == (0, 1 + 2 * 140 * 500), said
    assert absence == "cut off" or beyond_staging(said) == ""


@pytest.mark.thorough
def test_a_launcher_that_stays_away_loses_its_lease(cluster, login, started):
    with started("-H a,b --host-timeout 4 --lease 8", IDLE) as job:
        wait_until_up(job, 2)

        with login.unplugged():
            said = job.communicate(timeout=60)[1]
            eventually(lambda: not cluster.leftovers(), 30)

    assert verdict(said).startswith("error: a, b: not heard for 8 s"), said


@pytest.mark.fault(29)
def test_results_are_collected_when_the_terminal_closes(cluster, login, started):
    with started("-H a --collect last", f"echo saved >last; {IDLE}") as job:
        wait_until_up(job, 1)

        os.kill(job.inner, signal.SIGHUP)

        assert job.wait(30) == 129
    assert login.path("work/last").read_text() == "saved\n"
    assert cluster.leftovers() == []


@pytest.mark.fault(29)
def test_every_process_of_the_launcher_is_killed(cluster, login, started):
    with started("-H a,b", IDLE) as job:
        wait_until_up(job, 2)

        login.run("kill", "-9", *login.running("hvdctr launch"))

        job.wait(30)
    eventually(lambda: not cluster.leftovers(), 15)


@pytest.mark.fault(30)
@pytest.mark.tensorflow
def test_horovod_on_keras_3(cluster, line, launch):
    folder = CACHE / "keras3"
    if not (folder / "keras").exists():
        wanted = ["keras==3.0.5", "namex", "dm-tree==0.1.8", "rich", "pygments", "markdown-it-py", "mdurl"]
        options = ["--quiet", "--no-deps", "--python-version=3.11", "--only-binary=:all:", f"--target={folder}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *wanted], check=True)
    subprocess.run(["cp", "-r", folder, cluster.shared], check=True)
    script = """
import horovod.tensorflow as hvd, tensorflow as tf, sys
sys.path.insert(0, "/home/shared/keras3")
for name in [name for name in sys.modules if name.partition(".")[0] == "keras"]:
    del sys.modules[name]
import keras
hvd.init()
layer = keras.layers.Dense(1)
with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
    loss = layer(tf.ones([1, 1]))
tape.gradient(loss, layer.trainable_variables)
"""

    done = launch(f"-H a,b {'--mount /home/shared' * ('--image' in line)} python -c", script, status=1)

    last = verdict(done.stderr)
    assert "Variable' object has no attribute 'ref'" in last.splitlines()[0], done.stderr
    assert "TF_USE_LEGACY_KERAS=1" in last.splitlines()[-1]


def test_a_link_between_pods_fails_when_it_is_cut_while_output_flows(cluster):
    sender = (
        "import socket, time, types; from hvdctr.remote.pod.common import watch_link\n"
        "server = socket.create_server(('', 2000)); print(flush=True); link = server.accept()[0]\n"
        "watch_link(link, types.SimpleNamespace(host_timeout=2)); print(flush=True)\n"
        "while True: link.send(b'.'); time.sleep(0.1)"
    )
    with cluster["a"].started(sys.executable, "-c", sender) as pod:
        pod.stdout.readline()
        with cluster["b"].started("bash", "-c", "exec cat </dev/tcp/a/2000"):
            pod.stdout.readline()

            with cluster["b"].unplugged():
                assert "TimeoutError" in pod.communicate(timeout=30)[1]
