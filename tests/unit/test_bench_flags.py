"""What `bench` makes of its command line, here and under `submit`."""

import json
import shlex

import pytest
import yaml

from hvdctr.workloads import cnn
from tests.harness.cluster import REPOSITORY
from tests.harness.command import hvdctr, refused


def settings(line):
    return json.loads(json.loads(hvdctr(f"bench {line}".replace("PLAN", "--dry-run --json")).stdout)["command"][-1])


def test_sizes_have_units():
    assert settings("allreduce PLAN --min-size 1k --max-size 64MiB") == {"min_size": 1024, "max_size": 64 << 20}


def test_cnn_keeps_its_own_parameters_among_ours():
    found = settings("cnn --model resnet50 PLAN --use_fp16 -H a,b --script x --gradient_clip -1 -- --verbose")

    assert found["parameters"] == ["--model", "resnet50", "--use_fp16", "--gradient_clip", "-1", "--verbose"]


def test_cnn_gets_cpu_flags_only_on_cpus():
    assert cnn.completed(["--model=a"], has_gpu=True) == ["--variable_update=horovod", "--model=a"]
    assert "--data_format=NHWC" in cnn.completed(["--device", "CPU"], has_gpu=True)
    assert "--data_format=NHWC" not in cnn.completed(["--data_format=NCHW"], has_gpu=False)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("synthetic --plot a.svg", "--scaling --plot"),
        ("synthetic --model vgg", "one of: resnet50, small"),
        ("synthetic python train.py", "runs no command of yours"),
        ("synthetic -H a,b --min-np 1", "needs ranks that stay the same"),
        ("allreduce --max-size 5", "a multiple of 4 bytes"),
        ("convergence --tolerance 2", "between 0 and 1"),
        ("convergence --save /absent/result.json", "cannot write /absent/result.json"),
        ("cnn", "needs a checkout"),
        ("cnn --script x --variable_update=replicated", "does not go with Horovod"),
    ],
)
def test_refusals(line, words):
    refused(hvdctr(f"bench {line}", status=2), words)


def test_a_batch_script_runs_the_same_benchmark():
    script = hvdctr("submit slurm --image cpu --dry-run bench cnn --script 'a b' --model=x --json").stdout

    words = shlex.split(script.partition("\nexec ")[2].replace("\\\n", ""))
    assert (words[3:5], words[-4:]) == (["bench", "cnn"], ["--script=a b", "--json", "--", "--model=x"])


def test_the_examples_give_their_schedulers_options():
    script = hvdctr(
        "submit slurm --job-file slurm.yaml --time 5 --gpus 1 --dry-run", cwd=REPOSITORY / "examples"
    ).stdout
    *_, job = yaml.safe_load_all(hvdctr("submit k8s --job-file k8s.yaml --dry-run", cwd=REPOSITORY / "examples").stdout)

    assert {"#SBATCH --nodes=2", "#SBATCH --gres=gpu:1", "#SBATCH --time=5", "#SBATCH --requeue"} < {
        *script.split("\n")
    }
    assert "--gpus=1" in script.partition("exec ")[2]
    assert job["spec"]["parallelism"] == 2
    assert {"claimName": "checkpoints"} in [
        each.get("persistentVolumeClaim") for each in job["spec"]["template"]["spec"]["volumes"]
    ]


def test_sbatchs_switches_in_a_job_file(tmp_path):
    (tmp_path / "job.yaml").write_text("image: a\nslurm: {requeue: TRUE, hold: No, exclusive: user, nice: 1}\n")

    script = hvdctr(f"submit slurm --dry-run --job-file {tmp_path}/job.yaml true").stdout

    assert script.partition("per-node=1\n")[2].split()[1:6:2] == ["--requeue", "--exclusive=user", "--nice=1"]
