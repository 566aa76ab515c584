"""docs/walkthroughs.md and docs/python.md, on ssh hosts. Those for Slurm and Kubernetes are with their other tests."""

import json
import sys

import pytest

from tests.cluster.conftest import need_runtime
from tests.harness import manual, needs, promises
from tests.harness.cluster import REPOSITORY
from tests.harness.command import hvdctr

TRAIN = (REPOSITORY / "examples/train.py").read_text().replace("type=int, default=5)", "type=int, default=1)")


@pytest.fixture
def follow(login, tmp_path):
    """Runs a script in a folder that all hosts see."""
    folder = f"/home/shared/{tmp_path.name}"
    login.write(f"{folder}/train.py", TRAIN)
    yield lambda *script: login.run("sh", "-ec", "".join(script), cwd=folder)
    login.run("rm", "-r", folder)


@pytest.mark.tensorflow
@pytest.mark.xdist_group("cpu-image-in-docker")
@pytest.mark.thorough
def test_two_docker_hosts(cluster, follow, image):
    need_runtime(cluster, "docker")

    done = follow(*manual.walk("Two Docker hosts", {"/shared/": "/home/shared/", "ngc-tf2": image}))

    assert ("[0] 64/64 - " in done.stdout, "warning: " in done.stderr) == (True, False)
    assert "a: mpirun " in done.stderr
    assert (cluster.leftovers(), cluster["login"].path(".config/hvdctr").exists()) == ([], False)


@pytest.mark.thorough
@pytest.mark.xdist_group("ngc")
def test_two_enroot_hosts(cluster, follow, ngc, tmp_path):
    need_runtime(cluster, "enroot")
    hvdctr(f"import docker://{ngc.address}#nvidia/tensorflow:21.06-tf1-py3", cwd=cluster.shared / tmp_path.name)

    done = follow(*manual.walk("Two enroot hosts", {"/scratch": "/home/shared"}))

    assert [line for line in done.stderr.splitlines() if "warning: " in line] == ["warning: -np 4 leaves b idle"]
    assert done.stdout.count("[0] 32/32 - ") == 2


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_a_job_that_converges_on_one_host_only(cluster, follow, image, shared):
    ours = {
        "ngc-tf2": f"{image} --runtime {need_runtime(cluster, 'bwrap')}",
        "https://github.com/tensorflow/benchmarks.git": shared(needs.checkout("tensorflow/benchmarks")),
        "--model=resnet50": "--model=trivial --device=cpu --data_format=NHWC",
    }
    shown = (REPOSITORY / "docs/walkthroughs.md").read_text().split("```\n")[-2]

    done = follow(*manual.walk("A job that converges", ours))

    assert "This cluster trains correctly" in done.stdout
    assert all(line in done.stderr for line in shown.splitlines()), done.stderr


def test_the_python_example(cluster, login, image):
    (script,) = manual.blocks((REPOSITORY / "docs/python.md").read_text(), "python")
    script = script.replace('api.build("ngc-tf2")', repr(str(image)))
    script = script.replace("sync=True", f"sync=True, runtime={need_runtime(cluster, 'bwrap')!r}")
    train = "import os; print(os.environ['SEED']); assert os.uname()[1] == 'a', 'not here'"
    login.write("work/mine/train.py", train)
    notebook = "import io, sys; sys.stdout = io.StringIO()\n"

    done = login.run(
        sys.executable, "-c", f"{notebook}{script}sys.__stdout__.write(sys.stdout.getvalue())", cwd="work/mine"
    )

    assert "[1] 7\n" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("b rank 1 raised AssertionError: not here mend that error")


def test_the_json_of_commands_that_reach_hosts(cluster, login, image):
    with_runtime = f"{image} --runtime {need_runtime(cluster, 'bwrap')}"
    for command, more in {
        "keys distribute": "",
        "images stage": with_runtime,
        "start-worker": f"--image {with_runtime}",
        "doctor": "python absent.py",
        "stop-worker": "",
    }.items():
        done = login.hvdctr(f"{command} -H a,b --json {more}", cwd="work", status=int(command == "doctor"))

        result = json.loads(done.stdout)
        for host in result["hosts"] if command == "doctor" else ():
            host["facts"] = {}  # these are for a bug report, and depend on the host
        promises.keys_kept(command, result)
