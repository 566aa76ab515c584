import contextlib
from pathlib import Path

import pytest

from tests.harness import needs
from tests.harness.cluster import eventually

DATA = Path(__file__).parents[1] / "data"
# Words in the command line of anything that hvdctr starts.
OURS = ("hvdctr", "keeper.py", "orted", "mpirun", "sleep", "allreduce.py")


@pytest.fixture
def cluster(hosts):
    """The test cluster with a folder `work` on each host. A test may leave workers, but nothing that outlives them."""
    for host in hosts.hosts.values():
        host.write("work/allreduce.py", (DATA / "allreduce.py").read_text())
    yield hosts
    for host in hosts.hosts.values():
        for root in (False, True):
            if any(host.path(f"/tmp/hvdctr-{0 if root else 4242}/workers").glob("*")):
                host.hvdctr("stop-worker --all", root=root)
        host.run("rm", "-rf", "work", ".config/hvdctr", ".local/state/hvdctr", "/home/shared/ssh")
    for host in hosts.hosts.values():
        eventually(lambda host=host: not host.running(*OURS), 15)


@pytest.fixture
def login(cluster):
    return cluster["login"]


def need_runtime(cluster, name):
    needs.runtime(name)
    needs.need(name != "docker" or cluster.has_docker, "dockerd is not installed")
    return name


@pytest.fixture(params=["docker", "enroot", "bwrap"])
def runtime(request, cluster):
    return need_runtime(cluster, request.param)


@pytest.fixture
def start(cluster, cpu_image):
    """Starts workers on the CPU image from the login host's `work` folder."""

    def start(line, *more, runtime="bwrap", **options):
        need_runtime(cluster, runtime)
        options.setdefault("cwd", "work")
        return cluster["login"].hvdctr(
            f"start-worker --runtime {runtime} {line}", *more, "--image", cpu_image, **options
        )

    return start


@pytest.fixture
def firewall(cluster):
    """Closes all ports of the nodes but some, until the test ends."""
    with contextlib.ExitStack() as undo:
        yield lambda open_ports: [undo.enter_context(cluster[name].firewall(open_ports)) for name in "abc"]


def assert_allreduce(done, uid, hosts="aabb"):
    """The output of allreduce.py with four ranks, on these hosts."""
    places = [(hosts[:rank].count(host), host) for rank, host in enumerate(hosts)]
    expected = [f"[{rank}] sum=1111..1111 local={at} on={host} uid={uid}" for rank, (at, host) in enumerate(places)]
    assert sorted(done.stdout.splitlines()) == expected, done.stdout + done.stderr
