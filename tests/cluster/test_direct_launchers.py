"""What ranks are told, and how they end, without mpirun. The framework itself is not the point here."""

import json
import os
import signal

import pytest

from tests.cluster.conftest import need_runtime
from tests.cluster.test_failures import verdict, wait_until_up
from tests.harness import hardware
from tests.harness.cluster import HOME, eventually
from tests.harness.command import refused, warned

SHOW = "import json, os; print(json.dumps(dict(os.environ)))"
MEETS = """\
import os, socket, time
place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    server = socket.create_server(place)
    print(sorted(server.accept()[0].recv(9) for _ in range(int(os.environ["WORLD_SIZE"]) - 1)))
else:
    while (link := socket.socket()).connect_ex(place):
        time.sleep(0.1)
    link.send(os.environ["RANK"].encode())
"""


@pytest.fixture
def line(cluster, image):
    return f"launch --image {image} --runtime {need_runtime(cluster, 'bwrap')}"


@pytest.fixture
def launch(login, line):
    return lambda rest, *more, **options: login.hvdctr(f"{line} {rest}", *more, cwd="work", **options)


@pytest.fixture
def without_mpi(cluster):
    """The options under which the image has no mpirun, and has these packages."""

    def without_mpi(*packages):
        for name in "ab":
            cluster[name].write("work/empty", "")
            for each in packages:
                cluster[name].write(f"work/site/{each}-1.0.dist-info/METADATA", "")
        return f"--mount {HOME}/work/empty:/usr/bin/orterun:ro -x PYTHONPATH={HOME}/work/site"

    return without_mpi


def variables(done):
    return [json.loads(line.partition(" ")[2]) for line in sorted(done.stdout.splitlines())]


@pytest.mark.parametrize("flags", ["--launcher torch", ""])
def test_ranks_get_torchruns_variables_and_their_own_hosts_interface(cluster, launch, flags):
    found = variables(launch(f"{flags} -H a:2,b:1 python -c", SHOW))

    names = "RANK LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK WORLD_SIZE GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME MASTER_ADDR"
    a, b = cluster["a"], cluster["b"]
    assert [" ".join(each[name] for name in names.split()) for each in found] == [
        f"0 0 2 0 3 {a.interface} ={a.interface} {a.address}",
        f"1 1 2 0 3 {a.interface} ={a.interface} {a.address}",
        f"2 0 1 1 3 {b.interface} ={b.interface} {a.address}",
    ]
    assert [each.get("OMP_NUM_THREADS") for each in found] == (["1", "1", None] if flags else [None] * 3)
    assert not any("TF_CONFIG" in each for each in found)


def test_two_jobs_at_once_meet_on_ports_of_their_own(login, line):
    words = ["hvdctr", *line.split(), "--launcher=torch", "-H", "a:2,b:1", "python", "-c", MEETS]

    with login.started(*words, cwd="work") as one, login.started(*words, cwd="work") as other:
        assert [job.communicate(timeout=120)[0] for job in (one, other)] == ["[0] [b'1', b'2']\n"] * 2


def test_each_rank_of_tensorflow_gets_a_port_and_its_share_of_the_gpus(cluster, launch):
    with hardware.gpus(cluster["a"], 4), hardware.gpus(cluster["b"], 2):
        found = variables(launch("--launcher tensorflow -H a:2,b:1 -x TF_CONFIG={} python -c", SHOW))

    configs = [json.loads(each["TF_CONFIG"]) for each in found]
    assert [each["task"] for each in configs] == [{"type": "worker", "index": rank} for rank in range(3)]
    assert len({address for each in configs for address in each["cluster"]["worker"]}) == 3
    assert [each["CUDA_VISIBLE_DEVICES"] for each in found] == ["GPU-a0,GPU-a1", "GPU-a2,GPU-a3", "GPU-b0,GPU-b1"]


def test_one_rank_of_jax_gets_all_gpus_and_goes_past_a_proxy(cluster, launch):
    with hardware.gpus(cluster["a"], 2):
        (found,) = variables(launch("--launcher jax -H a:1 -x http_proxy=http://p -x no_proxy=mine python -c", SHOW))

    assert (found["JAX_LOCAL_DEVICE_IDS"], found["no_grpc_proxy"]) == ("0,1", f"{found['MASTER_ADDR']},mine")


def test_the_launcher_follows_the_image_and_then_the_script(cluster, launch, without_mpi):
    for name in "ab":
        cluster[name].write("work/run.py", "if 0:\n    import jax, torch\n    jax.distributed.initialize()\n")

    refused(launch(f"{without_mpi()} -H a,b true", status=1), "there is no mpirun", "--launcher torch")
    assert "the image has PyTorch, so the launcher is torch" in launch(f"{without_mpi('torch')} -H a,b true").stderr
    refused(launch(f"{without_mpi('jax')} -H a,b true", status=1), "--launcher torch or jax")
    assert "the script uses JAX, so the launcher is jax" in launch(f"{without_mpi()} -H a,b python run.py").stderr


def test_a_script_that_would_run_alone_gets_a_warning(cluster, launch):
    cluster["a"].write("work/run.py", "if 0:\n    from parts import setup\n")
    cluster["a"].write("work/parts/setup.py", "strategy = tf.distribute.MultiWorkerMirroredStrategy()\n")

    warned(launch("-H a:2 python run.py"), "the script uses MultiWorkerMirroredStrategy")
    warned(launch("-H a:2 --launcher tensorflow python run.py"))


@pytest.mark.parametrize(
    ("ending", "status", "cause"), [("exit 3", 3, "exited with status 3"), ("kill -9 $PPID", 137, "was killed by")]
)
def test_a_rank_that_fails_ends_the_others(launch, ending, status, cause):
    done = launch("--launcher torch -H a:2,b:2 sh -c", f"[ $RANK != 3 ] || {{ {ending}; }}; sleep 600", status=status)

    assert verdict(done.stderr).startswith(f"error: b: rank 3 {cause}")


def test_a_host_that_finishes_first_does_not_end_the_job(launch):
    assert launch("--launcher torch -H a,b sh -c", "[ $RANK = 0 ] || { sleep 3; echo last; }").stdout == "[1] last\n"


@pytest.mark.parametrize("fault", ["Ctrl-C", "a lost host"])
def test_nothing_is_left(cluster, login, line, fault):
    words = f"hvdctr {line} --launcher torch --host-timeout 4 --lease 6 -H a,b,c sh -c".split()

    with login.started(*words, "echo up; sleep 600", cwd="work") as job:
        wait_until_up(job, 3)
        if fault == "Ctrl-C":
            os.kill(job.inner, signal.SIGINT)
            assert job.wait(60) == 130
        else:
            with cluster["b"].unplugged():
                assert verdict(job.communicate(timeout=60)[1]).startswith("error: b: the host was lost")

    eventually(lambda: not cluster.leftovers(), 30)
