"""The NGC stand-in, from the registry to a job; and images that enroot itself made."""

import json
import os
import shutil
import subprocess

import pytest

from hvdctr.images.store import LocalImage
from tests.cluster.conftest import DATA
from tests.harness import cluster, needs, standin, trees
from tests.harness.command import hvdctr, output
from tests.harness.layers import file, layer
from tests.harness.registries import DockerRegistry, free_port

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
NAME = "nvidia+tensorflow+23.03-tf1-py3"


@pytest.fixture(scope="module")
def user(tmp_path_factory, ngc):
    """An ordinary user without Docker, on a host that reaches the registry, who has imported the stand-in."""
    needs.need(not cluster.unavailable(), cluster.unavailable() or "")
    with cluster.Cluster(tmp_path_factory.mktemp("ngc-user"), []) as made:
        host = made.add("workstation")
        host.hvdctr(f"import docker://{ngc.address}#nvidia/tensorflow:23.03-tf1-py3")
        yield host


def test_the_stand_in_has_ngcs_traits(user):
    found = json.loads(user.hvdctr(f"images inspect --json {NAME}").stdout)

    versions = [found[name] for name in ("tensorflow", "horovod", "cuda", "open_mpi", "sshd", "ssh")]
    assert versions == ["2.15.1", "0.28.1", "12.1.0.023", "4.1.4", False, False]
    assert len(list(user.path(".cache/hvdctr/layers").iterdir())) == standin.NGC_LAYERS
    assert trees.text(user.path(f"{NAME}.sqsh"), "/usr/bin/mpirun") is None


def test_enroot_starts_what_we_imported(user):
    needs.runtime("enroot")
    env = standin.enroot_env(f"{cluster.HOME}/enroot")
    user.run("enroot", "create", f"{NAME}.sqsh", env=env)

    said = user.run("enroot", "start", NAME, "sh", "-c", "pwd; mpirun --version", env=env).stdout.splitlines()

    assert said[:3] == [standin.BANNER, "/workspace", "mpirun (Open MPI) 4.1.4"]
    user.run("enroot", "remove", "--force", NAME, env=env)


def test_an_ngc_recipe_without_docker_gives_an_image_that_trains(user):
    needs.runtime("bwrap")
    user.write("work/allreduce.py", (DATA / "allreduce.py").read_text())
    port = free_port()

    user.hvdctr(f"build ngc-tf1 --base {NAME}")
    user.hvdctr(f"start-worker --image ngc-tf1 --port {port}", cwd="work")
    done = user.hvdctr(f"launch -np 2 -p {port} python allreduce.py", cwd="work")
    user.hvdctr(f"stop-worker --port {port}")

    assert done.stdout.count("sum=11..11") == 2
    assert standin.BANNER not in done.stdout


def test_an_ngc_recipe_with_docker(ngc, home):
    needs.runtime("docker")
    base = f"{ngc.address}/nvidia/tensorflow:25.02-tf2-py3"
    before = set(output("docker", "images", "--quiet").split())
    try:
        hvdctr(f"build ngc-tf2 --base {base} -t hvdctr-test-ngc")
        found = json.loads(hvdctr("images inspect --json hvdctr-test-ngc").stdout)
        banner = output("docker", "run", "--rm", "--network=none", "hvdctr-test-ngc", "mpirun", "--version")
    finally:
        made = [each for each in dict.fromkeys(output("docker", "images", "--quiet").split()) if each not in before]
        subprocess.run(["docker", "rmi", "--force", *made], capture_output=True)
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
