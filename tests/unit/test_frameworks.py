"""torchrun's lines, and what a script's text tells of its framework."""

import random
import shlex
from types import SimpleNamespace

import pytest

from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.launch import lifecycle, placement, planning
from hvdctr.remote.checks import world
from hvdctr.remote.checks.findings import Checked
from hvdctr.remote.job import sources
from hvdctr.settings import launch_settings, mpirun_flags, torchrun_flags


def job(line):
    return launch_settings.read(mpirun_flags.parse(shlex.split(line)))


def torchruns(line):
    """The options of each host's torchrun."""
    plan = planning.for_dry_run(lifecycle.located(job(line)))
    return [" ".join(host.start.argv) for host in plan.hosts]


@pytest.mark.parametrize(
    ("line", "per_host"),
    [
        ("-H a:4,b:2 torchrun", [4, 2]),
        ("-H a:4,b:4 torchrun --nproc-per-node gpu", [4, 4]),
        ("-H a,b torchrun --nnodes 2:2 --nproc_per_node=3 --node_rank 0", [3, 3]),
        ("-H a,b torchrun --nproc 3", [3, 3]),
        ("-np 2 -H a,b torchrun --nproc-per-node 3", [3, 3]),
        ("-H a,b python -m torch.distributed.launch --use_env --nproc-per-node 2", [2, 2]),
    ],
)
def test_each_host_gets_one_torchrun(line, per_host):
    for index, (words, count) in enumerate(zip(torchruns(f"{line} train.py"), per_host, strict=True)):
        assert f"--nnodes=2 --node_rank={index} --nproc_per_node={count} " in words


def test_torchruns_port_and_other_options_are_kept():
    (words,) = torchruns("-H a:2 torchrun --rdzv-endpoint localhost:1234 --max-restarts 3 --rdzv-id mine train.py")

    assert {"--master_port=1234", "--max_restarts=3", "--rdzv_id=mine"} <= set(words.split())
    assert words.count("--rdzv_id") == 1


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("torchrun train.py --nnodes 9", "python3 -u train.py --nnodes 9"),
        ("/env/bin/torchrun -m pkg.train", "python3 -u -m pkg.train"),
        ("torchrun --no_python ./run.sh", "./run.sh"),
    ],
)
def test_what_a_rank_of_torchrun_runs(line, command):
    assert " ".join(job(f"-H a:2 {line}").torchrun.command) == command


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--log_dir x", "--log"),
        ("--nnodes 1:4", "--nnodes"),
        ("--nnodes 3", "--nnodes"),
        ("--standalone", "--standalone"),
        ("--node-rank 1", "--node-rank"),
        ("--rdzv-backend etcd", "--rdzv-backend"),
        ("--nproc-per-node cpu", "--nproc-per-node"),
        ("--image x", "--image"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, named):
    with pytest.raises(HvdctrError, match=named):
        torchruns(f"-H a:2,b:2 torchrun {options} train.py")


def test_such_a_line_runs_as_it_is_with_one_slot_on_each_host(capsys):
    found = job("-H a:1,b:1 torchrun --nnodes 1:2 --rdzv-backend c10d train.py")

    assert (found.launcher, found.command[0]) == ("mpirun", "torchrun")
    assert "runs as it is" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["torchrun --nnodes 2", "--launcher torchrun torchrun"])
def test_but_not_if_it_could_not_work(line):
    with pytest.raises(UsageError, match="--log-dir"):
        job(f"-H a:1,b:1 {line} --log-dir x train.py")


@pytest.mark.parametrize("hosts", ["-H a:1,b:1", "-N 1 -H a,b", "-np 2 -H a,b"])
def test_one_torchrun_for_each_host_uses_all_gpus_if_it_is_told_to(hosts):
    found = job(f"{hosts} torchrun --nproc-per-node gpu train.py")

    assert (placement.slots_of(found, found.hosts, [8, 4]), found.ranks) == ([("a", 8), ("b", 4)], None)


def test_all_hosts_are_told_of_the_world_under_a_mapping_that_cannot_be_foreseen():
    plan = planning.for_dry_run(lifecycle.located(job("-H a:4,b:4 -np 4 --map-by ppr:1:socket true")))

    assert [host.variables["WORLD_SIZE"] for host in plan.hosts] == ["4", "4"]


