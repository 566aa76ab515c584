"""Jobs on a real Slurm, whose nodes accept no ssh login."""

import contextlib
import json
import os
import shutil

import pytest

from tests.cluster.conftest import need_runtime
from tests.cluster.test_direct_launchers import MEETS
from tests.harness import hardware, jobs, manual, needs, slurm, wheels
from tests.harness.cluster import REPOSITORY, eventually
from tests.harness.command import refused
from tests.harness.images import DATA

pytestmark = pytest.mark.xdist_group("slurm")
WHERE = {"cwd": "/home/shared/a job", "env": {"XDG_STATE_HOME": "/home/shared/state"}}


@pytest.fixture(scope="module")
def site(hosts):
    need_runtime(hosts, "bwrap")
    hosts["login"].write(f"{WHERE['cwd']}/scalars.py", jobs.SCALARS)
    with contextlib.ExitStack() as undo:
        undo.enter_context(slurm.running(hosts))
        for name in "ab":
            undo.enter_context(hardware.gpus(hosts[name], 2))
            undo.enter_context(hosts[name].filtering("tcp dport 22 reject with tcp reset"))
        yield


@pytest.fixture
def image(image, shared):
    """The nodes must see the file, so it is named from the job's folder."""
    shared(image)
    return f"../{image.name}"


@pytest.fixture
def submit(image, site, login):
    def submit(line, *more, **options):
        return login.hvdctr(f"submit slurm --image {image} --runtime bwrap {line}", *more, **WHERE | options)

    yield submit
    login.run("sh", "-c", "scancel --me; rm -rf /home/shared/state")
    eventually(lambda: not login.run("squeue", "-ah").stdout, 60)


def test_ranks_without_mpi_meet(login, submit):
    submit("--name direct --workers 2 --gpus 2 --launcher torch python -c", MEETS)

    assert "[0] [b'1', b'2', b'3']" in login.hvdctr("logs -f direct", **WHERE).stdout


@pytest.mark.parametrize("runtime", ["apptainer", "host"])
@pytest.mark.parametrize(("framework", "script"), [("cpu", "train.py --epochs 1"), ("pytorch", "train_pytorch.py")])
@pytest.mark.thorough(runtime=["apptainer"])
@pytest.mark.thorough(runtime=["host"], framework=["pytorch"])
@pytest.mark.framework
def test_a_named_cluster_trains(cluster, login, submit, built, shared, unpacked, workers, runtime, framework, script):
    image = built(framework)
    where = workers(image, runtime) if runtime == "host" else workers(shared(unpacked(image)), runtime)
    login.run("cp", REPOSITORY / "examples/train.py", DATA / "train_pytorch.py", DATA / "faulty.py", WHERE["cwd"])
    login.run("rm", "-rf", "checkpoints", cwd=WHERE["cwd"])
    login.hvdctr(f"clusters add campus {where} -H c --workers 2 --partition main --time 10 -x TF_CPP_MIN_LOG_LEVEL=2")

    login.hvdctr(f"submit slurm --cluster campus --name mine python {script}", **WHERE)
    login.hvdctr("clusters remove campus")

    log = login.hvdctr("logs -f mine", **WHERE).stdout
    job = jobs.described(login, "mine", **WHERE)
    assert (job["status"], [each["node"] for each in job["instances"]]) == ("succeeded", ["a", "a", "b"]), log
    assert "loss" in log or "[1] size=2 right=True" in log
    eventually(lambda: not cluster.leftovers(), 15)


def test_a_job_is_looked_into_from_the_login_node(login, submit):
    submit("--name odd --workers 2 --gpus 2 -np 3 --stdin python -c", jobs.WAITS)

    jobs.look_into(login, "odd", "b", **WHERE)

    jobs.end_by_input(login, "odd", **WHERE)


@pytest.mark.thorough
def test_packages_are_installed_before_the_job_is_queued_and_it_is_run_again(cluster, login, submit, tmp_path):
    wheel = shutil.copy(wheels.write(tmp_path, "mine", "1.0"), cluster.shared)
    login.write("/home/shared/added.yaml", f"pip: [../{os.path.basename(wheel)}]")

    assert "with pip" in submit("--name added --workers 2 --job-file ../added.yaml mine").stderr

    log = login.hvdctr("logs -f added", **WHERE).stdout
    assert ("[1] 1.0" in log, "with pip" in log) == (True, False)
    assert login.hvdctr("rerun", **WHERE).stdout == "added-2\n"
    assert "[1] 1.0" in login.hvdctr("logs -f added-2", **WHERE).stdout


