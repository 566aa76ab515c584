"""The workers, images, jobs and examples of an earlier release, after hvdctr is upgraded."""

import json
import re
import subprocess
import sys

import pytest

from tests.cluster.conftest import assert_allreduce, need_runtime
from tests.harness import jobs, manual, needs
from tests.harness.cluster import REPOSITORY, UID, eventually
from tests.harness.command import output

RELEASE = "fe2ce84ddd1f03bbab2ba6875ebcffe0adf46f80"


@pytest.fixture(scope="session")
def released(hosts):
    """The variables with which `hvdctr` on a test host is that release."""
    git = [needs.program("git"), "-C", REPOSITORY]
    if subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True).returncode:
        pytest.skip(f"this copy of the source lacks the history: it has no commit {RELEASE[:7]}")
    archive = hosts.shared / "released.tar"
    output(*git, "archive", "--prefix=released/", "-o", archive, RELEASE, "hvdctr", "containers", "docs", "examples")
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


def test_jobs_of_the_release_are_followed_stopped_and_deleted(cluster, login, released, image):
    line = f"launch --image {image} --runtime {need_runtime(cluster, 'bwrap')} -H a,b --sync"
    login.hvdctr(f"{line} --name failed sh -c 'echo last words; exit 3'", cwd="work", env=released, status=3)
    login.hvdctr(f"{line} --name running --detach sh -c 'echo up; sleep 600'", cwd="work", env=released)
    before = json.loads(login.hvdctr("get failed --json", env=released).stdout)

    now = jobs.described(login, "failed")
    assert [each.pop("port") for each in now["instances"]] == [None] * 3
    assert now.items() >= before.items()
    assert "last words" in login.hvdctr("logs failed").stdout
    assert eventually(lambda: login.hvdctr("logs running --rank 1").stdout) == "[1] up\n"
    login.hvdctr("stop running")
    assert jobs.described(login, "running")["status"] == "stopped"

    login.hvdctr("delete failed running")

    eventually(lambda: not cluster.leftovers(), 15)


def test_the_releases_python_example_runs(cluster, login, released, image):
    (script,) = manual.blocks(login.path("/home/shared/released/docs/python.md").read_text(), "python")
    script = script.replace('api.build("ngc-tf2")', repr(str(image)))
    script = script.replace("sync=True", f"sync=True, runtime={need_runtime(cluster, 'bwrap')!r}")
    login.write("work/mine/train.py", "import os; os.mkdir('logs'); open('logs/seed', 'w').write(os.environ['SEED'])")

    done = login.run(sys.executable, "-c", script, cwd="work/mine")

    assert (done.stdout, login.path("work/mine/logs/seed").read_text()) == ("", "7")


def test_the_releases_job_files_and_recipes_mean_the_same(login, released):
    def printed(line, env):
        return login.hvdctr(line, cwd="/home/shared/released/examples", env=env).stdout

    for recipe in ("cpu", "ngc-tf1", "ngc-tf2"):
        line = f"build --print-dockerfile ../containers/{recipe}.yaml"
        before, now = (re.findall(r"(?m)^FROM .*|\S+==\S+", printed(line, env)) for env in (released, {}))
        assert before == now != []
    before, now = (json.loads(printed("launch --dry-run --json --job-file hosts.yaml", env)) for env in (released, {}))
    assert all(now[key] == before[key] for key in ("command", "image", "mounts"))
    assert "#SBATCH --nodes=2" in printed("submit slurm --dry-run --job-file slurm.yaml", {})
    assert "claimName: checkpoints" in printed("submit k8s --dry-run --job-file k8s.yaml", {})
