"""GPU hosts, with a stand-in for the driver's library that gives its real error codes."""

import json
import os
import subprocess
import sys

import pytest

from tests.cluster.conftest import need_runtime
from tests.harness import hardware, needs
from tests.harness.cluster import HOME, REPOSITORY
from tests.harness.command import refused, warned

FOR_CUDA_12 = f"-x PYTHONPATH={HOME}/work/site"
COMPUTES = """\
import mmap, sys, time
held = [open(path) for path in sys.argv[1:]]
mapped = mmap.mmap(held[0].fileno(), 0, prot=mmap.PROT_READ)
time.sleep(8)
"""


@pytest.fixture
def launch(cluster, login, image):
    """With FOR_CUDA_12, ranks have a TensorFlow's record of its build."""
    built = "build_info = collections.OrderedDict([('cuda_version', '12.2'), ('is_cuda_build', True)])"
    cluster["a"].write("work/site/tensorflow/python/platform/build_info.py", built)

    def launch(line, *more, verb="launch", runtime="bwrap", **options):
        need_runtime(cluster, "bwrap")
        return login.hvdctr(f"{verb} --image {image} --runtime {runtime} {line}", *more, cwd="work", **options)

    launch("-H a true")  # which stages the image
    return launch


@pytest.mark.parametrize(
    ("driver", "words"),
    [
        ({"status": 802}, "the fabric manager is down"),
        ({"status": None}, "libcuda.so.1, cannot be loaded"),
        ({"version": 11040, "driver": "470.57.02"}, "470.57.02, is too old: it runs CUDA up to 11.4"),
    ],
    ids=["fabric manager", "no library", "old driver"],
)
def test_a_job_that_would_run_on_cpus_is_refused(cluster, launch, driver, words):
    with hardware.gpus(cluster["a"], 2, **driver):
        refused(launch(f"-H a {FOR_CUDA_12} true", status=1), "error: a: ", words, "--gpus 0")
        if "version" not in driver:  # an image that is not for GPUs needs no version, and else gets a warning
            assert words in launch("-H a true").stderr
        assert launch(f"-H a --gpus 0 {FOR_CUDA_12} true").stderr == ""


def test_a_healthy_host_gets_no_warning_and_all_of_the_drivers_libraries(cluster, launch):
    with hardware.gpus(cluster["a"], 2, version=12000):
        done = launch(f"-H a:1 {FOR_CUDA_12} ls /usr/local/nvidia/lib64")

    assert done.stderr == ""
    assert done.stdout.replace("[0] ", "").split() == sorted(hardware.DRIVER_LIBRARIES)


@pytest.mark.tensorflow
def test_a_cpu_build_is_named_and_doctor_fails(cluster, launch):
    with hardware.gpus(cluster["a"], 1):
        warned(launch("-H a true"), "a: the job would run on CPUs: the image's TensorFlow is a CPU build")
        found = json.loads(launch("-H a --deep --json", verb="doctor", status=1).stdout)

    assert found["findings"][-1]["fact"].startswith("the allreduce ran on CPUs")
    facts = found["hosts"][0]["facts"]
    assert (facts["cuda"]["version"], facts["gpus"][0]["driver"]) == (12080, "570.86.10")
    assert (facts["packages"]["tensorflow"], facts["open_mpi"], facts["runtimes"]) == ("2.15.1", 4, {"bwrap": None})


def test_ranks_that_never_open_a_gpu(cluster, launch):
    library = "libtensorflow_framework.so.2"
    cluster["a"].write(f"work/{library}", "code")
    line = f"-H a --stall-timeout 4 {FOR_CUDA_12} python -c"  # which makes it look twice a second

    with hardware.gpus(cluster["a"], 1, used=500), hardware.device(cluster["a"], "nvidia0"):
        warned(launch(line, COMPUTES, library), "a: the ranks are computing, and none uses a GPU")
        warned(launch(line, COMPUTES, library, "/dev/nvidia0"))
    with hardware.gpus(cluster["a"], 1, used=3), hardware.device(cluster["a"], "nvidia0"):
        warned(launch(line, COMPUTES, library, "/dev/nvidia0"), "a: the ranks are computing, and none uses a GPU")
        said = launch(line, "import sys; print('Cannot dlopen some GPU libraries.', file=sys.stderr)")

    warned(said, "a: in rank 0, TensorFlow runs on CPUs, since a CUDA library is missing")


