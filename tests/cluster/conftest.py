import contextlib
import functools
import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from hvdctr.remote.common.files import locked
from tests.harness import needs, trees
from tests.harness.cluster import OURS, REPOSITORY, UID, USER, eventually, remove_folder
from tests.harness.command import output, warned
from tests.harness.images import DATA
from tests.harness.needs import CACHE

RESULTS = ".local/share/hvdctr/results"
IMAGES_PACKAGES = "usr/local/lib/python3.11/dist-packages"


@pytest.fixture
def cluster(hosts):
    """The test cluster with a folder `work` on each host. A test may leave workers, but nothing that outlives them."""
    for host in hosts.hosts.values():
        host.run("install", "-Dm644", "-t", "work", DATA / "allreduce.py", DATA / "mpi_allreduce.py")
    yield hosts
    for host in hosts.hosts.values():
        for root in (False, True):
            if any(host.path(f"/tmp/hvdctr-{0 if root else 4242}/workers").glob("*")):
                host.hvdctr("stop-worker --all", root=root)
        host.run("rm", "-rf", "work", ".config/hvdctr", ".local/state/hvdctr", RESULTS, "/home/shared/ssh")
    for host in hosts.hosts.values():
        eventually(lambda host=host: not host.running(*OURS), 15)


@pytest.fixture
def login(cluster):
    return cluster["login"]


def need_runtime(cluster, name):
    needs.runtime(name)
    needs.need(name != "docker" or cluster.has_docker, "dockerd is not installed")
    return name


@pytest.fixture(params=["docker", "enroot", "bwrap", "apptainer"])
def runtime(request, cluster):
    return need_runtime(cluster, request.param)


@pytest.fixture(scope="session")
def unpacked(pytestconfig, hosts):
    """Gives the nodes a large image's tree. It is staged once in a run, and they get links to its files."""

    @functools.cache
    def unpacked(image):
        if not needs.has_runtime("bwrap"):
            return image
        staged = pytestconfig.run_folder / f"trees-{image.stem}"
        with locked(pytestconfig.run_folder / f"unpacking-{image.stem}"):
            if not staged.exists():
                env = {"HVDCTR_HOME": "/home/shared/staging"}
                hosts["login"].hvdctr(f"images stage {image} --runtime bwrap", env=env)
                output("mv", hosts.shared / "staging/cache/trees", staged)
                shutil.rmtree(hosts.shared / "staging")
        (tree,) = (path for path in staged.iterdir() if path.is_dir())
        for name in "abc":
            hosts[name].run("mkdir", "-pm700", ".cache/hvdctr/trees")
            output("cp", "-al", tree, hosts[name].folder / "home" / USER / ".cache/hvdctr/trees")
        return image

    return unpacked


@pytest.fixture
def image(request, built):
    """The tiny image; or the CPU image, for a test that is marked `tensorflow`."""
    if request.node.get_closest_marker("tensorflow"):
        return request.getfixturevalue("unpacked")(request.getfixturevalue("cpu_image"))
    return request.getfixturevalue("tiny_image")


@pytest.fixture(scope="session")
def environment_like(hosts):
    """Gives the shell lines that activate an environment which all hosts see, and which has an image's packages.

    It is the image's own conda environment; or else a virtual one, with conda-forge's Python and Open MPI.
    """

    @functools.cache
    def environment_like(image):
        folder, login = hosts.shared / f"environment-{image.stem}", hosts["login"]
        seen_at = f"/home/shared/{folder.name}"
        wanted = ("opt/conda", IMAGES_PACKAGES, "usr/lib/*/libmpi_cxx*")  # Horovod needs the last
        with tempfile.TemporaryDirectory(dir=hosts.folder) as scratch:
            tree = Path(scratch, "packages")
            output(needs.program("unsquashfs"), "-q", "-n", "-no-xattrs", "-d", tree, image, *wanted)
            if (tree / "opt/conda").exists():
                (tree / "opt/conda").rename(folder)
                return f"export CONDA_PREFIX={seen_at} PATH={seen_at}/bin:$PATH"
            mpi = needs.conda("openmpi4")
            login.run(mpi / "bin/python", "-m", "venv", "--without-pip", seen_at)
            (tree / IMAGES_PACKAGES).replace(folder / "lib/python3.11/site-packages")
            output("cp", "-P", *tree.glob("usr/lib/*/libmpi_cxx*"), folder / "lib")
        return f"export PATH={mpi}/bin:$PATH LD_LIBRARY_PATH={mpi}/lib:{seen_at}/lib; . {seen_at}/bin/activate"

    return environment_like


