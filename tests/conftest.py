import compileall
import contextlib
import functools
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from hvdctr.images.build import bootstrap
from tests.harness import cluster, images, needs, packaging, standin
from tests.harness.registries import DockerRegistry

# A run that was started in the background ignores these, and so would every command that the tests send them to.
signal.signal(signal.SIGHUP, lambda *_: None)
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked thorough")
    parser.addoption("--runtime", default="bwrap", help="for the tests of jobs and faults that are not about a runtime")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.run_folder = Path(config.workerinput["run_folder"])
        return
    # The test hosts see the repository read-only. Without this, each command there would compile all that it imports.
    compileall.compile_dir(cluster.REPOSITORY / "hvdctr", quiet=2)
    config.run_folder = Path(tempfile.mkdtemp(prefix="pytest-shared-"))  # for what all processes of a run share
    config.add_cleanup(lambda: cluster.remove_folder(config.run_folder))


def pytest_configure_node(node):
    node.workerinput["run_folder"] = str(node.config.run_folder)


def is_thorough(item):
    """A marker with keywords holds only for the cases in which each named parameter has one of the listed values."""
    return any(
        all(item.callspec.params[name] in values for name, values in marker.kwargs.items())
        for marker in item.iter_markers("thorough")
    )


def group_of(item):
    marker = item.get_closest_marker("xdist_group")
    return marker and marker.args[0]


def in_running_order(items):
    """What needs no image comes first, and what needs the CPU image last, so that tests run while images are built.

    A group stays together, and comes before the single tests of its kind, which then fill the gaps at the end.
    """
    units = {}
    for item in items:
        units.setdefault(group_of(item) or item, []).append(item)

    def place(unit):
        wants_cpu_image = any(item.get_closest_marker(name) for item in unit for name in ("tensorflow", "framework"))
        wants_an_image = any("built" in item.fixturenames for item in unit)
        return wants_cpu_image, wants_an_image, not group_of(unit[0])

    return [item for unit in sorted(units.values(), key=place) for item in unit]


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=list(filter(is_thorough, items)))
        items[:] = [item for item in items if not is_thorough(item)]
    for item in items:
        if "cpu_image" in item.fixturenames:
            item.add_marker(pytest.mark.tensorflow)
        if "built" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    yield  # to -m and -k
    items[:] = in_running_order(items)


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
    """Builds one of the tests' images with whichever builder this machine has, and gives its path."""
    needs.need(any(map(needs.has_runtime, ("docker", "enroot", "bwrap"))), "no container runtime works here")
    needs.need(bootstrap.available_tool(), "a base image needs mmdebstrap or debootstrap: tests use no public registry")
    return functools.cache(images.build)


@pytest.fixture(scope="session")
def bare_image(built):
    """Debian's base system: no Python and no sshd."""
    return built("bare")


@pytest.fixture(scope="session")
def tiny_image(built):
    """Python, Open MPI and OpenSSH."""
    return built("tiny")


@pytest.fixture(scope="session")
def cpu_image(built):
    """TensorFlow and Horovod, from containers/cpu.yaml."""
    return built("cpu")


@pytest.fixture(scope="session")
def hosts(tmp_path_factory, built):
    """`login`, where the user sits and the images are; and the nodes `a`, `b` and `c`, which see none of its files.

    On b, python3 is Python 3.6 if this machine has one, and Apptainer is called singularity.
    """
    needs.need(not cluster.unavailable(), cluster.unavailable() or "")
    docker = needs.has_runtime("docker") and bool(cluster.find("dockerd"))
    images.STORE.mkdir(parents=True, exist_ok=True)
    with cluster.Cluster(tmp_path_factory.mktemp("cluster"), ["login", "a", "b", "c"]) as made:
        made.has_docker = docker
        made.add("login", exposed=[images.STORE, *needs.conda_prefixes()])
        for name in "abc":
            made.add(name, docker, python=needs.python36() if name == "b" else None, exposed=needs.conda_prefixes())
            made[name].give_apptainer("singularity" if name == "b" else "apptainer")
        yield made


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """What pip can install hvdctr from: `wheel` and `git`."""
    return packaging.sources(tmp_path_factory.mktemp("sources"))


@contextlib.contextmanager
def serving_as_ngc(folder, image):
    needs.program("docker-registry")
    with DockerRegistry(folder) as registry:
        standin.push_ngc_stand_in(registry, image, "21.06-tf1-py3", "23.03-tf1-py3", "25.02-tf2-py3")
        yield registry
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def ngc(tmp_path_factory, cpu_image):
    """A registry that serves the NGC stand-in as nvidia/tensorflow, under the tags that the docs use."""
    with serving_as_ngc(tmp_path_factory.mktemp("ngc"), cpu_image) as registry:
        yield registry


@pytest.fixture(scope="session")
def tiny_ngc(tmp_path_factory, tiny_image):
    """The same, with a stand-in that has all of NGC's traits but TensorFlow and Horovod."""
    with serving_as_ngc(tmp_path_factory.mktemp("tiny-ngc"), tiny_image) as registry:
        yield registry
