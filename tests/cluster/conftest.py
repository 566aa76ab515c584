import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import needs, trees
from tests.harness.cluster import OURS, REPOSITORY, UID, eventually
from tests.harness.command import output
from tests.harness.needs import CACHE

DATA = Path(__file__).parents[1] / "data"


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


@pytest.fixture(scope="session")
def shared(hosts):
    """Copies a file or a folder of this machine to where all hosts see it, and gives that path."""

    def shared(path):
        if not (hosts.shared / path.name).exists():
            output("cp", "-r", path, hosts.shared)
            output("chown", "-R", UID, hosts.shared / path.name)
        return f"/home/shared/{path.name}"

    return shared


@pytest.fixture
def firewall(cluster):
    """Closes all ports of the nodes but some, until the test ends."""
    with contextlib.ExitStack() as undo:
        yield lambda open_ports: [undo.enter_context(cluster[name].firewall(open_ports)) for name in "abc"]


@pytest.fixture(scope="session")
def libraries():
    """hvdctr's dependencies, for the Python 3.11 of the CPU image."""
    lock = (REPOSITORY / "requirements.lock").read_text()
    folder = CACHE / "libraries"
    if not (folder / "lock").exists() or (folder / "lock").read_text() != lock:
        wanted = ["typer", "pydantic", "pyyaml", "cryptography", "isal", "zstandard"]
        options = ["--quiet", "--upgrade", "--python-version=3.11", "--only-binary=:all:", f"--target={folder}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *wanted], check=True)
        (folder / "lock").write_text(lock)
    return folder


@pytest.fixture
def inside(cluster, libraries):
    """The hvdctr command, for a container that has this repository at /source and the shared folder at /shared."""
    if not (cluster.shared / "libraries").exists():
        subprocess.run(["cp", "-r", libraries, cluster.shared], check=True)
    # Through sys.path and not PYTHONPATH, which the ranks would inherit.
    return ["python3", "-c", "import sys; sys.path[:0] = '/source', '/shared/libraries'; import hvdctr.__main__"]


@pytest.fixture(scope="session")
def by_mksquashfs(hosts, cpu_image):
    """The CPU image, packed as enroot packs it and with enroot's kind of /etc/rc."""
    needs.program("mksquashfs")
    tree = trees.unsquashed(cpu_image, hosts.folder / "tree")
    shutil.rmtree(next(tree.glob("usr/local/lib/python3*/dist-packages")))  # this test needs none of it
    (tree / "etc/rc").write_text('cd "/" && unset OLDPWD || exit 1\n    exec "$@"\n    exec bash\n')
    (tree / "etc/environment").write_text('PATH=/usr/bin:/bin\nFROM_THE_IMAGE="a b"\n')
    output("mksquashfs", tree, hosts.shared / "theirs.sqsh", "-comp", "lzo", "-noD", "-noF", "-quiet", "-no-progress")
    shutil.rmtree(tree)
    return "/home/shared/theirs.sqsh"


def assert_allreduce(done, uid, hosts="aabb"):
    """The output of allreduce.py with four ranks, on these hosts."""
    places = [(hosts[:rank].count(host), host) for rank, host in enumerate(hosts)]
    expected = [f"[{rank}] sum=1111..1111 local={at} on={host} uid={uid}" for rank, (at, host) in enumerate(places)]
    assert sorted(done.stdout.splitlines()) == expected, done.stdout + done.stderr
