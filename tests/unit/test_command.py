import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hvdctr import remote, workloads
from tests.harness import needs
from tests.harness.command import has_crashed, hvdctr, output, refused


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--image gone.sqsh", "there is no image at gone.sqsh"),
        ("--image cpuu", "there is no image 'cpuu'"),
        ("--runtime bwrap", "there is no image to start"),
        ("--image cpu --gpus 1 --gpu-ids 0", "both choose the GPUs"),
        ("--image cpu --runtime none", "starts no image"),
    ],
)
def test_start_worker_refuses(line, words):
    refused(hvdctr(f"start-worker {line}", status=None), words)


@pytest.mark.parametrize(
    "line", ["start-worker --image cpu -H a,b", "stop-worker -H a,b", "keys distribute -H a,b", "launch -H a,b true"]
)
def test_a_dry_run_touches_nothing(home, line):
    verb, _, rest = line.partition(" -")

    plan = json.loads(hvdctr(f"{verb} --dry-run --json -{rest}", env={"PATH": ""}).stdout)

    assert len(plan["hosts"]) == 2
    assert not home.exists()


def test_many_ranks_are_started_without_the_threads_that_can_hang_mpirun():
    argv = json.loads(hvdctr("launch --dry-run --json -H a:256 true").stdout)["argv"]

    assert int(argv[argv.index("odls_base_cutoff") + 1]) > 256


def test_the_harness_recognises_a_crash():
    script = "import hvdctr.images.store as store; store.records = None; import hvdctr.__main__"

    done = subprocess.run([sys.executable, "-c", script, "images", "list"], capture_output=True, text=True)

    assert has_crashed(done.stderr), done.stderr


@pytest.mark.parametrize("package", [remote, workloads], ids=lambda package: package.__name__)
def test_all_that_is_sent_to_other_machines_loads_on_python_3_6(package):
    needs.conda("python3.6")
    folder = Path(package.__path__[0])
    names = [".".join(path.relative_to(folder.parents[1]).with_suffix("").parts) for path in folder.rglob("*.py")]
    script = "import importlib, sys; print(len([importlib.import_module(name) for name in sys.argv[1:]]))"

    assert int(output(needs.python36(), "-BSc", script, *names, cwd=folder.parents[1])) == len(names) > 15


def test_a_launch_on_running_workers_loads_no_heavy_library():
    argv = [sys.executable, "-X", "importtime", "-m", "hvdctr", "launch", "-H", "localhost", "-p", "1", "true"]

    said = subprocess.run(argv, capture_output=True, text=True).stderr

    loaded = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "hvdctr.launch.lifecycle" in loaded
    assert not loaded & {"docker", "httpx", "pydantic", "rich", "sh", "typer", "yaml"}


def test_a_reader_that_has_left_gets_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)

    done = subprocess.run([sys.executable, "-m", "hvdctr", "launch", "--help"], stdout=writing, stderr=subprocess.PIPE)

    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")
