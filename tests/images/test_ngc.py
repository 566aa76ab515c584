"""The NGC stand-in, from the registry to a job; and images that enroot itself made."""

import contextlib
import json
import os
import shutil

import pytest

from hvdctr.images.store import LocalImage
from tests.harness import cluster, images, needs, standin, trees
from tests.harness.command import hvdctr, output
from tests.harness.layers import file, layer
from tests.harness.registries import DockerRegistry, free_port

pytestmark = pytest.mark.slow
NAME = "nvidia+tensorflow+23.03-tf1-py3"


@contextlib.contextmanager
def having_imported(folder, registry):
    """An ordinary user without Docker, on a host that reaches the registry, who has imported the stand-in."""
    needs.need(not cluster.unavailable(), cluster.unavailable() or "")
    with cluster.Cluster(folder, []) as made:
        host = made.add("workstation")
        host.hvdctr(f"import docker://{registry.address}#nvidia/tensorflow:23.03-tf1-py3")
        host.write("work/allreduce.py", (images.DATA / "allreduce.py").read_text())
        yield host


@pytest.fixture(scope="module")
def user(tmp_path_factory, ngc):
    with having_imported(tmp_path_factory.mktemp("ngc-user"), ngc) as host:
        yield host


@pytest.fixture
def tiny_user(tmp_path, tiny_ngc):
    with having_imported(tmp_path / "user", tiny_ngc) as host:
        yield host


@pytest.mark.xdist_group("ngc")
def test_the_stand_in_has_ngcs_traits(user):
    found = json.loads(user.hvdctr(f"images inspect --json {NAME}").stdout)

    versions = [found[name] for name in ("tensorflow", "horovod", "cuda", "open_mpi", "sshd", "ssh")]
    assert versions == ["2.15.1", "0.28.1", "12.1.0.023", "4.1.4", False, False]
    assert len(list(user.path(".cache/hvdctr/layers").iterdir())) == standin.NGC_LAYERS
    assert trees.text(user.path(f"{NAME}.sqsh"), "/usr/bin/mpirun") is None


@pytest.mark.xdist_group("ngc")
def test_the_stand_in_trains_as_it_comes(user):
    needs.runtime("bwrap")

    done = user.hvdctr(f"launch --image {NAME} -np 2 python allreduce.py", cwd="work")

    assert done.stdout.count("sum=11..11") == 2
    assert standin.BANNER not in done.stdout


@pytest.mark.xdist_group("tiny-ngc")
def test_enroot_starts_what_we_imported(tiny_user):
    needs.runtime("enroot")
    env = standin.enroot_env(f"{cluster.HOME}/enroot")
    tiny_user.run("enroot", "create", f"{NAME}.sqsh", env=env)

    said = tiny_user.run("enroot", "start", NAME, "sh", "-c", "pwd; mpirun --version", env=env).stdout.splitlines()

    assert said[:3] == [standin.BANNER, "/workspace", "mpirun (Open MPI) 4.1.4"]
    tiny_user.run("enroot", "remove", "--force", NAME, env=env)


@pytest.mark.xdist_group("ngc")
@pytest.mark.thorough
def test_an_ngc_recipe_without_docker_gives_an_image_that_trains(user):
    needs.runtime("bwrap")
    port = free_port()

    user.hvdctr(f"build ngc-tf1 --base {NAME}")
    user.hvdctr(f"start-worker --image ngc-tf1 --port {port}", cwd="work")
    done = user.hvdctr(f"launch -np 2 -p {port} python allreduce.py", cwd="work")
    user.hvdctr(f"stop-worker --port {port}")

    assert done.stdout.count("sum=11..11") == 2
    assert standin.BANNER not in done.stdout


@pytest.mark.xdist_group("tiny-ngc")
@pytest.mark.thorough
def test_an_ngc_recipe_with_docker(tiny_ngc, home):
    needs.runtime("docker")
    base = f"{tiny_ngc.address}/nvidia/tensorflow:25.02-tf2-py3"
    try:
        hvdctr(f"build ngc-tf2 --base {base} -t hvdctr-test-ngc")
        found = json.loads(hvdctr("images inspect --json hvdctr-test-ngc").stdout)
        banner = output("docker", "run", "--rm", "--network=none", "hvdctr-test-ngc", "mpirun", "--version")
    finally:
        images.remove_from_docker(base)
        shutil.rmtree(home, ignore_errors=True)

    assert (found["sshd"], found["ssh"], found["config"]["workdir"]) == (True, True, "/workspace")
    assert banner.splitlines()[:2] == [standin.BANNER, "mpirun (Open MPI) 4.1.4"]


def test_an_image_that_enroot_imported_is_ours_but_for_etc_rc(tmp_path):
    needs.program("enroot")
    needs.program("docker-registry")
    needs.root("enroot import")
    settings = standin.NGC_CONFIG | {"Cmd": ["it's", "two words"], "Volumes": {"/data": {}}}
    content = layer(
        file("usr/local/lib/python3.8/dist-packages/horovod-0.27.0.dist-info/METADATA"),
        file("usr/sbin/sshd", mode=0o011, uid=7),
        file("etc/passwd"),
    )
    with DockerRegistry(tmp_path / "registry") as registry:
        pushed = standin.push_layer(registry, "team/image", lambda stream: stream.write(content))
        standin.push_image(registry, "team/image", "1", [pushed], settings)
        name = f"docker://{registry.address}#team/image:1"
        output("enroot", "import", name, cwd=tmp_path, env=os.environ | standin.enroot_env(tmp_path))
        (tmp_path / "team+image+1.sqsh").rename(tmp_path / "theirs.sqsh")
        hvdctr(f"import {name}", cwd=tmp_path)
    theirs, ours = tmp_path / "theirs.sqsh", tmp_path / "team+image+1.sqsh"

    found = json.loads(hvdctr("images inspect --json", theirs).stdout)

    assert [found[key] for key in ("horovod", "cuda", "sshd", "compression")] == ["0.27.0", "12.1.0.023", True, "lzo"]
    assert LocalImage.at(theirs).info.config == LocalImage.at(ours).info.config.model_copy(update={"architecture": ""})
    one, other = (trees.describe(trees.unsquashed(image, image.with_suffix(""))) for image in (theirs, ours))
    assert {path: each[:2] for path, each in one.items()} == {path: each[:2] for path, each in other.items()}
    assert {path for path in one if one[path].content != other[path].content} == {"etc/rc", "etc/rc.local"}
