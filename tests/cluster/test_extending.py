"""A new runtime and a new launcher need nothing but their class and their row. So does a dry run of them."""

import json
import re
import shlex
import sys

import pytest

from tests.harness.cluster import REPOSITORY
from tests.harness.command import has_crashed, refused


@pytest.fixture
def launch(login, tiny_image):
    def launch(line, *more, **options):
        argv = [sys.executable, REPOSITORY / "tests/data/toys.py", "launch", "--image", tiny_image, *shlex.split(line)]
        done = login.run(*argv, *more, cwd="work", **options)
        assert not has_crashed(done.stderr), done.stderr
        return done

    return launch


def test_a_job_runs_with_a_toy_runtime_and_a_toy_launcher(cluster, launch):
    script = '[ $RANK != 2 ] || sleep 2; echo "$RUNTIME $(hostname) $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR"'

    done = launch("--runtime chroot --launcher shell -H a:2,b:1 sh -c", script)

    places = enumerate(["a 0", "a 1", "b 0"])
    assert sorted(done.stdout.splitlines()) == [f"[{n}] chroot {at} 3 {cluster['a'].address}" for n, at in places]
    assert cluster.leftovers() == []


def test_a_failure_under_the_toys_is_named_and_ends_the_job(cluster, launch):
    script = "[ $RANK = 1 ] || sleep 600; python3 -c '1 / 0'"

    done = launch("--runtime chroot --launcher shell -H a:1,b:1 sh -c", script, status=1)

    refused(done, "b: rank 1 raised ZeroDivisionError")
    assert cluster.leftovers() == []


@pytest.mark.parametrize("launcher", ["mpirun", "shell"])
def test_a_run_carries_out_the_plan_that_a_dry_run_prints(launch, launcher):
    line = f"--runtime chroot --launcher {launcher} -H a:2,b:1 --port-range 20000-20099 -mca rmaps_base_verbose 0"

    planned = json.loads(launch(f"{line} --dry-run --json true").stdout)["argv"]
    said = launch(f"{line} --verbose true").stderr

    ran = shlex.split(re.search(rf"(?ms)^a: ({planned[0]} .*?)(?:\nb: sh|\Z)", said)[1])
    assert [word for word, wanted in zip(ran, planned, strict=True) if not wanted.startswith("<")] == [
        word for word in planned if not word.startswith("<")
    ]
