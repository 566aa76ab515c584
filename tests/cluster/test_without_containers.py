"""`--runtime host`. With `pytest --runtime host`, the tests of faults and restarts run that way too."""

import json
import os
import signal

import pytest

from tests.cluster.conftest import assert_allreduce
from tests.cluster.test_failures import verdict
from tests.harness import needs
from tests.harness.cluster import HOME, PATH, UID, eventually
from tests.harness.command import refused, warned


@pytest.fixture
def launch(login, image, workers):
    def launch(line, *more, verb="launch", cwd="work", **options):
        return login.hvdctr(f"{verb} {workers(image, 'host')} {line}", *more, cwd=cwd, **options)

    return launch


@pytest.fixture
def in_own_environment(cluster, login):
    """Each host has a virtual environment of its own at one path, with these packages."""

    def launch(packages, **options):
        for name, versions in packages.items():
            cluster[name].run(needs.conda("openmpi4") / "bin/python", "-m", "venv", "--without-pip", "work/env")
            for each in versions.split():
                cluster[name].run("mkdir", "-p", f"work/env/lib/python3.11/site-packages/{each}.dist-info")
        env = {"VIRTUAL_ENV": f"{HOME}/work/env", "PATH": f"{HOME}/work/env/bin:{PATH}"}
        return login.hvdctr("launch --runtime host --launcher torch -H a,b true", cwd="work", env=env, **options)

    return launch


def test_ranks_run_in_the_active_environment(cluster, launch):
    look = "import json, os, sys; print(json.dumps([sys.prefix, *map(os.getenv, ['ODD', 'HOME', 'DISPLAY'])]))"

    done = launch("-H a python -c", look, env={"ODD": "$(x) 'y'\n", "DISPLAY": ":0"})

    assert json.loads(done.stdout[4:]) == ["/home/shared/environment-tiny", "$(x) 'y'\n", HOME, None]
    assert_allreduce(launch("-H a:2,b:2 python mpi_allreduce.py"), UID)
    assert cluster.leftovers() == []


def test_a_copy_is_sent_a_failed_job_is_restarted_and_its_results_come_back(cluster, login, launch):
    login.write("work/sub/lib/mine.py", "print('the copy')")
    cluster["b"].write("work/sub/lib/mine.py", "print('stale')")
    script = "python -c 'import mine'; [ $HVDCTR_ATTEMPT = 2 ] && cat out/0 || { mkdir out; echo saved >out/$RANK; "
    script += "sleep 1; exit 3; }"
    line = "-H a,b --launcher torch --sync --workdir sub --collect sub/out --max-restarts 1 sh -c"

    done = launch(line, script, env={"PYTHONPATH": f"{HOME}/work/sub/lib"})

    assert sorted(line[4:] for line in done.stdout.splitlines()) == ["saved"] * 2 + ["the copy"] * 4
    assert login.path("work/sub/out/1").read_text() == "saved\n"
    assert cluster.leftovers() == []


def test_what_is_written_on_a_host_without_the_folder_is_kept(login, launch):
    login.run("mkdir", "work/only-here")

    launch("-H a sh -c", "echo saved >result", cwd="work/only-here")

    login.hvdctr("collect", cwd="work/only-here")
    assert [each.read_text() for each in login.path("work/only-here").rglob("result")] == ["saved\n"]


def test_a_failure_is_explained(launch):
    done = launch("-H a,b sh -c", '[ "$OMPI_COMM_WORLD_RANK" = 0 ] && sleep 600; python -c 1/0', status=1)

    assert verdict(done.stderr).startswith("error: b: rank 1 raised ZeroDivisionError")
    refused(launch("-H a python missing.py", status=1), "a: the host cannot read missing.py")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_however_it_ends(cluster, login, image, workers, ending):
    line = f"hvdctr launch {workers(image, 'host')} -H a,b --grace 1 sh -c"
    with login.started(*line.split(), "trap '' TERM; setsid -f sleep 601; echo up; sleep 600", cwd="work") as job:
        assert ["up" in job.stdout.readline() for _ in "ab"] == [True] * 2

        os.kill(job.inner, ending)

        job.wait(30)
    eventually(lambda: not cluster.leftovers(), 15)


def test_a_host_that_lacks_the_environment_or_has_other_versions_is_named(cluster, in_own_environment):
    done = in_own_environment({"login": "torch-2.3.0 six-1.0", "a": "torch-2.3.0 six-1.0"}, status=1)
    refused(done, f"error: b: it lacks the virtual environment: there is no {HOME}/work/env")

    refused(
        in_own_environment({"b": "six-1.0"}, status=1), "b: its environment has no torch, and yours has torch 2.3.0"
    )

    done = in_own_environment({"b": "torch-2.3.0", "a": "six-1.1"})
    warned(done, "a: its environment has six 1.1, and yours has six 1.0")
    assert cluster.leftovers() == []


def test_a_host_that_lacks_a_module_is_named(cluster, login):
    for name in ("login", "a"):
        cluster[name].run("mkdir", "-p", "work/CUDA/12.2/lib64")
    env = {"LOADEDMODULES": "gcc/12:cuda/12.2", "LD_LIBRARY_PATH": f"{HOME}/work/CUDA/12.2/lib64"}

    done = login.hvdctr("launch --runtime host --launcher torch -H a,b true", cwd="work", env=env, status=1)

    refused(done, "error: b: it lacks the module cuda/12.2")


def test_workers_that_stay_and_doctor(login, launch):
    launch("-H a,b", verb="start-worker")

    assert_allreduce(login.hvdctr("launch -H a:2,b:2 python mpi_allreduce.py", cwd="work"), UID)
    assert "FAIL" not in launch("-H a,b", verb="doctor").stdout


@pytest.mark.tensorflow
@pytest.mark.thorough
def test_a_benchmark_trains_with_tensorflow_and_horovod(launch):
    done = launch("-H a,b --steps 10 --json -x TF_CPP_MIN_LOG_LEVEL=2", verb="bench convergence")

    assert json.loads(done.stdout)["ranks"] == 2
