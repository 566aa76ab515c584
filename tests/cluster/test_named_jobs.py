"""`launch --detach`, and the commands that follow a job, on ssh hosts."""

import json
import os
import signal

import pytest

from tests.cluster.conftest import need_runtime
from tests.harness import jobs
from tests.harness.cluster import eventually
from tests.harness.command import refused


@pytest.fixture
def line(cluster, image):
    return f"launch --image {image} --runtime {need_runtime(cluster, 'bwrap')}"


@pytest.mark.tensorflow
def test_a_job_from_git_is_detached_followed_shown_and_deleted(cluster, login, line):
    commit = jobs.repository(login, "work/models")
    rest = "-H a,b --detach --name mine --tensorboard --sync-source models --sync-branch tuned"

    # Over a login that then ends.
    done = login.run("ssh", "localhost", f"cd work && hvdctr {line} {rest} python code/models/scalars.py 600")

    assert done.stdout == "mine\n"
    assert jobs.followed(login, "mine", 2) == [f"[{rank}] weight=0.5 gpus=None local=0" for rank in (0, 1)]
    job = jobs.described(login, "mine")
    assert (job["status"], job["commit"], job["digest"][:7]) == ("running", commit, "sha256:")
    assert [(each["role"], each["node"], each["ranks"]) for each in job["instances"]] == [
        ("launcher", "login", []),
        ("worker", "a", [0]),
        ("worker", "b", [1]),
    ]
    assert job["tensorboard"] in login.hvdctr("get mine").stdout
    assert login.hvdctr("tensorboard mine").stdout == f"{job['tensorboard']}\n"
    assert jobs.served_weight(login, job["tensorboard"]) == 0.5
    assert not cluster["a"].running(job["tensorboard"].split("/")[3])
    only_ssh = f"ip saddr {login.address} tcp dport != 22 drop"
    with cluster["a"].filtering(only_ssh), login.started("hvdctr", "tensorboard", "mine") as tunnel:
        assert jobs.served_weight(login, tunnel.stdout.readline().strip()) == 0.5
    assert login.hvdctr("logs mine --rank 1 --tail 1").stdout == "[1] weight=0.5 gpus=None local=0\n"
    assert login.hvdctr("list").stdout.splitlines()[1].split()[:3] == ["mine", "running", "ssh"]
    refused(login.hvdctr(f"{line} -H a --name mine true", status=1), "there is a job named mine already")

    login.hvdctr("delete mine")

    assert json.loads(login.hvdctr("list --json").stdout) == {"jobs": []}
    eventually(lambda: not cluster.leftovers(), 2)


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_tensorboard_after_the_job(cluster, login, line):
    cluster["a"].write("work/scalars.py", jobs.SCALARS)
    login.hvdctr(f"{line} -H a:2 --name over --logdir out python scalars.py 0", cwd="work")
    assert jobs.described(login, "over")["status"] == "succeeded"

    with login.started("hvdctr", "tensorboard", "over") as tensorboard:
        url = next(each for each in tensorboard.stderr if "http://" in each).split()[-1]

        assert jobs.served_weight(login, url) == 0.5
        os.kill(tensorboard.inner, signal.SIGINT)
        assert tensorboard.wait(30) == 130


def test_a_failure_is_recorded_and_a_refusal_is_not(login, line):
    name = login.hvdctr(f"{line} -H a --detach sh -c", "sleep 1; echo last; exit 7", cwd="work").stdout.strip()
    refused(login.hvdctr(f"{line} -H nowhere --detach true", status=1), "nowhere: ssh does not know")

    log = login.hvdctr(f"logs -f {name}").stdout

    assert "[0] last\nerror: a: rank 0 exited with status 7\n" in log
    (job,) = json.loads(login.hvdctr("list --json").stdout)["jobs"]
    assert (job["status"], job["exit_status"], job["error"]) == ("failed", 7, "a: rank 0 exited with status 7")


def test_a_record_tells_of_its_supervisors_death(cluster, login, line):
    login.hvdctr(f"{line} -H a,b --detach --name crash sleep 600", cwd="work")

    login.run("kill", "-9", *login.running("hvdctr launch"))

    eventually(lambda: jobs.described(login, "crash")["status"] == "lost")
    eventually(lambda: not cluster.leftovers(), 15)
    login.hvdctr("delete crash")


@pytest.mark.thorough
def test_memory_stays_flat_however_much_a_job_prints(login, line):
    def peak(megabytes):
        script = f"yes $(seq -s, 100) | head -c {megabytes}000000; echo; echo printed; sleep 600"
        login.hvdctr(f"{line} -H a --detach --name flood sh -c", script, cwd="work")
        eventually(lambda: "printed" in login.hvdctr("logs flood --tail 1").stdout, 120)
        (pid,) = login.running("hvdctr launch")
        status = login.path(f"/proc/{pid}/status").read_text()
        login.hvdctr("delete flood")
        return int(status.partition("VmHWM:")[2].split()[0])

    assert peak(150) < peak(1) + 20_000  # kB
