"""Named clusters, and the job file that is used unasked."""

import json
import shlex
import sys

import pytest

from hvdctr.cli import main
from hvdctr.settings import clusters, keywords

LAB = "-H a:2,b:2 --image ngc-tf2 --runtime apptainer --mount /data:ro -x A=1 --spare c --gpus 2"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("hvdctr.core.signals.exit_on", lambda *_: None)

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["hvdctr", *shlex.split(line)])
        with pytest.raises(SystemExit) as ended:
            sys.exit(main.main() or 0)
        said = capsys.readouterr()
        assert ended.value.code == status, said.err
        return said

    return run


@pytest.fixture
def planned(run):
    run(f"clusters add lab {LAB} --partition gpu --exclusive --workers 3 --namespace vision")
    return lambda verb, line="": json.loads(run(f"{verb} --cluster lab --dry-run --json {line}").out)


def test_add_list_show_and_remove(run, home):
    path = home / "config/clusters/lab.yaml"

    assert run("clusters add lab -H a,b --sync --time 1:00:00 -mca pml ob1").out == f"{path}\n"

    assert path.read_text() == "version: 1\nhosts:\n- a,b\nsync: true\nmca:\n  pml: ob1\nslurm:\n  time: '1:00:00'\n"
    assert run("clusters list").out.splitlines()[1].split() == ["lab", "a,b", "-", "-", str(path)]
    assert json.loads(run("clusters show LAB --json").out)["settings"]["slurm"] == {"time": "1:00:00"}
    assert "--force" in run("clusters add lab -H c", status=1).err
    run("clusters add lab -H c --force")
    assert "a,b" in path.with_name("lab.yaml.old-1").read_text()
    run("clusters remove lab")
    assert "there is no cluster named 'lab'" in run("launch --cluster lab true", status=1).err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("lab", "has no settings"),
        ("-H a", "has no name"),
        ("../lab -H a", "cannot name a cluster"),
        ("lab -H a python train.py", "has no command"),
        ("lab -N 2 --partition gpu", "could be sbatch's"),
        ("lab --name x", "cannot have --name"),
        ("lab --runtime podman", "one of: auto"),
        ("lab --runtime host --image x", "starts no image"),
        ("lab --runtime bwrap --gpus many", "a whole number"),
        ("lab --imge x", "did you mean --image?"),
    ],
)
def test_mistakes_write_nothing(run, line, words):
    assert words in run(f"clusters add {line}", status=2).err
    assert clusters.known() == {}


def test_flags_beat_the_job_file_which_beats_the_cluster(run, planned, tmp_path, home):
    (tmp_path / "hvdctr.yaml").write_text("cluster: lab\nimage: mine\nnp: 3\nenv: {B: 2}\ncommand: python train.py\n")

    said = run("launch -np 2 --dry-run --json")

    plan, cluster = json.loads(said.out), f"{home}/config/clusters/lab.yaml"
    assert said.err.splitlines()[0] == "there is no command, so hvdctr.yaml is used"
    assert (plan["image"], plan["runtime"], plan["hosts"][0]["ranks"]) == ("mine", "apptainer", [0, 1])
    assert (plan["origins"]["np"], plan["origins"]["job-file"]) == (["the command line"], ["the current folder"])
    assert plan["origins"]["env"] == [f"{cluster}, line 9", "hvdctr.yaml, line 4"]
    assert f"runtime: from {cluster}, line 5" in run("launch --dry-run").out
    assert planned("launch", "true")["image"] == "ngc-tf2"  # a command was given


def test_a_job_takes_only_what_it_can_use(run, planned, monkeypatch):
    on_hosts = planned("launch", "--runtime host true")
    assert (on_hosts["image"], on_hosts["mounts"], on_hosts["spares"]) == (None, [], [])
    assert planned("launch", "--image= true")["port"] == 12345
    assert planned("launch", "--max-restarts 1 --gpu-ids 3 true")["spares"] == ["c"]
    run("clusters add bare --runtime host --launcher torch")
    assert keywords.job_spec(["true"], {"cluster": "bare", "gloo": True}).launcher == "horovodrun"
    assert keywords.job_spec(["true"], {"cluster": "bare", "image": "x"}).runtime == "auto"

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-2]")
    assert [each["host"] for each in planned("launch", "true")["hosts"]] == ["n1", "n2"]