@pytest.fixture
def workers(pytestconfig, cluster, environment_like):
    """Gives launch's options for an image under a runtime; by default, that of `pytest --runtime`.

    For `host`, the user on `login` activates an environment that is like the image, until the test ends.
    """

    def workers(image, runtime=None):
        runtime = need_runtime(cluster, runtime or pytestconfig.getoption("--runtime"))
        if runtime != "host":
            return f"--image {image} --runtime {runtime}"
        script = f'#!/bin/sh\n{environment_like(image)}\nexec {sys.executable} -m hvdctr "$@"\n'
        undo.enter_context(cluster["login"].having("hvdctr", script))
        return "--runtime host"

    with contextlib.ExitStack() as undo:
        yield functools.cache(workers)


@pytest.fixture
def start(cluster, image):
    """Starts workers from the login host's `work` folder."""

    def start(line, *more, runtime="bwrap", **options):
        need_runtime(cluster, runtime)
        options.setdefault("cwd", "work")
        return cluster["login"].hvdctr(f"start-worker --runtime {runtime} {line}", *more, "--image", image, **options)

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
    """hvdctr's dependencies, for the Python 3.11 of the images."""
    wanted = ["typer", "pydantic", "pyyaml", "cryptography", "isal", "sh", "zstandard"]
    version = hashlib.sha256(f"{wanted}{(REPOSITORY / 'requirements.lock').read_text()}".encode()).hexdigest()
    folder = CACHE / f"libraries-{version[:8]}"
    with locked(folder / "lock"):
        if not (folder / "complete").exists():
            options = ["--quiet", "--upgrade", "--python-version=3.11", "--only-binary=:all:", f"--target={folder}"]
            subprocess.run([sys.executable, "-m", "pip", "install", *options, *wanted], check=True)
            (folder / "complete").touch()
    return folder


@pytest.fixture
def inside(cluster, libraries):
    """The hvdctr command, for a container that has this repository at /source and the shared folder at /shared."""
    if not (cluster.shared / "libraries").exists():
        subprocess.run(["cp", "-r", libraries, cluster.shared / "libraries"], check=True)
    # Through sys.path and not PYTHONPATH, which the ranks would inherit.
    return ["python3", "-c", "import sys; sys.path[:0] = '/source', '/shared/libraries'; import hvdctr.__main__"]


@pytest.fixture(scope="session")
def by_mksquashfs(hosts, tiny_image):
    """The tiny image, packed as enroot packs it and with enroot's kind of /etc/rc."""
    needs.program("mksquashfs")
    tree = trees.unsquashed(tiny_image, hosts.folder / "tree")
    (tree / "etc/rc").write_text('cd "/" && unset OLDPWD || exit 1\n    exec "$@"\n    exec bash\n')
    (tree / "etc/environment").write_text('PATH=/usr/bin:/bin\nFROM_THE_IMAGE="a b"\n')
    output("mksquashfs", tree, hosts.shared / "theirs.sqsh", "-comp", "lzo", "-noD", "-noF", "-quiet", "-no-progress")
    remove_folder(tree)
    return "/home/shared/theirs.sqsh"


def assert_allreduce(done, uid, hosts="aabb"):
    """The output of allreduce.py or mpi_allreduce.py with four ranks, on these hosts."""
    places = [(hosts[:rank].count(host), host) for rank, host in enumerate(hosts)]
    expected = [f"[{rank}] sum=1111..1111 local={at} on={host} uid={uid}" for rank, (at, host) in enumerate(places)]
    assert sorted(done.stdout.splitlines()) == expected, done.stdout + done.stderr


def assert_trained(done, ranks):
    """The output of a train_*.py: each rank has the weights that one process would get."""
    results = sorted(line for line in done.stdout.splitlines() if "size=" in line)
    assert results == [f"[{rank}] size={ranks} right=True" for rank in range(ranks)], done.stdout + done.stderr
    warned(done)