@pytest.mark.tensorflow
def test_a_job_is_submitted_followed_shown_and_deleted(cluster, login, submit):
    commit = jobs.repository(login, "/home/shared/models")
    source = "--sync-source /home/shared/models --sync-branch tuned"

    done = submit(
        f"--name mine --workers 2 --gpus 1 --time 10 --partition main --comment 'a \"b\" #c' --tensorboard {source}",
        "mpirun --allow-run-as-root -x PATH python code/models/scalars.py 600",
    )

    assert done.stdout == "mine\n"
    lines = jobs.followed(login, "mine", 2, **WHERE)
    assert lines == ["[0] weight=0.5 gpus=GPU-a0 local=0", "[1] weight=0.5 gpus=GPU-b0 local=0"]
    job = jobs.described(login, "mine", **WHERE)
    assert (job["status"], job["commit"]) == ("running", commit)
    assert [each["node"] for each in job["instances"]] == ["a", "a", "b"]
    assert login.run("squeue", "-ho%i %k").stdout == f'{job["scheduler_id"]} a "b" #c\n'
    assert jobs.served_weight(login, job["tensorboard"]) == 0.5

    login.hvdctr("delete mine", **WHERE)

    assert login.run("squeue", "-h").stdout == ""
    eventually(lambda: not cluster.leftovers(), 15)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("--gres=gpu:2", ["a GPU-a0,GPU-a1"] * 2 + ["b GPU-b0,GPU-b1"] * 2),
        ("--gpus-per-node=1", ["a GPU-a0", "b GPU-b0"]),
        ("--gpus=3", None),
        ("--ntasks=3", ["a ", "a ", "b "]),
    ],
)
def test_in_an_allocation_each_gpu_gets_a_rank(submit, login, image, asked, expected):
    line = f"salloc -Q -N2 {asked} hvdctr launch --image {image} --runtime bwrap sh -c"

    done = login.run(*line.split(), 'echo "$(hostname) $CUDA_VISIBLE_DEVICES"', **WHERE)

    seen = sorted(each[4:] for each in done.stdout.splitlines())
    if expected:
        assert seen == expected
    else:  # Slurm chooses which node has two
        assert sorted(each.count("GPU") for each in seen) == [1, 2, 2]


@pytest.mark.parametrize(
    ("act", "state"), [("scancel --me", "stopped"), ("scontrol update jobid={} EndTime=now+1", "failed")]
)
@pytest.mark.thorough(state=["failed"])
def test_scancel_and_the_time_limit_leave_nothing(cluster, login, submit, act, state):
    submit("--name cut --nodes 2 sh -c", "trap '' TERM; setsid -f sleep 601; echo weight=; sleep 600")
    jobs.followed(login, "cut", 2, **WHERE)

    login.run(*act.format(jobs.described(login, "cut", **WHERE)["scheduler_id"]).split(), root=state == "failed")

    eventually(lambda: not login.run("squeue", "-h").stdout, 90)
    job = jobs.described(login, "cut", **WHERE)
    assert (job["status"], "TIMEOUT" in str(job["error"])) == (state, state == "failed")
    eventually(lambda: not cluster.leftovers(), 15)


def released(login, name):
    """Wait for a job to be requeued, and spare it the two minutes that Slurm then holds it back."""
    eventually(lambda: login.run("squeue", "-ho%T").stdout == "PENDING\n", 120)
    job = jobs.described(login, name, **WHERE)
    assert job["status"] == "pending"
    # A node refuses a job that it has ended within the same second.
    login.run("scontrol", "update", f"jobid={job['scheduler_id']}", "StartTime=now+3", "TimeLimit=30", root=True)


def until_logged(login, name, text, count):
    eventually(lambda: login.hvdctr(f"logs {name}", **WHERE).stdout.count(text) == count, 90)


