"""Open MPI 5, and the image's own horovodrun: with MPI, with Gloo, and elastic."""

import json
import os
import re
import signal

import pytest

from tests.cluster.conftest import assert_allreduce, need_runtime
from tests.harness import needs
from tests.harness.cluster import OURS, UID, eventually
from tests.harness.images import DATA

pytestmark = pytest.mark.tensorflow
MPI5 = "/opt/ompi5"
EXISTING_LINE = (
    "-bind-to none -map-by slot -x NCCL_DEBUG=INFO -x PATH -mca pml ob1 -mca btl ^openib "
    "-mca btl_tcp_if_exclude lo,docker0 -x NCCL_SOCKET_IFNAME=ens3 -mca plm_rsh_no_tree_spawn 1"
)
REPORT = "import json, os, sys; print(json.dumps([sys.argv[1:], *map(os.getenv, ['A', 'OWN', 'NCCL_SOCKET_IFNAME'])]))"


@pytest.fixture
def open_mpi_5(cluster, login, start):
    """Workers in which conda-forge's Open MPI comes first, found only through variables as NGC's is."""
    if not (cluster.shared / "libmpi_cxx.so.40").exists():
        start("-H a --mount /home/shared")
        login.hvdctr("launch -H a sh -c", (DATA / "no_cxx_bindings.sh").read_text(), "sh", "/home/shared")
        login.hvdctr("stop-worker -H a")
    variables = {"PATH": f"{MPI5}/bin:/usr/local/bin:/usr/bin:/bin", "LD_LIBRARY_PATH": f"{MPI5}/lib:/home/shared"}
    variables |= dict.fromkeys(("OPAL_PREFIX", "PMIX_PREFIX", "PRTE_PREFIX"), MPI5)
    mounts = f"--mount /home/shared --mount {needs.conda('openmpi5')}:{MPI5}:ro"
    start(f"-H a,b,c {mounts}", *(f"--env={k}={v}" for k, v in variables.items()))


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("", id="plain"),
        pytest.param(EXISTING_LINE, id="an existing line", marks=pytest.mark.thorough),
        pytest.param("--launcher horovodrun", id="through horovodrun", marks=pytest.mark.thorough),
    ],
)
def test_open_mpi_5(login, open_mpi_5, flags):
    done = login.hvdctr(f"launch -H a:2,b,c {flags} python allreduce.py", cwd="work")

    assert_allreduce(done, UID, "aabc")


@pytest.mark.thorough
def test_open_mpi_5_behind_a_firewall_and_when_a_rank_fails(login, open_mpi_5, firewall):
    assert login.hvdctr("launch -H a mpirun --version").stdout.startswith("[0] mpirun (Open MPI) 5.")
    firewall("22, 12345, 20000-20019")

    assert_allreduce(login.hvdctr("launch -H a:2,b:2 --port-range 20000-20019 python allreduce.py", cwd="work"), UID)
    fail = "[ $OMPI_COMM_WORLD_RANK = 0 ] && sleep 600; exit 7"
    login.hvdctr("launch -H a,b --port-range 20000-20019 sh -c", fail, status=7)


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--launcher horovodrun", "bwrap"),
        pytest.param("--gloo", "docker", marks=pytest.mark.xdist_group("cpu-image-in-docker")),
        ("--gloo", "enroot"),
    ],
)
@pytest.mark.fault(9, 10)
@pytest.mark.thorough(name=["docker", "enroot"])
def test_horovodrun_on_hosts_whose_interfaces_differ(cluster, login, image, flags, name):
    line = f"launch --image {image} --runtime {need_runtime(cluster, name)} -H a:2,b,c {flags}"

    assert_allreduce(login.hvdctr(f"{line} python allreduce.py", cwd="work"), UID, "aabc")