def test_a_lone_rank_is_not_told_that_it_is_one():
    (host,) = planning.for_dry_run(lifecycle.located(job("-H a:1 python train.py"))).hosts

    assert "LOCAL_RANK=" not in host.rank_script


def test_any_torchrun_line_is_taken_or_refused():
    chance, taken, refusals = random.Random(1), 0, []
    words = [f"--{flag.key}" for flag in torchrun_flags.TABLE] + [
        "1",
        "2",
        "0",
        "-1",
        "a:b",
        ":",
        "",
        "--",
        "-m",
        "=",
        "٣",
    ]
    for _ in range(1000):
        line = shlex.join(chance.choices(words, k=chance.randrange(4)))
        try:
            taken += job(f"-H a:2,b:2 torchrun {line} train.py").torchrun.command[-1] == "train.py"
        except UsageError as error:
            refusals.append(error)
    assert taken > 100
    assert [each.fact for each in refusals if not each.fix] == []


def uses(folder, line, **files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return sources.uses(shlex.split(line), str(folder), [])


@pytest.mark.parametrize("text", ["import jax", "\ufeffimport os, jax\r\n", "if 1:\n\tfrom jax.numpy import sin  # x"])
def test_an_import_is_found_however_the_file_was_saved(tmp_path, text):
    assert uses(tmp_path, "python a.py", **{"a.py": text}) == ["jax"]


def test_comments_and_files_that_are_not_imported_do_not_count(tmp_path):
    assert uses(tmp_path, "python a.py", **{"a.py": "# import jax\nimport jaxtyping", "b.py": "import torch"}) == []


def test_imports_are_followed_from_a_shell_script_and_round_a_cycle(tmp_path):
    files = {"run.sh": "python -m pkg", "pkg/__main__.py": "from . import (\n one,\n two)"}
    files |= {"pkg/two.py": "from .three import *", "pkg/three.py": "import pkg.two\nimport horovod.torch"}

    assert uses(tmp_path, "bash run.sh", **files) == ["horovod"]


def test_any_text_can_be_read_and_hides_no_import(tmp_path):
    chance = random.Random(1)
    pieces = [b"import ", b"from ", b".", b"..", b"a", b"(", b")", b",", b"\n", b"\r\n", b"#", b"\xff", b"\0", b"*"]
    for _ in range(500):
        (tmp_path / "a.py").write_bytes(b"".join(chance.choices(pieces, k=30)) + b"\nimport torch\n")
        assert uses(tmp_path, "python a.py") == ["torch"]


@pytest.mark.parametrize(
    ("text", "launcher", "fix"),
    [
        ("import horovod.torch", "torch", "--launcher mpirun"),
        ("import horovod.torch", "mpirun", ""),
        ("s = tf.distribute.MultiWorkerMirroredStrategy()", "mpirun", "--launcher tensorflow"),
        ("os.environ['TF_CONFIG'] = c\ns = tf.distribute.MultiWorkerMirroredStrategy()", "mpirun", ""),
        ("TPUClusterResolver()\nMultiWorkerMirroredStrategy()", "mpirun", "--launcher tensorflow"),
        ("from lightning.pytorch.cli import LightningCLI\nLightningCLI(Model)", "mpirun", "num_nodes=2"),
        ("import lightning as L\nL.Trainer(devices=1)", "torch", "num_nodes=2"),
        ("import lightning as L\nL.Trainer(num_nodes=2)", "torch", ""),
    ],
)
def test_a_script_that_would_train_alone(tmp_path, text, launcher, fix):
    facts = SimpleNamespace(gpus=[], uses=uses(tmp_path, "python a.py", **{"a.py": text}))
    workers = [Checked(name, 1, facts) for name in "ab"]

    assert [fix in each.fix for each in world.judge(workers, launcher)] == ([True] if fix else [])
    assert list(world.judge(workers[:1], launcher)) == []


def test_gpus_that_equal_shares_leave_idle():
    workers = [Checked(name, 1, SimpleNamespace(gpus=[None] * count, uses=[])) for name, count in (("a", 8), ("b", 4))]

    assert ["each gets 4 " in each.fact for each in world.judge(workers, "jax")] == [True]