@pytest.mark.parametrize("verb", ["start-worker", "stop-worker", "images stage x", "images prune", "keys distribute"])
def test_every_command_that_takes_hosts(run, planned, tmp_path, verb):
    assert planned(verb)["hosts"] == ["a", "b"]
    assert planned(verb, "-H z")["hosts"] == ["z"]
    (tmp_path / "hosts").write_text("x slots=2\ny slots=2\n")
    run("clusters add lab --hostfile hosts --image x --force")
    assert planned(verb)["hosts"] == ["x", "y"]


def test_a_worker_adds_its_mounts_to_the_clusters(planned):
    plan = planned("start-worker", "--mount /more --gpu-ids 0")

    assert (plan["mounts"], plan["env"], plan["image"]) == (["/data:/data:ro", "/more:/more"], ["A"], "ngc-tf2")


def test_a_workers_variables_and_paths_are_read_as_a_jobs_are(run, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    run("clusters add lab -H a --image x -x QUIET=false -x 'WANDB_*' -x UNSET_TOKEN --ssh-dir '~/keys'")
    run("clusters add campus --partition gpu")

    assert json.loads(run("start-worker --cluster lab --dry-run --json").out)["env"] == ["QUIET", "WANDB_MODE"]
    assert "~" not in run("keys distribute --cluster lab --dry-run").out
    assert "names no hosts" in run("images prune --cluster campus --force", status=2).err


@pytest.mark.parametrize(
    ("kept", "typed", "gone"),
    [
        ("--gpus 4", "--gres gpu:a100:2", "gpu:4"),
        ("--gpus a100:4", "--gpus 2", "a100"),
        ("--mem 64G", "--mem-per-cpu 4G", "64G"),
        ("--nodes 2", "--nodes 3-4", "nodes=2"),
    ],
)
def test_a_flag_beats_the_clusters_other_way_to_ask_slurm(run, kept, typed, gone):
    run(f"clusters add campus --image x {kept}")

    assert gone in run("submit slurm --cluster campus --dry-run true").out
    assert gone not in run(f"submit slurm --cluster campus {typed} --dry-run true").out


def test_each_scheduler_takes_its_own_settings(run, planned):
    script = run("submit slurm --cluster lab --time 5 --dry-run true").out
    manifests = run("submit k8s --cluster lab --image r.example/i:1 --dry-run true").out

    for option in ("--nodes=3", "--gres=gpu:2", "--partition=gpu", "--exclusive", "--time=5"):
        assert f"#SBATCH {option}\n" in script
    assert "namespace: vision" in manifests


def test_a_job_without_an_image_keeps_its_environment_on_slurm(run):
    assert "#SBATCH --export=ALL\n" in run("submit slurm --runtime host --dry-run true").out
    assert "needs your environment" in run("submit slurm --runtime host --export=NONE true", status=2).err
    assert "does not apply on Kubernetes" in run("submit k8s --runtime host true", status=2).err


@pytest.mark.parametrize("flag", ["--mount /x", "--writable", "--pip x", "--sync-source /x"])
def test_what_needs_an_image_is_refused_on_hosts(run, flag):
    assert "needs an image" in run(f"launch --runtime host {flag} true", status=2).err


def test_a_teams_file(run, tmp_path, monkeypatch):
    (tmp_path / "team").mkdir()
    (tmp_path / "team/big.yml").write_bytes(b"\xef\xbb\xbf# ours\r\nVersion: 1\r\nHosts: [p, q]\r\n")
    (tmp_path / "team/next.yaml").write_text("version: 2\n")
    monkeypatch.setenv(clusters.PATH_VARIABLE, str(tmp_path / "team"))

    for name in ("big", "team/big.yml"):
        assert json.loads(run(f"stop-worker --cluster {name} --dry-run --json").out)["hosts"] == ["p", "q"]
    assert "not your own" in run("clusters remove big", status=1).err
    assert "upgrade hvdctr" in run("launch --cluster next true", status=1).err
