import compileall
import json
import shutil
import signal
from pathlib import Path

import pytest

from hvdctr.images.build import bootstrap
from hvdctr.remote.common.files import locked
from tests.harness import cluster, needs, standin
from tests.harness.command import hvdctr
from tests.harness.needs import CACHE
from tests.harness.registries import DockerRegistry

SLOW_FIXTURES = {"built", "hosts", "online_host"}
# With -n, each process has a cluster of its own. Only one of them is to fill its hosts with every form of the images.
BWRAP_ONLY = {
    f"test_{name}" for name in ("audit", "bench", "doctor", "failures", "launch", "named_jobs", "refusals", "slurm")
}

# A run that was started in the background ignores these, and so would every command that the tests send them to.
signal.signal(signal.SIGHUP, lambda *_: None)
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked thorough")


def pytest_configure(config):
    # The test hosts see the repository read-only. Without this, each command there would compile all that it imports.
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(cluster.REPOSITORY / "hvdctr", quiet=2)


def is_thorough(item):
    """A marker with keywords holds only for the cases in which each named parameter has one of the listed values."""
    return any(
        all(item.callspec.params[name] in values for name, values in marker.kwargs.items())
        for marker in item.iter_markers("thorough")
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=list(filter(is_thorough, items)))
        items[:] = [item for item in items if not is_thorough(item)]
    for item in items:
        if SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if not item.get_closest_marker("xdist_group"):
            light = "hosts" in item.fixturenames and item.path.stem in BWRAP_ONLY
            group = "bwrap" if light else "runtimes" if "hosts" in item.fixturenames else "rest"
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has an empty HVDCTR_HOME, and none of the user's logins."""
    monkeypatch.setenv("HVDCTR_HOME", str(tmp_path / "hvdctr"))
    monkeypatch.setenv("ENROOT_CONFIG_PATH", str(tmp_path / "enroot"))
    for name in ("NGC_API_KEY", "HVDCTR_SSH_DIR"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "hvdctr"


@pytest.fixture(scope="session")
def built():
    """Builds a recipe with whichever builder this machine has, and gives the path of the image."""
    needs.need(any(map(needs.has_runtime, ("docker", "enroot", "bwrap"))), "no container runtime works here")
    needs.need(bootstrap.available_tool(), "a base image needs mmdebstrap or debootstrap: tests use no public registry")

    def build(recipe):
        with locked(CACHE / "building"):
            done = hvdctr("build --json", recipe, env={"HVDCTR_HOME": str(CACHE / "home")})
        return Path(json.loads(done.stdout)["path"])

    return build


@pytest.fixture(scope="session")
def cpu_image(built):
    return built("cpu")


@pytest.fixture(scope="session")
def bare_image(built):
    """Debian's base system: no Python and no sshd."""
    return built(Path(__file__).with_name("data") / "bare.yaml")


@pytest.fixture(scope="session")
def hosts(tmp_path_factory, cpu_image, bare_image):
    """`login`, where the user sits and the images are; and the nodes `a`, `b` and `c`, which see none of its files.

    On b, python3 is Python 3.6 if this machine has one.
    """
    needs.need(not cluster.unavailable(), cluster.unavailable() or "")
    docker = needs.has_runtime("docker") and bool(cluster.find("dockerd"))
    with cluster.Cluster(tmp_path_factory.mktemp("cluster"), ["login", "a", "b", "c"]) as made:
        made.has_docker = docker
        made.add("login", exposed=[cpu_image.parent])
        for name in "abc":
            made.add(name, docker, python=needs.python36() if name == "b" else None, exposed=needs.conda_prefixes())
        yield made


@pytest.fixture(scope="session")
def ngc(tmp_path_factory, cpu_image):
    """A registry that serves the NGC stand-in as nvidia/tensorflow, under the tags that the docs use."""
    needs.program("docker-registry")
    folder = tmp_path_factory.mktemp("ngc")
    with DockerRegistry(folder) as registry:
        standin.push_ngc_stand_in(registry, cpu_image, "21.06-tf1-py3", "23.03-tf1-py3", "25.02-tf2-py3")
        yield registry
    shutil.rmtree(folder)
