"""`launch --audit` on graphs, tf.distribute, Keras 3 and PyTorch, with scripts that have at most one fault."""

import subprocess
import sys

import pytest

from tests.cluster.conftest import need_runtime
from tests.harness import needs, releases
from tests.harness.audits import ALL_CHECKED, named, said, weights
from tests.harness.images import DATA

pytestmark = pytest.mark.framework
EVERYWHERE = ("no-broadcast", "drift", "unsharded", "summed")
KINDS = {  # each with the faults that its script can have
    "session": EVERYWHERE,
    "estimator": ("drift", "unsharded", "summed", "one-checkpoint"),
    "fit": ("unsharded", "no-init", "one-checkpoint"),
    "loop": EVERYWHERE,
    "keras3": (*EVERYWHERE, "one-checkpoint"),
    "ddp": (*EVERYWHERE, "no-init", "one-checkpoint", "same-order", "outside-ddp"),
    "horovod": (*EVERYWHERE, "one-checkpoint", "same-order"),
}
ALWAYS_RUN = ("session summed", "loop summed", "ddp outside-ddp", "ddp one-checkpoint")


def with_keras_3():
    """A folder of packages with a TensorFlow that has it."""
    folder = needs.CACHE / "tensorflow-2.19"
    if not (folder / "keras").exists():
        options = ["--quiet", "--python-version=3.11", "--only-binary=:all:", f"--target={folder}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, "tensorflow-cpu==2.19.*"], check=True)
    return folder


@pytest.fixture
def train(cluster, login, built, unpacked, shared, tmp_path):
    folder = f"/home/shared/{tmp_path.name}"

    def train(kind, *words, flags="--audit", status=0):
        login.run("sh", "-c", f'rm -rf {folder}; install -Dm644 -t {folder} "$@"', "sh", *DATA.glob("training*.py"))
        image, script = built("pytorch" if kind == "ddp" else "cpu"), "graph"
        if kind in ("fit", "loop", "keras3"):
            flags, script = f"{flags} --launcher tensorflow", "distribute"
        if kind == "keras3":
            flags, kind = f"{flags} -x PYTHONPATH={shared(with_keras_3())}", "loop"
        if kind == "horovod":
            flags += f" -x PATH={shared(releases.installed('pytorch', image))}/bin:/usr/bin:/bin"
        script = "pytorch" if kind in ("ddp", "horovod") else script
        where = f"--image {unpacked(image)} --runtime {need_runtime(cluster, 'bwrap')} --mount /home/shared -H a,b"
        line = f"launch {where} {flags} python3 training_{script}.py {kind}"
        return login.hvdctr(line, *words, cwd=folder, status=status)

    return train


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[] if case in ALWAYS_RUN else pytest.mark.thorough)
        for case in (f"{kind} {fault}" for kind, faults in KINDS.items() for fault in faults)
    ],
)
def test_a_script_with_one_fault(train, case):
    done = train(*case.split(), status=None if "one-checkpoint" in case else 0)  # two that write at once may fail

    assert named(done) == case.split()[1:], done.stderr


@pytest.mark.parametrize("case", [*KINDS, "ddp closure", "ddp scaled"])
@pytest.mark.thorough(case=["session", "fit", "loop", "keras3", "horovod", "ddp", "ddp closure", "ddp scaled"])
def test_a_right_script_trains_bit_for_bit_as_without(train, case):
    audited, plain = train(*case.split()), train(*case.split(), flags="")

    assert (named(audited), weights(audited)) == ([], weights(plain))
    assert (ALL_CHECKED in said(audited), "cannot" in said(audited)) == (True, False), said(audited)
    assert "2 ranks; a batch of 16 on each, so a global batch of 32; " in said(audited)
    assert " with learning rate 0.01, on the mean gradient" in said(audited)


@pytest.mark.thorough
def test_accumulated_gradients_make_a_larger_batch(train):
    done = train("ddp", "accumulated")

    assert (named(done), ALL_CHECKED in said(done)) == ([], True)
    assert "a batch of 32 on each, so a global batch of 64; " in said(done)


@pytest.mark.thorough
def test_hosts_that_save_to_their_own_disks_write_two_checkpoints(cluster, login, built, unpacked):
    for name in "ab":
        cluster[name].run("cp", DATA / "training_pytorch.py", "work")
    line = f"launch --image {unpacked(built('pytorch'))} --runtime {need_runtime(cluster, 'bwrap')} -H a,b --audit"

    done = login.hvdctr(f"{line} python training_pytorch.py ddp one-checkpoint", cwd="work")

    assert (named(done), "checked: no two ranks wrote one checkpoint" in said(done)) == ([], True)
