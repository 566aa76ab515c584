"""Real PyTorch, JAX and TensorFlow jobs without MPI, on the awkward hosts."""

import json
import re

import pytest

from hvdctr.settings import torchrun_flags
from tests.cluster.conftest import assert_trained, need_runtime
from tests.cluster.test_failures import verdict
from tests.harness import promises
from tests.harness.cluster import find
from tests.harness.images import DATA

pytestmark = [pytest.mark.xdist_group("frameworks"), pytest.mark.framework]
FLAGS = {"tensorflow": "--launcher tensorflow -x TF_CPP_MIN_LOG_LEVEL=2"}  # its image has mpirun


@pytest.fixture
def run(cluster, login, built, unpacked, workers):
    for host in cluster.hosts.values():
        host.run("cp", DATA / "faulty.py", *DATA.glob("train_*.py"), "work")

    def run(framework, line, *more, verb="launch", runtime=None, **options):
        image = unpacked(built("cpu" if framework == "tensorflow" else framework))
        where = f"{workers(image, runtime)} {FLAGS.get(framework, '')}"
        return login.hvdctr(f"{verb} {where} {line}", *more, cwd="work", **options)

    return run


@pytest.mark.parametrize(
    ("framework", "said"),
    [("pytorch", "PyTorch, so the launcher is torch"), ("jax", "JAX, so the launcher is jax"), ("tensorflow", "")],
)
def test_uneven_hosts_train_as_one_process_would(run, framework, said):
    done = run(framework, f"-H a:2,b:1 python train_{framework}.py")

    assert_trained(done, 3)
    assert said in done.stderr


@pytest.mark.thorough(runtime=["docker", "enroot"])
@pytest.mark.parametrize("runtime", ["docker", "enroot", "apptainer", "host"])
def test_under_the_other_runtimes(run, runtime):
    assert_trained(run("pytorch", "-H a,b python train_pytorch.py", runtime=runtime), 2)


@pytest.mark.parametrize("line", ["pytorch python", "pytorch torchrun", "jax python", "tensorflow python"])
@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("raise 0", 1, "a: rank 0 raised ValueError: batch 3 is empty"),
        ("raise 1", 1, "b: rank 1 raised ValueError: batch 3 is empty"),
        ("kill 0", 137, "a: rank 0 was killed by SIGKILL"),
        ("exit 1", 7, "b: rank 1 exited with status 7"),
        ("leave 1", 1, "b: rank 1 finished while the others were still in a collective"),
    ],
    ids=["raise 0", "raise 1", "kill 0", "exit 1", "leave 1"],
)
@pytest.mark.thorough(fault=["raise 1", "kill 0", "exit 1", "leave 1"])
@pytest.mark.thorough(line=["tensorflow python"])
def test_the_first_cause_is_named_and_its_followers_are_folded_away(run, line, fault, status, cause):
    framework, program = line.split()
    status = 134 if (framework, fault) == ("jax", "leave 1") else status  # JAX aborts all ranks
    quiet = "-x TORCH_CPP_LOG_LEVEL=ERROR"  # about hosts that have no names

    done = run(framework, f"-H a,b {quiet} {program} train_{framework}.py {fault}", status=status)

    assert verdict(done.stderr).startswith(f"error: {cause}"), done.stderr
    assert ("in go_wrong" in verdict(done.stderr)) == fault.startswith("raise")
    follower = "[1]" if fault.endswith("0") else "[0]"
    assert [each for each in done.stderr.splitlines() if each.startswith(follower)] == [], done.stderr
    assert "ChildFailedError" not in done.stderr


@pytest.mark.thorough
def test_a_torchrun_line_from_a_guide(run):
    theirs = "--nnodes=2 --rdzv_id 7 --rdzv-backend c10d --rdzv_endpoint node0:29400"

    done = run("pytorch", f"-H a:2,b:1 -x MASTER_PORT=1 torchrun {theirs} train_pytorch.py")

    assert_trained(done, 3)


@pytest.mark.thorough
def test_an_error_that_torchrun_has_recovered_from_is_not_the_cause(cluster, run):
    script = "import os\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'\nprint('again')\nos._exit(9)"
    cluster["a"].write("work/twice.py", script)

    done = run("pytorch", "-H a torchrun --max-restarts 1 twice.py", status=9)

    assert verdict(done.stderr).startswith("error: a: rank 0 exited with status 9")
    assert "AssertionError" not in verdict(done.stderr)


@pytest.mark.thorough
def test_all_options_of_the_images_torchrun_are_known(run):
    said = run("pytorch", "-H a --skip-check world sh -c 'torchrun --help'").stdout

    listed = set(re.findall(r"(?m)^\[0\]   (?:-\w(?: \w+)?, )?--([a-z-]+)", said))

    assert len(listed) > 20
    assert listed <= {flag.key for flag in torchrun_flags.TABLE}


@pytest.mark.thorough
def test_doctor_and_bench_with_pytorch(run):
    checks = json.loads(run("pytorch", "-H a,b --deep --json", verb="doctor").stdout)["hosts"][1]["checks"]
    result = json.loads(run("pytorch", "-H a,b --json --steps 30", verb="bench convergence").stdout)

    assert checks["allreduce"] == {"status": "ok", "note": "right on 2 ranks"}
    assert (result["ok"], result["findings"], result["pytorch"][:2]) == (True, [], "2.")
    assert result["weights_error"] < result["tolerance"] / 10
    promises.keys_kept("bench convergence, with PyTorch", result)


@pytest.mark.thorough
@pytest.mark.parametrize("options", ["--scaling", "--model resnet50 --batch-size 2", "--fp16 --batch-size 2"])
def test_the_synthetic_benchmark_with_pytorch(run, options):
    done = run("pytorch", f"-H a,b --warmup 1 --steps 2 --rounds 2 --json {options}", verb="bench synthetic")

    result = json.loads(done.stdout)
    assert (result["ranks"], result["weights"]) == (2, 25_557_032 if "resnet50" in options else 98_970)


@pytest.mark.thorough
def test_the_allreduce_benchmark_with_pytorch(run):
    done = run("pytorch", "-H a,b,c --max-size 1K --iterations 2 --json", verb="bench allreduce")

    result = json.loads(done.stdout)
    assert ({(each["checked"], each["wrong"]) for each in result["sizes"]}, len(result["links"])) == ({(9, 0)}, 6)


@pytest.mark.thorough
def test_doctor_says_that_it_has_no_allreduce_for_jax(run):
    assert "warning: no allreduce was run" in run("jax", "-H a --deep", verb="doctor").stdout


def test_neither_the_image_nor_the_host_needs_an_sshd(cluster, login, built):
    need_runtime(cluster, "bwrap")
    with login.changed(f"mount --bind /dev/null {find('sshd')}", f"umount {find('sshd')}"):
        done = login.hvdctr(f"launch --image {built('jax')} --runtime bwrap -np 2 sh -c 'echo $RANK'", cwd="work")

    assert sorted(done.stdout.splitlines()) == ["[0] 0", "[1] 1"]