def test_auto_takes_a_runtime_that_can_hand_out_the_gpus(cluster, login, image):
    need_runtime(cluster, "docker")
    need_runtime(cluster, "bwrap")

    def chosen(flags=""):
        started = json.loads(login.hvdctr(f"start-worker --json --image {image} -H a {flags}", cwd="work").stdout)
        login.hvdctr("stop-worker -H a")
        return started["workers"][0]["runtime"]

    with hardware.gpus(cluster["a"], 1):
        assert (chosen(), chosen("--gpus 0")) == ("bwrap", "docker")
        with cluster["a"].having("bwrap", "#!/bin/sh\nexit 1\n"), cluster["a"].lacking("apptainer"):
            done = login.hvdctr(f"launch --image {image} -H a true", status=1, env={"HVDCTR_HOME": "/tmp/fresh"})

    refused(done, "docker: it cannot hand out GPUs")
    assert "sending" not in done.stderr


def test_docker_29_without_nvidias_toolkit(cluster, launch):
    said = "docker: Error response from daemon: failed to discover GPU vendor from CDI: no known GPU vendor found"
    docker = f'#!/bin/sh\n[ "$1" != run ] || {{ echo "{said}" >&2; exit 125; }}\nexec {needs.program("docker")} "$@"\n'

    with hardware.gpus(cluster["a"], 1), cluster["a"].having("docker", docker):
        done = launch("-H a true", runtime=need_runtime(cluster, "docker"), status=1)

    refused(done, "a: Docker cannot hand out GPUs")


def test_ranks_may_open_many_files_under_docker_29(cluster, launch):
    limited = '[ "$1" != run ] || { shift; set -- run --ulimit=nofile=1024:4096 "$@"; }'
    docker = f'#!/bin/sh\n{limited}\nexec {needs.program("docker")} "$@"\n'

    with cluster["a"].having("docker", docker), cluster["b"].having("docker", docker):
        done = launch("-H a,b sh -c 'ulimit -n'", runtime=need_runtime(cluster, "docker"))

    assert sorted(done.stdout.splitlines()) == ["[0] 4096", "[1] 4096"]


def test_the_hosts_nccl_files_reach_the_ranks_and_beat_our_defaults(cluster, launch):
    paths = "NCCL_NET=OFI\\nNCCL_DEBUG_FILE=/opt/log\\nNCCL_TOPO_FILE=/etc/topo.xml\\n"
    site = f"printf 'NCCL_SOCKET_IFNAME=en\\nNCCL_ALGO=Tree\\n{paths}' >/etc/nccl.conf; echo '<system/>' >/etc/topo.xml"
    own = f"printf '# mine\\nNCCL_ALGO=Ring\\nNCCL_CUMEM_HOST_ENABLE=1\\n' >{HOME}/.nccl.conf"
    script = "! env | grep NCCL_; grep -v TOPO ~/.nccl.conf; . ~/.nccl.conf; cat $NCCL_TOPO_FILE"

    with cluster["a"].changed(f"{site}; {own}", f"rm /etc/nccl.conf /etc/topo.xml {HOME}/.nccl.conf"):
        done = launch("-H a sh -c", script)

    expected = ["NCCL_ALGO=Ring", "NCCL_CUMEM_HOST_ENABLE=1", "NCCL_SOCKET_IFNAME=en", "<system/>"]
    assert (done.stdout.replace("[0] ", "").split(), done.stderr) == (expected, "")


def test_gpus_0_on_workers_that_are_up(cluster, login, start):
    with hardware.gpus(cluster["a"], 1, status=802):
        start("-H a")
        warned(login.hvdctr("launch -H a true", cwd="work"), "a: CUDA is not ready")
        warned(login.hvdctr("launch -H a --gpus 0 true", cwd="work"))


@pytest.mark.thorough
def test_an_nvidia_smi_that_takes_longer_than_other_programs_may(cluster, login, start):
    with hardware.gpus(cluster["a"], 1, seconds=22):
        assert "worker ready" in start("-H a").stdout


@pytest.mark.slow
def test_the_gpu_tests_pass_on_the_stand_in_with_nothing_but_pytest(tmp_path):
    needs.runtime("bwrap")
    for name, script in hardware.driver(tmp_path, str(tmp_path), "x", 1).items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    absent = (
        "import sys, pytest; sys.modules.update(dict.fromkeys(['pydantic', 'typer', 'yaml', 'sh', 'docker', 'rich']))"
    )
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LD_LIBRARY_PATH": str(tmp_path)}

    argv = [sys.executable, "-c", f"{absent}; sys.exit(pytest.main(['-p', 'no:cacheprovider', 'tests/gpu']))"]
    done = subprocess.run(argv, cwd=REPOSITORY, env=env, capture_output=True, text=True)

    assert (done.returncode, "5 passed" in done.stdout) == (0, True), done.stdout + done.stderr
