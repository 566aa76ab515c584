"""Looking into jobs on ssh hosts. Slurm's and Kubernetes' tests have theirs."""

import json

import pytest

from tests.cluster.conftest import need_runtime
from tests.harness import hangs, hardware, jobs, terminal
from tests.harness.cluster import eventually
from tests.harness.command import refused

SHARED_STATE = {"env": {"XDG_STATE_HOME": "/home/shared/inside"}}


@pytest.mark.thorough(runtime=["enroot"])
def test_a_job_under_mpirun(cluster, login, image, runtime):
    line = f"launch --image {image} --runtime {runtime} -H a:2,b --name odd --detach --stdin python -c"

    login.hvdctr(line, jobs.WAITS)

    jobs.look_into(login, "odd", "b")
    assert "PMIX_RANK" not in login.hvdctr("exec env").stdout
    jobs.end_by_input(login, "odd")
    eventually(lambda: not cluster.leftovers())


def test_from_another_machine_but_not_by_another_user(cluster, login, image):
    line = f"launch --image {image} --runtime {need_runtime(cluster, 'bwrap')} -H a,b --skip-check gpus"
    with hardware.gpus(cluster["a"], 1, used=3):
        login.hvdctr(f"{line} --name far --detach python -c", "import time; time.sleep(600)", **SHARED_STATE)
        try:
            rows = json.loads(cluster["c"].hvdctr("top --json", **SHARED_STATE).stdout)["ranks"]
            copied = cluster["c"].hvdctr("exec --host b cat", input="x" * 2_000_000, **SHARED_STATE).stdout
            path = json.loads((cluster.shared / "inside/hvdctr/running/far/job.json").read_text())["socket"]
            connect = f"import socket; socket.socket(socket.AF_UNIX).connect({path!r})"
            stranger = login.run(
                "setpriv", "--reuid=4343", "/usr/bin/python3", "-c", connect, root=True, cwd="/", status=1
            )
        finally:
            login.hvdctr("delete far", **SHARED_STATE)

    assert [(each["gpu_percent"], each["gpu_memory_bytes"]) for each in rows] == [(87, 3 << 20), (None, None)]
    assert len(copied) == 2_000_000
    assert "PermissionError" in stranger.stderr


def test_a_shell_in_a_new_worker_keeps_what_is_written(cluster, login, image):
    line = f"hvdctr shell --image {image} --runtime {need_runtime(cluster, 'bwrap')} -H b --sync --collect notes"

    with terminal.running(login.command(*line.split(), cwd="work")) as user:
        user.type("echo on=$(hostname) rank=$RANK. >notes; cat notes; exit 4\r")
        user.expect("on=b rank=.")

        assert user.process.wait(60) == 4
    assert login.path("work/notes").read_text() == "on=b rank=.\n"
    eventually(lambda: not cluster.leftovers())
    refused(login.hvdctr("shell --sync", status=2), "--image")


@pytest.mark.framework
@pytest.mark.thorough(
    case=["horovod lock --gloo", "horovod stop --launcher=horovodrun", "pytorch skip --launcher=torchrun"]
)
@pytest.mark.parametrize(
    "case",
    [
        *("horovod skip --launcher=mpirun", "horovod lock --gloo", "horovod stop --launcher=horovodrun"),
        *("pytorch loader --launcher=torch", "pytorch skip --launcher=torchrun"),
    ],
)
def test_a_hang_names_its_rank_and_its_line(cluster, login, built, unpacked, case):
    framework, kind, launcher = case.split()
    for host in cluster.hosts.values():
        host.run("cp", hangs.SCRIPT, "work")
    image = unpacked(built("cpu" if framework == "horovod" else framework))
    line = (
        f"launch --image {image} --runtime {need_runtime(cluster, 'bwrap')} -H a:2,b {launcher} --progress-timeout 12"
    )

    done = login.run(
        *f"timeout 300 hvdctr {line} python hanging.py {framework} {kind} 1 3".split(), cwd="work", status=1
    )

    assert hangs.blamed(done.stderr) == ("1", kind), done.stderr
