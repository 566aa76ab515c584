"""Records, logs, and what `submit` writes."""

import json
import random
import shlex
import subprocess

import pytest
import yaml

from hvdctr.cluster.gitsource import Source
from hvdctr.cluster.transport import srun
from hvdctr.core.errors import HostErrors, HvdctrError
from hvdctr.core.names import new_name
from hvdctr.jobs import logs, records
from hvdctr.jobs.schedulers import supervised
from hvdctr.settings import flags
from hvdctr.settings.launch_flags import FLAGS
from hvdctr.settings.submit import line as submit_line
from tests.harness import needs
from tests.harness.command import hvdctr, output, refused

FORMAT_1 = {"format": 1, "name": "old", "backend": "ssh", "command": ["true"], "created": 1.0, "state": "succeeded"}


def stored(home, text):
    (home / "state/jobs/old").mkdir(parents=True)
    (home / "state/jobs/old/record.json").write_text(text)


def test_a_record_of_format_1_opens(home):
    stored(home, json.dumps(FORMAT_1))

    assert json.loads(hvdctr("get old --json").stdout)["status"] == "succeeded"


def test_a_newer_record_is_refused_and_kept(home):
    stored(home, json.dumps(FORMAT_1 | {"format": 2}))

    refused(hvdctr("delete old", status=1), "newer hvdctr")
    assert "warning: " in hvdctr("list").stderr


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', json.dumps(FORMAT_1 | {"created": "today"})])
def test_a_damaged_record_can_be_deleted(home, text):
    stored(home, text)

    assert records.load("old").state == "lost"
    assert hvdctr("delete old").stdout == "deleted old\n"


@pytest.mark.parametrize(
    ("changes", "words"), [({"backend": "slurm", "queue": 1}, "unknown key 'queue'"), ({"backend": "pbs"}, "'pbs'")]
)
def test_a_record_that_is_not_understood_is_named_and_the_others_are_listed(home, changes, words):
    stored(home, json.dumps(FORMAT_1 | changes))
    records.create(records.Record("other", "ssh", ["true"], state="succeeded"))

    listed = hvdctr("list")

    assert "other" in listed.stdout
    assert "old" in listed.stdout + listed.stderr
    assert "lost" not in listed.stdout
    refused(hvdctr("get old", status=1), "the job old", words)


def test_a_name_is_no_path():
    refused(hvdctr("delete ../keys", status=2), "cannot name a job")
    assert records.checked_name(new_name("/x/01_Träin model.py")).startswith("tr-in-model-")


def test_the_tail_of_one_rank_is_that_of_a_plain_filter(tmp_path, monkeypatch):
    chance = random.Random(3)
    monkeypatch.setattr(logs, "_BLOCK", 7)
    for _ in range(500):
        starts = chance.choices([b"[1] ", b"[10] ", b"[1", b"", b"x [1] "], k=chance.randint(0, 9))
        text = b"\n".join(start + b"y" * chance.choice([0, 1, 20]) for start in starts) + b"\n"
        (tmp_path / "log").write_bytes(text)
        rank, tail = chance.choice([None, 1, 10]), chance.choice([None, 0, 1, 3])

        found = b"".join(logs.read(tmp_path / "log", rank, tail, lambda: False))

        lines = [each for each in text.splitlines(True) if rank is None or each.startswith(b"[%d] " % rank)]
        assert found == b"".join(lines if tail is None else lines[max(len(lines) - tail, 0) :])


def test_each_nodes_gpus_are_read_from_scontrol():
    said = """\
     Nodes=n[01-02] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0,2),gpu:t4:1(IDX:3),mps:50(IDX:0)
     Nodes=n03 CPU_IDs=0 Mem=0 GRES=nic:1(IDX:0),gpu:1(IDX:0)
     Nodes=n04 CPU_IDs=0 Mem=0 GRES=
"""
    assert srun.gpu_counts(said) == {"n01": 3, "n02": 3, "n03": 1, "n04": 0}


@pytest.mark.parametrize(
    ("words", "command"),
    [
        (["mpirun -np 2 -x A=1 python 'my run.py' --batch 64"], ["python", "my run.py", "--batch", "64"]),
        (["mpirun -x 'A=1 2' python run.py $ARG >log"], ["sh", "-c", "python run.py $ARG >log"]),
        (["mpirun --oversubscribe \\\n -x UNSET_HERE python run.py", "-b", "3"], ["python", "run.py", "-b", "3"]),
        (["horovodrun", "-np", "2", "python", "a b"], ["python", "a b"]),
        (["python", "-c", "1; 2"], ["python", "-c", "1; 2"]),
    ],
)
def test_arenas_command_form(words, command):
    assert list(submit_line.unwrapped(flags.parse(FLAGS, words)).command) == command


