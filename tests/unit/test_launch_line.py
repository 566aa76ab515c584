import json
import random
import re

import pytest

from hvdctr.cli.launch import remember
from hvdctr.core.errors import UsageError
from hvdctr.settings import bench_flags, flags
from hvdctr.settings.launch_flags import FLAGS
from hvdctr.settings.submit import k8s, slurm
from tests.harness.command import hvdctr, refused


def test_the_plan_shows_each_hosts_ranks():
    plan = json.loads(hvdctr("launch --dry-run --json -np 3 -H a:2,b:2 -p 6655 python train.py -np 9 --help").stdout)

    assert plan["hosts"] == [{"host": "a", "slots": 2, "ranks": [0, 1]}, {"host": "b", "slots": 2, "ranks": [2]}]
    assert (plan["port"], plan["command"]) == (6655, ["python", "train.py", "-np", "9", "--help"])


def test_the_plan_names_variables_without_their_values():
    done = hvdctr("launch --dry-run -x TOKEN=s3cret -- true")

    assert "TOKEN" in done.stdout
    assert "s3cret" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-Host a true", "there is no option -Host"),
        ("-np 4 -H a:2 b:2 true", "-H a:2,b:2"),
        ("-np 5 -H a:2,b:2 true", "only 4 slots"),
        ("-H a:12345:2 true", "write -H a:2 -p 12345"),
        ("--skip-check gups true", "one of: all, container"),
        ("-mca orte_tmpdir_base '$HOME' true", "hands this parameter to a shell"),
        ("-np four true", "-np is 'four'"),
        ("-np -H a true", "-np lacks a value"),
        ("-H a", "there is no command"),
        ("-x NO-NAME true", "cannot name a variable"),
    ],
)
@pytest.mark.fault(16)
def test_bad_usage(line, words):
    refused(hvdctr(f"launch {line}", status=2), words)


def test_the_help_lists_every_flag():
    words = hvdctr("launch --help").stdout.replace(",", " ").split()

    assert all(spelling in words for flag in FLAGS for spelling in flag.spellings.split())


def test_the_command_is_always_an_untouched_tail_of_the_line():
    chance, read = random.Random(6), 0
    words = ["-np", "2", "-H", "--verbose", "--port=1", "--", "python", "-x", "", "a b", "-", "--json=1"]
    for _ in range(5000):
        line = chance.choices(words, k=chance.randint(0, 6))
        try:
            command = list(flags.parse(FLAGS, line).command)
        except UsageError:
            continue
        read += 1
        assert line[len(line) - len(command) :] == command
        assert list(flags.parse(FLAGS, ["--verbose", "run", *line]).command) == ["run", *line]
    assert read > 1000


@pytest.mark.parametrize(
    ("name", "first", "again", "settings"),
    [
        ("synthetic", "--steps 3 --rounds 2", "--steps 5", {"steps": 5, "rounds": 2}),
        ("cnn", "--script x --model=a", "", {"script": "x", "parameters": ["--model=a"]}),
        ("cnn", "--script x --model=a", "--use_fp16=1", {"script": "x", "parameters": ["--model=a", "--use_fp16=1"]}),
    ],
)
def test_a_benchmark_is_run_again_with_its_own_options(name, first, again, settings):
    remember("launch", bench_flags.parse(name, ["-H", "a,b", *first.split()], FLAGS), None)

    plan = json.loads(hvdctr(f"rerun --dry-run --json {again}").stdout)

    assert json.loads(plan["command"][-1]) == settings


def remember_submitted(verb, line):
    remember(verb, {"slurm": slurm, "k8s": k8s}[verb].parse(f"--image registry.example/cpu {line}".split()), None)


@pytest.mark.parametrize("verb", ["slurm", "k8s"])
@pytest.mark.parametrize(
    ("first", "again", "whole"),
    [
        ("bench synthetic --steps 3 --xla", "--steps 5 --nodes 2", "--nodes 2 bench synthetic --steps 5 --xla"),
        ("bench allreduce -x A=1 -np 1", "-np 2 --no-links", "bench allreduce -x A=1 -np 2 --no-links"),
        ("bench cnn --script x --model=a", "--fp16 1 --nodes 2", "--nodes 2 bench cnn --script x --model=a --fp16 1"),
    ],
)
def test_a_submitted_benchmark_is_run_again_with_its_own_options(verb, first, again, whole):
    remember_submitted(verb, f"--name mine {first}")

    wanted = hvdctr(f"submit {verb} --dry-run --image registry.example/cpu --name mine {whole}").stdout
    made = hvdctr(f"rerun --dry-run {again}").stdout

    assert re.sub("hvdctr/id: .*", "", made) == re.sub("hvdctr/id: .*", "", wanted)  # which is random


def test_a_rerun_tells_sbatchs_options_from_those_of_tf_cnn_benchmarks():
    remember_submitted("slurm", "bench cnn --script x")

    script = hvdctr("rerun --dry-run -N 3 --requeue false --model=a --mem 4G --debugger cli -- --network=b").stdout

    assert {"#SBATCH --nodes=3", "#SBATCH --mem=4G"} <= set(script.splitlines())
    assert "--model=a --debugger cli --network=b" in script


@pytest.mark.parametrize("verb", ["launch", "slurm", "k8s"])
@pytest.mark.parametrize(("name", "command"), [("synthetic", "bench allreduce"), ("cnn", "python train.py")])
def test_a_benchmark_that_is_run_again_takes_no_command(verb, name, command):
    if verb == "launch":
        remember(verb, bench_flags.parse(name, [], FLAGS), None)
    else:
        remember_submitted(verb, f"bench {name}")

    refused(hvdctr(f"rerun --dry-run -- {command}", status=2), "runs no command of yours")


@pytest.mark.parametrize(("verb", "heading"), [("slurm", "#!/bin/"), ("k8s", "apiVersion:")])
@pytest.mark.parametrize("line", ["bench synthetic {}", "mpirun {} true"])
def test_dry_run_and_help_inside_the_command_submit_nothing(verb, heading, line):
    def output_with(option):
        return hvdctr(f"submit {verb} --image registry.example/cpu {line.format(option)}").stdout

    assert output_with("--dry-run").startswith(heading)
    assert output_with("--help").startswith("Usage: ")


@pytest.mark.parametrize("verb", ["slurm", "k8s"])
def test_a_reruns_name_beats_one_that_followed_the_benchmark(verb):
    remember_submitted(verb, "bench synthetic --name first")

    assert hvdctr("rerun --dry-run --name second").stderr.startswith("running the job again, as second")