@pytest.mark.parametrize("flags", ["--launcher horovodrun", "--gloo"])
@pytest.mark.thorough(flags=["--launcher horovodrun"])
def test_under_horovodrun_words_arrive_unchanged_and_each_host_keeps_its_variables(cluster, login, start, flags):
    for name in "ab":
        start(f"-H {name} --env OWN=s3cret-{name}")
    words = ["a b", "", ":", "$HOME `id`", 'it\'s "so"', "two\nlines"]
    wait = "import time; time.sleep(600)"
    line = ["hvdctr", "launch", "-H", "a,b", *flags.split(), "-x", "A", "python", "-c", f"{REPORT}; {wait}", *words]

    with login.started(*line, cwd="work", env={"A": "s3cret $x\n'"}) as job:
        said = sorted(job.stdout.readline() for _ in "ab")
        exposed = [cluster[name].running("s3cret") for name in "ab"]
        os.kill(job.inner, signal.SIGINT)
        assert job.wait(30) == 130

    expected = [[words, "s3cret $x\n'", f"s3cret-{name}", f"={cluster[name].interface}"] for name in "ab"]
    assert [json.loads(each[4:]) for each in said] == expected
    assert exposed == [{}, {}]
    assert not cluster["a"].running("horovodrun", "time.sleep") | cluster["b"].running("time.sleep")


def test_a_gloo_job_has_the_status_of_its_first_failure(login, start):
    start("-H a,b")

    done = login.hvdctr("launch -H a,b --gloo sh -c", "[ $HOROVOD_RANK = 0 ] && sleep 600; echo bad; exit 7", status=7)

    assert done.stdout == "[1] bad\n"


@pytest.mark.thorough
def test_check_build(login, start):
    start("-H a")

    assert "[X] Gloo" in login.hvdctr("launch -H a,b -cb").stdout


@pytest.fixture
def elastic(cluster, login, image):
    for host in cluster.hosts.values():
        host.write("work/elastic.py", (DATA / "elastic.py").read_text())
    line = f"hvdctr launch --image {image} --runtime {need_runtime(cluster, 'bwrap')}"
    return lambda rest: login.started(*line.split(), *rest.split(), cwd="work")


def hosts_that_report(job, size):
    lines = [job.stdout.readline() for _ in range(size)]
    found = [re.search(rf"size={size} steps=(\d+) on=(\w+)", line) for line in lines]
    assert all(found), "".join(lines) + job.stderr.read()
    assert len({each[1] for each in found}) == 1  # the count of steps reached every rank
    return "".join(sorted(each[2] for each in found))


def test_an_elastic_job_loses_a_host_and_finishes(cluster, elastic):
    with elastic("-H a,b,c --min-np 2 --gloo-timeout-seconds 15 python elastic.py 3 2") as job:
        assert hosts_that_report(job, 3) == "abc"

        with cluster["c"].unplugged():
            assert hosts_that_report(job, 2) == "ab"
            out, said = job.communicate(timeout=120)

    assert (job.returncode, out.count("finished")) == (0, 2), said
    eventually(lambda: not cluster["c"].running(*OURS, "elastic.py"), 60)


@pytest.mark.thorough
def test_an_elastic_job_follows_its_discovery_script(login, elastic):
    login.write("work/discover", "#!/bin/sh\ncat listed\n", mode=0o755)
    login.write("work/listed", "a\r\nb:1\n\n")

    with elastic("--host-discovery-script discover --slots-per-host 1 --min-np 1 python elastic.py 2 3 2") as job:
        assert hosts_that_report(job, 2) == "ab"
        login.write("work/next", "a\nb\nc\nnowhere\n")
        login.run("mv", "work/next", "work/listed")
        assert hosts_that_report(job, 3) == "abc"
        login.write("work/next", "a\nc\n")
        login.run("mv", "work/next", "work/listed")
        assert hosts_that_report(job, 2) == "ac"
        said = job.communicate(timeout=120)[1]

    assert job.returncode == 0, said
    assert "c joins the job" in said
    assert "warning: nowhere cannot join the job: ssh does not know this name" in said