def test_flags_that_are_written_out_read_back_the_same():
    line = "-np 2 -x A=--sync -x=-b -mca btl ^openib --no-sync --no-autotune --verbose --tensorboard=true --mpi"
    given = flags.parse(FLAGS, shlex.split(line))

    again = flags.parse(FLAGS, [word for each in flags.written_out(given, FLAGS) for word in each])

    assert {key: [use.values for use in uses] for key, uses in again.given.items()} == {
        key: [use.values for use in uses] for key, uses in given.given.items()
    }


def test_the_batch_script(home, tmp_path):
    line = "submit slurm --dry-run --name mine --nodes 2 --gpus 4 --time 1:00:00 --qos high --exclusive --image ngc-tf2"
    words = ["python", "$HOME", "two\nlines", "#SBATCH --nodes=9"]

    script = hvdctr(f"{line} --env TOKEN", *words, env={"TOKEN": "s3cret"}, cwd=tmp_path).stdout

    head, _, body = script.partition("\n\n")
    assert head.splitlines() == [
        "#!/bin/sh",
        "#SBATCH --job-name=mine",
        f"#SBATCH --chdir={tmp_path}",
        f"#SBATCH --output={home}/state/jobs/mine/output.log",
        *(f"#SBATCH --{each}" for each in ("open-mode=append", "nodes=2", "gres=gpu:4", "ntasks-per-node=4")),
        *(f"#SBATCH --{each}" for each in ("time=1:00:00", "qos=high", "exclusive")),
    ]
    printed = output("sh", "-c", body.replace("exec ", "printf '%s\\0' ")).split("\0")[3:-1]
    assert printed == ["launch", "--name", "mine", "--env=TOKEN", "--image=ngc-tf2", "--", *words]
    assert not home.exists()


def test_sbatchs_switches_leave_the_command_whole():
    switches = "--consolidate-segments --oom-kill-step --resv-ports --spread-segments --stepmgr --use-min-nodes"

    head, _, body = hvdctr(f"submit slurm --dry-run --image x {switches} python train.py").stdout.partition("\n\n")

    assert head.splitlines()[-6:] == [f"#SBATCH {each}" for each in switches.split()]
    assert body.endswith("-- python train.py\n")


def test_printed_manifests_withhold_secrets_and_name_a_pullable_image():
    line = "submit k8s --dry-run --name mine --workers 2 --gpus 8 --namespace lab --image ngc:24.10-tf2 --env A=s3cret"

    printed = hvdctr(f"{line} python train.py").stdout

    secret, service, job = yaml.safe_load_all(printed)
    assert [each["metadata"]["namespace"] for each in (secret, service, job)] == ["lab"] * 3
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "nvcr.io/nvidia/tensorflow:24.10-tf2-py3"
    assert (container["resources"], container["args"]) == ({"limits": {"nvidia.com/gpu": "8"}}, ["python", "train.py"])
    assert "s3cret" not in printed
    assert "PRIVATE KEY" not in printed


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("slurm true", "needs an image"),
        ("slurm --image x -Z gpu true", "there is no option -Z"),
        ("slurm --image x --array 1-3 true", "cannot be passed on"),
        ("slurm --image x --dry-run --comment 'a\nb' true", "line break"),
        ("k8s --image cpu true", "cannot pull"),
        ("k8s --image x --name Mine true", "cannot name a job"),
        ("k8s --image x --sync-mode rsync true", "one of: git"),
        ("k8s --image x --gpus 2 -np 3 true", "only 2 slots"),
        ("k8s --image x --sync-source https://me:word@host/a.git true", "holds a password"),
        ("k8s --image x 'cd code && mpirun true'", "not the first word"),
    ],
)
def test_bad_submissions(line, words):
    refused(hvdctr(f"submit {line}", status=2), words)


def test_a_source_by_branch_tag_or_commit(tmp_path):
    needs.program("git")
    git = "git -c user.name=test -c user.email=test@example.test"
    script = (
        f"git init -qb main; for n in 1 2; do echo $n >n; git add n; {git} commit -qm $n; {git} tag -am t v$n; done"
    )
    (origin := tmp_path / "models.git").mkdir()
    subprocess.run(["sh", "-ec", script], cwd=origin, check=True)
    first, second = output("git", "rev-parse", "HEAD~", "HEAD", cwd=origin).split()

    for at, (ref, commit) in enumerate({"HEAD": second, "main": second, "v1": first, first[:9]: first}.items()):
        (clone := tmp_path / str(at)).mkdir()
        assert Source(f"file://{origin}", ref).check_out(clone) == commit
    with pytest.raises(HvdctrError, match="has no branch or tag absent"):
        Source(str(origin), "absent").pinned()


def test_the_failures_of_all_hosts_are_recorded():
    errors = [
        HvdctrError("it is full", host="a"),
        HvdctrError("it is down", host="b"),
        HvdctrError("it is full", host="c"),
    ]

    with pytest.raises(HostErrors), supervised.recording(records.create(records.Record("both", "slurm", ["true"]))):
        raise HostErrors(errors)

    assert records.load("both").error == "a, c: it is full; b: it is down"
