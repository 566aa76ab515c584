"""Workers that an earlier release started, and images that it built, after hvdctr is upgraded."""

import json
import subprocess

import pytest

from tests.cluster.conftest import assert_allreduce
from tests.harness import needs
from tests.harness.cluster import REPOSITORY, UID
from tests.harness.command import output

RELEASE = "fe2ce84ddd1f03bbab2ba6875ebcffe0adf46f80"


@pytest.fixture(scope="session")
def released(hosts):
    """The variables with which `hvdctr` on a test host is that release."""
    git = [needs.program("git"), "-C", REPOSITORY]
    if subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True).returncode:
        pytest.skip(f"this copy of the source lacks the history: it has no commit {RELEASE[:7]}")
    archive = hosts.shared / "released.tar"
    output(*git, "archive", "--prefix=released/", "-o", archive, RELEASE, "hvdctr", "containers")
    hosts["login"].run("tar", "-xf", archive.name, cwd="/home/shared")
    env = {"PYTHONPATH": "/home/shared/released"}
    found = hosts["login"].run("python3", "-c", "import hvdctr; print(hvdctr.__file__)", env=env)
    assert found.stdout == "/home/shared/released/hvdctr/__init__.py\n"
    return env


@pytest.mark.parametrize("runtime", ["docker", "enroot", "bwrap"], indirect=True)
def test_a_worker_of_the_release_is_used_recognised_and_stopped(cluster, login, start, released, runtime):
    line = "-H a,b --mount /home/shared --env OWN=kept"
    assert start(line, runtime=runtime, env=released).stdout.count("worker ready") == 2
    assert login.path("/home/shared/released/hvdctr/cli/__pycache__").exists()  # so it was the release that ran
    servers = [cluster[name].running("sshd -De -f /run/hvdctr").keys() for name in "ab"]

    again = start(line, runtime=runtime)
    done = login.hvdctr("launch -H a:2,b:2 python mpi_allreduce.py", cwd="work")

    assert again.stdout.splitlines() == [f"{host}: worker already running on port 12345 ({runtime})" for host in "ab"]
    assert_allreduce(done, UID)
    assert "warning:" not in again.stderr + done.stderr
    assert login.hvdctr("launch -H b printenv OWN", cwd="work").stdout == "[0] kept\n"
    assert all(servers)
    assert [cluster[name].running("sshd -De -f /run/hvdctr").keys() for name in "ab"] == servers

    assert login.hvdctr("stop-worker -H a,b").stdout.count("stopped") == 2

    assert cluster.leftovers() == []


def test_an_image_that_the_release_built_and_staged_is_used_and_changed(login, released, bare_image):
    needs.runtime("bwrap")
    home = {"HVDCTR_HOME": "/home/shared/upgraded"}

    def build(text, env):
        login.write("work/old.yaml", f"base: {bare_image}\nsteps: [env: {{TEXT: {text}}}]")
        login.hvdctr("build work/old.yaml --builder bwrap", env=env)

    def stage(env):
        return json.loads(login.hvdctr("images stage old --runtime bwrap --json", env=env).stdout)["hosts"][0]["source"]

    build("first", home | released)
    stage(home | released)

    assert stage(home) is None
    build("second", home)
    assert stage(home) == "changes"
    login.run("rm", "-rf", home["HVDCTR_HOME"])
