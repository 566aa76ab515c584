"""What a release promises: commands, flags, JSON keys, the Python API, and that stored files still open."""

import dataclasses
import inspect
import json
import shutil
import socket
from pathlib import Path

import pytest

from hvdctr import api
from hvdctr.cluster.keys import KeyPair
from hvdctr.images.build import recipe
from hvdctr.jobs import records
from hvdctr.remote.host import workers
from hvdctr.settings.keywords import KEYWORDS
from tests.harness import manual, promises
from tests.harness.command import hvdctr
from tests.harness.layers import TestImage, file, layer

STORED = Path(__file__).parents[1] / "data/stored"


@pytest.fixture
def stored(home):
    """A home with a sample of each format's first version. Never change one: add the next beside it."""
    shutil.copytree(STORED / "1", home)
    (home / "data/images/sample.sqsh").write_bytes(bytes.fromhex((home / "sample.sqsh.hex").read_text()))
    return home


def printed(line, **options):
    return json.loads(hvdctr(f"{line} --json", **options).stdout)


def test_commands_and_flags():
    for name, command in manual.commands().items():
        flags = [f"{word}{' VALUE' * count}" for word, count in manual.flags_of(command).items()]
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        promises.kept(f"hvdctr {name}".strip(), ["exists", *flags, *(f"argument {each.name}" for each in arguments)])
    recorded = {line.partition(":")[0] for line in promises.RECORD.read_text().splitlines() if line.endswith("exists")}
    assert recorded == {f"hvdctr {name}".strip() for name in manual.commands()}


def test_the_python_api():
    facts = [*api.__all__, *(f"Image.{each.name}" for each in dataclasses.fields(api.Image))]
    facts += [f"HvdctrError.{name}" for name in (*vars(api.HvdctrError("")), "exit_status")]
    for function in filter(inspect.isfunction, map(vars(api).get, api.__all__)):
        for at, each in enumerate(inspect.signature(function).parameters.values()):
            place = f"{at}: " if each.kind is each.POSITIONAL_OR_KEYWORD else ""
            facts.append(f"{function.__name__}({place}{each.replace(annotation=each.empty)})")
    promises.kept("hvdctr.api", facts + [f"launch({name}=)" for name in KEYWORDS])


@pytest.mark.parametrize(
    ("command", "more"),
    [
        ("import", "layout"),
        ("import --dry-run", "layout"),
        ("images list", ""),
        ("images inspect", "sample"),
        ("images prune --dry-run", ""),
        ("images stage --dry-run", "sample -H a"),
        ("keys init", "--ssh-dir new"),
        ("keys init --dry-run", ""),
        ("keys distribute --dry-run", "-H a"),
        ("keys show", ""),
        ("keys rotate", ""),
        ("keys rotate --dry-run", ""),
        ("start-worker --dry-run", ""),
        ("stop-worker --dry-run", "-H a"),
        ("bench synthetic --dry-run", "-H a:1 --image sample"),
        ("launch --dry-run", "--job-file hvdctr/job.yaml"),
        ("get", "on-hosts"),
    ],
)
def test_json_keys(stored, command, more):
    TestImage([layer(file("a"))]).to_folder(stored.parent / "layout")

    promises.keys_kept(command, printed(f"{command} {more}", cwd=stored.parent))


def test_a_stored_image_opens(stored):
    image = printed("images inspect sample")

    assert (image["source"], image["config"]["env"]["GREETING"], image["config"]["cmd"]) == ("layout", "a b", ["sh"])
    assert [each["digest"] for each in printed("images list")["images"]] == [image["digest"]]


def test_a_stored_recipe_opens(stored):
    loaded = recipe.load(str(stored / "recipe.yaml"))

    assert (loaded.base({}), len(loaded.file.steps)) == ("nvcr.io/nvidia/tensorflow:24.10-tf2-py3", 6)
    assert "pandas==2.2.3" in hvdctr("build --print-dockerfile", stored / "recipe.yaml").stdout


def test_a_stored_job_file_opens(stored):
    plan = printed(f"launch --dry-run --job-file {stored}/job.yaml")

    assert ([each["slots"] for each in plan["hosts"]], plan["command"]) == ([8, 8], ["python", "train.py", "a b"])
    assert (plan["mca"], plan["mounts"]) == (["pml=ucx"], ["/scratch:/data:ro"])
    assert "#SBATCH --time=60" in hvdctr(f"submit slurm --dry-run --job-file {stored}/submitted.yaml").stdout


def test_stored_keys_open(stored):
    """The private keys are in OpenSSH's format, and are made here so that the repository holds none."""
    assert printed("keys show")["can_launch"] is False
    for name in ("id_ed25519", "ssh_host_ed25519_key"):
        (stored / "config/keys" / name).write_text(KeyPair.generate().private)

    keys = printed("keys show")

    assert (keys["can_launch"], keys["host_key"][:7]) == (True, "SHA256:")


@pytest.mark.parametrize("name", ["on-hosts", "on-slurm", "on-k8s"])
def test_a_stored_job_record_opens_whole(stored, name):
    written = json.loads((stored / "state/jobs" / name / "record.json").read_text())

    assert dataclasses.asdict(records.load(name)).items() >= written.items()


def test_a_stored_job_is_listed_with_its_log(stored):
    shutil.rmtree(stored / "state/jobs/on-k8s")  # which would ask a cluster

    listed = printed("list")

    assert [(job["name"], job["status"]) for job in listed["jobs"]] == [
        ("on-slurm", "succeeded"),
        ("on-hosts", "failed"),
    ]
    assert hvdctr("logs on-hosts --rank 1").stdout == "[1] bad\n"
    promises.keys_kept("list", listed)


def test_stored_results_are_listed_and_collected(stored):
    """The job has made `ckpt` and `~/r`, which has arrived before, and has left `train.txt` alone."""
    shutil.copytree(STORED / "results-1", stored, dirs_exist_ok=True)
    for path in stored.glob("state/results/*/*.json"):
        path.write_text(path.read_text().replace("/HOME", str(stored)))
    next(stored.glob("data/results/*/work/train.txt")).chmod(0o644)
    shutil.rmtree(stored / "state/jobs")
    (job,) = printed("list")["jobs"]
    assert (job["name"], job["status"], job["results"][0]["bytes"]) == ("train-3f9c01", "stopped", 6)

    promises.keys_kept("collect", printed("collect"))

    assert sorted(str(each.relative_to(stored)) for each in stored.glob("project/**/*") if each.is_file()) == [
        "project/ckpt",
        "project/container-home/r",
    ]
    assert list(stored.glob("data/results/*")) == []


def test_a_stored_worker_is_cleaned_up_by_its_record(stored):
    folder = workers.folder_of(12345)
    assert folder.is_relative_to(stored / "run" / socket.gethostname())
    folder.mkdir(parents=True)
    (folder / "record.json").write_text((stored / "worker.json").read_text().replace("STOPPED", f"{stored}/stopped"))

    hvdctr("stop-worker --port 12345")

    assert ((stored / "stopped").exists(), folder.exists()) == (True, False)
