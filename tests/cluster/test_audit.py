"""`launch --audit` on real TensorFlow and Horovod."""

import re

import pytest

from tests.harness import needs
from tests.harness.audits import ALL_CHECKED, named, said, weights
from tests.harness.cluster import REPOSITORY
from tests.harness.images import DATA


@pytest.fixture
def train(login, start):
    start("-H a,b --mount /home/shared")

    def train(line, flags="--audit", hosts="a,b"):
        script = "/home/shared/training.py"
        login.write(script, (DATA / "training.py").read_text())
        return login.hvdctr(f"launch -H {hosts} {flags} python {script} {line}", cwd="work")

    return train


@pytest.mark.parametrize("style", ["keras", "tape"])
@pytest.mark.parametrize("fault", ["no-broadcast", "drift", "unsharded", "summed", "no-init"])
@pytest.mark.thorough(style=["tape"], fault=["no-broadcast", "drift", "unsharded"])
@pytest.mark.thorough(style=["keras"], fault=["unsharded", "summed", "no-init"])
@pytest.mark.tensorflow
def test_a_script_with_one_fault(train, style, fault):
    done = train(f"{style} {fault}")

    assert named(done) == [fault]
    assert "cannot" not in done.stderr.partition("audit:")[2]


@pytest.mark.parametrize("line", ["keras dropout adam", "tape dropout", "eager dropout", "keras dropout legacy"])
@pytest.mark.thorough(line=["tape dropout", "eager dropout", "keras dropout legacy"])
@pytest.mark.tensorflow
def test_a_right_script_trains_bit_for_bit_as_without(train, line):
    audited, plain = train(line), train(line, flags="")

    assert (named(audited), weights(audited)) == ([], weights(plain))
    assert said(audited).startswith(f"audit: no fault found in the first 8 steps\n{ALL_CHECKED}"), said(audited)
    assert re.search(r"a global batch of 32; \w+ with learning rate 0.01, on the mean gradient", said(audited))
    assert "audit" not in plain.stderr


@pytest.mark.parametrize(
    ("line", "faults", "words"),
    [
        ("keras dropout unsharded", ["unsharded"], "get the same batches"),
        ("eager no-broadcast drift", ["no-broadcast", "drift"], "the ranks apply different gradients"),
        ("tape compressed summed adam", ["summed"], "2 times as large"),
        ("keras long-calls", [], "no fault found in the first 18 steps"),
        ("keras legacy schedule", [], "learning rate 0.01 at first, 7.812e-05 at step 8"),
        ("keras legacy accumulated", [], "cannot tell whether gradients are summed"),
        ("keras mixed", [], "the gradients are averaged"),
        ("keras mixed summed", ["summed"], "2 times as large"),
        ("tape embedding", [], "no fault found"),
        ("tape embedding densified summed", ["summed"], "2 times as large"),
        ("keras xla drift", ["drift"], "the ranks may apply different gradients"),
        ("tape helper", [], "cannot tell anything of an optimizer"),
    ],
)
@pytest.mark.thorough
@pytest.mark.tensorflow
def test_other_ways_to_train(train, line, faults, words):
    done = train(line)

    assert (named(done), words in done.stderr) == (faults, True), done.stderr


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_more_ranks_under_gloo(train):
    done = train("tape summed", "--audit --gloo", "a:2,b:1")

    assert (named(done), "3 times as large" in done.stderr) == (["summed"], True)


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_it_says_when_it_cannot_see(login, train):
    compiled = train("tape no-init xla")
    hidden = login.hvdctr("launch -H a,b --audit python -I -c pass", cwd="work")

    assert "cannot see into this script: its step is compiled by XLA" in compiled.stderr
    assert "never calls hvd.init()" in compiled.stderr
    assert hidden.stderr.startswith("warning: audit: it cannot see into this script: no Python")


def test_the_users_own_sitecustomize_still_runs(login, start):
    login.write("/home/shared/site/sitecustomize.py", "MINE = 'mine'")
    start("-H a --mount /home/shared")
    line = "launch -H a --audit -x PYTHONPATH=/home/shared/site python -c"

    done = login.hvdctr(line, "import sitecustomize; print(sitecustomize.MINE)", cwd="work")

    assert done.stdout == "[0] mine\n"


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_horovods_own_benchmark_has_no_fault(login, start, shared):
    script = shared(needs.checkout("horovod/horovod") / "examples/tensorflow2/tensorflow2_synthetic_benchmark.py")
    start("-H a,b --mount /home/shared")
    options = "--no-cuda --batch-size 2 --num-warmup-batches 1 --num-batches-per-iter 4 --num-iters 2"

    done = login.hvdctr(f"launch -H a,b --audit python {script} {options}", cwd="work")

    assert (named(done), ALL_CHECKED in said(done)) == ([], True), said(done)


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_the_example_is_right_and_resumes(cluster, login, image):
    needs.runtime("bwrap")
    login.run("cp", "-r", REPOSITORY / "examples", "work")
    line = f"launch --job-file hosts.yaml --image {image} --runtime bwrap --audit python train.py --epochs"

    first, second = (login.hvdctr(f"{line} {epochs}", cwd="work/examples") for epochs in (2, 3))

    assert (named(first), named(second), "cannot" in first.stderr.partition("audit:")[2]) == ([], [], False)
    assert "learning rate 0.01 at first, 0.010" in first.stderr
    assert "[0] resuming after epoch 2\n[0] Epoch 3/3\n" in second.stdout
    assert float(re.findall(r"accuracy: (\S+)", second.stdout)[-1]) > 0.9
