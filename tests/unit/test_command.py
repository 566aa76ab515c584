import json

import pytest

from tests.harness import needs
from tests.harness.cluster import REPOSITORY
from tests.harness.command import hvdctr, output, refused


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


def test_all_that_is_sent_to_nodes_loads_on_python_3_6():
    needs.conda("python3.6")
    names = [
        ".".join(path.relative_to(REPOSITORY / "hvdctr").with_suffix("").parts)
        for each in ("node", "workloads")
        for path in REPOSITORY.glob(f"hvdctr/{each}/**/*.py")
    ]
    script = "import importlib, sys; print(len([importlib.import_module(name) for name in sys.argv[1:]]))"

    assert int(output(needs.python36(), "-BSc", script, *names, cwd=REPOSITORY / "hvdctr")) == len(names) > 20