@pytest.mark.parametrize("warning", ["by hand", "the time limit", "a preemption"])
@pytest.mark.thorough(warning=["the time limit", "a preemption"])
def test_a_job_is_warned_saves_and_goes_on_in_the_same_log(cluster, login, submit, warning):
    login.write(f"{WHERE['cwd']}/saving.py", (DATA / "saving.py").read_text())
    limit = 2 if warning == "the time limit" else 30
    submit(f"--name long --nodes 2 --time {limit} --max-restarts 1 --grace 8 python saving.py 3")
    until_logged(login, "long", "up 1", 2)

    if warning == "by hand":
        login.run("scancel", "--batch", "--signal=URG", "--name=long")
    elif warning == "a preemption":
        login.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    released(login, "long")

    assert login.path(f"{WHERE['cwd']}/saved-0").read_text() == "begun\nafter 1 SIGTERM\n"
    until_logged(login, "long", "up 2", 2)
    login.hvdctr("stop long", **WHERE)
    job = jobs.described(login, "long", **WHERE)
    cause = "Slurm has preempted it" if warning == "a preemption" else "it has reached Slurm's time limit"
    assert (job["status"], [each["cause"] for each in job["attempts"]]) == ("stopped", [cause, "it was stopped"])
    assert login.hvdctr("logs long", **WHERE).stdout.count("] saved") == 4
    eventually(lambda: not cluster.leftovers(), 15)


@pytest.mark.parametrize(
    ("launcher", "order"), [("mpirun", "woken again"), ("mpirun", "controller first"), ("torch", "all at once")]
)
def test_ranks_have_their_grace_when_slurm_signals_every_process(hosts, login, submit, launcher, order):
    login.write(f"{WHERE['cwd']}/saving.py", (DATA / "saving.py").read_text())
    submit(f"--name cut --nodes 2 --launcher {launcher} --max-restarts 1 --grace 20 python saving.py 5")
    until_logged(login, "cut", "up 1", 2)
    open_mpi = {name: hosts[name].running("mpirun --allow", "orted -") for name in "ab"}
    assert launcher != "mpirun" or all(open_mpi.values())

    if order == "controller first":
        login.run("sh", "-c", "scancel --me --batch --signal=TERM; sleep 0.3; scancel --me")
    else:
        login.run("scancel", "--me")
    if order == "woken again":  # as by a late SIGCONT of Slurm's, which also cuts Open MPI's sleeps short
        waking = 'for _ in 1 2 3; do sleep 0.2; kill -CONT "$@"; done; true'
        for name in "ab":
            hosts[name].run("sh", "-c", waking, "sh", *map(str, open_mpi[name]))

    log = login.hvdctr("logs -f cut", **WHERE).stdout
    assert log.count("] saved") == 2
    assert order == "controller first" or log.count("heard 15") == 2
    eventually(lambda: not login.run("squeue", "-h").stdout, 60)
    assert jobs.described(login, "cut", **WHERE)["status"] == "stopped"


def test_a_waiting_job_and_a_rejected_one(login, submit):
    submit("--name held --hold true")

    refused(submit("--partition nowhere true", status=1), "Slurm has rejected the job", "nvalid partition")
    refused(submit("--gpus 9 true", status=1), "Slurm has rejected the job", "sbatch: error: ")

    (job,) = json.loads(login.hvdctr("list --json", **WHERE).stdout)["jobs"]
    assert (job["name"], job["status"], job["reason"]) == ("held", "pending", "JobHeldUser")
    login.run("scontrol", "release", job["scheduler_id"])
    login.hvdctr("logs -f held", **WHERE)
    assert jobs.described(login, "held", **WHERE)["status"] == "succeeded"


def test_a_job_that_slurm_holds_after_its_exit_is_waiting(login, submit):
    submit("--name again --requeue sh -c", "echo weight=; sleep 600")
    jobs.followed(login, "again", 1, **WHERE)

    login.run("scontrol", "requeuehold", "State=SpecialExit", jobs.described(login, "again", **WHERE)["scheduler_id"])

    eventually(lambda: login.run("squeue", "-ho%T").stdout == "SPECIAL_EXIT\n", 60)
    assert jobs.described(login, "again", **WHERE)["status"] == "pending"
    login.hvdctr("delete --force again", **WHERE)  # the node may have been taken before it could be asked for results
    assert not login.run("squeue", "-h").stdout


@pytest.mark.tensorflow
def test_a_benchmark_is_submitted(login, submit):
    submit("--name fast --nodes 2 bench allreduce --max-size 1K --no-links --save fast.json")

    log = login.hvdctr("logs -f fast", **WHERE).stdout

    saved = json.loads(login.path(f"{WHERE['cwd']}/fast.json").read_text())
    assert (saved["ok"], saved["ranks"], "BUS BANDWIDTH" in log) == (True, 2, True)
    assert jobs.described(login, "fast", **WHERE)["status"] == "succeeded"


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_the_examples_job_file(login, submit):
    login.run("cp", REPOSITORY / "examples/train.py", REPOSITORY / "examples/slurm.yaml", WHERE["cwd"])
    submit("--name example --job-file slurm.yaml --gpus 1 --account none")
    assert login.run("squeue", "-ho%D %l %a").stdout == "2 1:00:00 none\n"

    assert "[0] Epoch 5/5" in login.hvdctr("logs -f example", **WHERE).stdout

    assert jobs.described(login, "example", **WHERE)["status"] == "succeeded"


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_the_walkthrough(login, submit, image, shared):
    checkout = shared(needs.checkout("tensorflow/benchmarks"))
    instead = {
        "https://github.com/tensorflow/benchmarks.git": checkout,
        "gpu:4 --cpus-per-gpu=8": "gpu:1 --cpus-per-gpu=2",
    }
    instead |= {"--image ngc-tf2": f"--image {image} --runtime bwrap", "--scaling": "--scaling --steps 2"}
    instead["--batch_size=64"] = "--batch_size=1 --num_batches=2 --num_warmup_batches=1"
    _, script = manual.walk("Benchmarks in an sbatch job", instead)

    said = login.run("sh", "-ec", script, **WHERE).stdout

    assert ("EFFICIENCY" in said, said.count("total images/sec: ")) == (True, 1)
    assert len(json.loads(login.path(f"{WHERE['cwd']}/synthetic.json").read_text())["by_rank"]) == 2


def test_results_are_collected_while_it_runs_and_after_it_is_killed(cluster, login, submit):
    """The nodes take no ssh login, so this goes through srun, and then through the shared folder."""
    where = WHERE | {"env": {"HVDCTR_HOME": "/home/shared/state"}}
    script = (
        "echo 1 >~/first.$(hostname); echo weight=; until [ -e go ]; do sleep 0.1; done; echo 2 >~/second; sleep 600"
    )
    arrived = cluster.shared / "a job/container-home"
    submit("--name kept --nodes 2 sh -c", script, env=where["env"])
    jobs.followed(login, "kept", 2, **where)

    login.hvdctr("collect kept", **where)
    assert sorted(each.name for each in arrived.iterdir()) == ["first.a", "first.b"]
    login.write(f"{WHERE['cwd']}/go", "")
    eventually(lambda: len(list(cluster.shared.glob("state/data/results/*/home/second"))) == 2)
    cluster["a"].run("kill", "-9", *cluster["a"].running("hvdctr launch"))
    eventually(lambda: not login.run("squeue", "-ah").stdout, 60)

    login.hvdctr("collect kept", **where)

    assert (arrived / "second").read_text() == "2\n"
    assert list(cluster.shared.glob("state/data/results/*")) == []
    login.run("rm", "-r", "go", "container-home", cwd=WHERE["cwd"])


def test_workers_are_staged_started_and_pruned_through_srun(cluster, login, image, site):
    """The worker outlives the command that started it, and its step ends with it."""
    script = f"""
        hvdctr images stage {image} -H a,b --runtime bwrap
        hvdctr start-worker --image {image} -H a,b --runtime bwrap
        sleep 1
        hvdctr launch -H a:1,b:1 hostname
        hvdctr stop-worker -H a,b
        while squeue -hs | grep -q hvdctr; do sleep 0.2; done
        HVDCTR_HOME=/tmp/unused hvdctr images prune -H b
    """

    done = login.run("salloc", "-N2", "timeout", "120", "sh", "-ec", script, **WHERE)

    assert {"[0] a", "[1] b", "b: stopped the worker on port 12345"} < set(done.stdout.splitlines())
    assert "b: freed" in done.stdout


def test_a_job_file_an_account_a_hidden_partition_and_the_users_filters(login, submit):
    text = "command: echo weight=$LEVEL; sleep 600\nenv: {LEVEL: 7}\nslurm: {nodes: 2, partition: secret}\n"
    login.write(f"{WHERE['cwd']}/job.yaml", text)
    filters = {"SQUEUE_PARTITION": "main", "SQUEUE_ACCOUNT": "other", "SCANCEL_PARTITION": "main"}
    where = WHERE | {"env": WHERE["env"] | filters}

    submit("--name hidden --job-file job.yaml --account lab")
    submit("--name held --job-file job.yaml --hold")
    login.write(f"{WHERE['cwd']}/job.yaml", "edited")

    assert jobs.followed(login, "hidden", 2, **where) == ["[0] weight=7", "[1] weight=7"]
    assert login.run("squeue", "-aho%a %P", "--name=hidden").stdout == "lab secret\n"
    assert [jobs.described(login, name, **where)["status"] for name in ("hidden", "held")] == ["running", "pending"]
    login.hvdctr("delete held hidden", **where)
    assert not login.run("squeue", "-ah").stdout
