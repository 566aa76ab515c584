"""`launch --audit` on other people's programs: as they are published, and with one fault planted in each."""

import contextlib
import os
import re
import signal
import subprocess

import pytest

from tests.cluster.conftest import need_runtime
from tests.harness import needs, releases
from tests.harness.audits import FAULTS, named, said
from tests.harness.command import output
from tests.harness.images import DATA

pytestmark = [pytest.mark.framework, pytest.mark.thorough]
ON_CPUS = "--variable_update=horovod --device=cpu --data_format=NHWC --num_batches=10 --num_warmup_batches=1"
SEEDED = "import numpy; numpy.random.seed(0); hvd.init()"
SUMMED = (r"(hvd\.DistributedOptimizer\(\s*opt(imizer)?)(, op=[^,]*)?", r"\1, op=hvd.Sum")
DRIFT = (r"hvd\.DistributedOptimizer\(", "(lambda each, **_: each)(")
NO_BROADCAST = (r"hvd\.BroadcastGlobalVariablesHook\(0\)", "tf.train.SessionRunHook()")
NO_CALLBACK = (r"hvd\.callbacks\.BroadcastGlobalVariablesCallback\(0\),", "")
EVERY_RANK = (r"hvd\.rank\(\) == 0", "True")
OF_KERAS = {"summed": SUMMED, "drift": DRIFT, "no-broadcast": NO_CALLBACK}
# By program: its TensorFlow, and for each fault a pattern and what replaces it.
HOROVODS = {
    "tensorflow/tensorflow_mnist.py": (
        "1.15",
        {"summed": SUMMED, "drift": DRIFT, "no-broadcast": NO_BROADCAST, "unsharded": (r"hvd\.init\(\)", SEEDED)},
    ),
    "tensorflow/tensorflow_mnist_estimator.py": (
        "1.15",
        {"drift": DRIFT, "unsharded": ("shuffle=True", "shuffle=False"), "one-checkpoint": EVERY_RANK},
    ),
    "tensorflow/tensorflow_keras_mnist.py": ("1.15", {"summed": SUMMED, "drift": DRIFT}),
    "keras/keras_mnist.py": ("1.15", {**OF_KERAS, "unsharded": (r"hvd\.init\(\)", SEEDED)}),
    "tensorflow2/tensorflow2_keras_mnist.py": (None, {**OF_KERAS, "unsharded": (r"\(10000\)", "(10000, seed=1)")}),
}
AVERAGED = ("average=False, ", "")
OF_THE_BENCHMARK = {
    "no-broadcast": (r"hvd\.broadcast_global_variables\(0\)", "None"),
    "drift": (r"hvd\.allreduce\(grad, [^)]*\)", "grad"),
    "unsharded": (r"seed_adjustment = hvd\.rank\(\)", "seed_adjustment = 0"),
    "one-checkpoint": (r"is_chief = hvd\.rank\(\) == 0", "is_chief = True"),
}
# SSD imports these from tensorflow/models, and uses them only for real data.
UNUSED = ("box_coders/faster_rcnn_box_coder", "matchers/argmax_matcher")
UNUSED += ("core/box_list", "core/region_similarity_calculator", "core/target_assigner")
WRAPPING = r"ddp_model = DDP\(.*"
THROUGH_MORE = "ddp_model.register_forward_hook(lambda *given: model.more(given[-1]))"
OF_DDP = {
    "ddp/example.py": {
        "drift": (r"outputs = ddp_model", "outputs = model"),
        "no-broadcast": (WRAPPING, r"\g<0>; model.net1.reset_parameters()"),
        "unsharded": (WRAPPING, r"\g<0>; torch.manual_seed(0)"),
        "summed": (r"optimizer\.step", r"[each.grad.mul_(2) for each in model.parameters()]; \g<0>"),
        "outside-ddp": (WRAPPING, r"\g<0>; model.more = nn.Linear(5, 5); " + THROUGH_MORE),
    },
    "ddp-tutorial-series/multigpu_torchrun.py": {
        "same-order": (r"self\.train_data\.sampler\.set_epoch\(epoch\)", "pass"),
        "unsharded": (r"DistributedSampler\(dataset\)", "DistributedSampler(dataset, 1, 0)"),
        "one-checkpoint": (r"self\.gpu_id == 0 and ", ""),
    },
}
# The tests cannot download MNIST.
OFFLINE = """\
import numpy as np, tensorflow as tf
digits = np.random.RandomState(1).randint(0, 255, (2560, 28, 28), "uint8"), np.arange(2560) % 10
tf.keras.datasets.mnist.load_data = lambda *_, **__: (digits, digits)
if tf.__version__ < "2":
    import keras.datasets.mnist
    keras.datasets.mnist.load_data = tf.keras.datasets.mnist.load_data
"""
# The tutorial's ranks each make up their own data, and it insists on NCCL.
LIKE_A_GPU = """
torch.manual_seed(0)
torch.cuda.set_device = lambda _: None
torch.Tensor.pin_memory = lambda self, *_: self
join = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend: join("gloo")
"""


def planted(text, change):
    changed, count = re.subn(*change, text)
    assert count, f"the program no longer has {change[0]}"
    return changed


def cases(programs):
    return [(program, fault) for program, faults in programs.items() for fault in (None, *faults)]


@pytest.fixture
def folder(tmp_path):
    return f"/home/shared/{tmp_path.name}"


@pytest.fixture
def audit(cluster, login, built, unpacked, shared, folder):
    """Runs a job to its end; or with `until`, until the audit has said that."""

    def audit(image, line, release=None, until=None, flags="--audit", hosts="a,b"):
        path = built(image)
        flags += f" -x PATH={shared(releases.installed(release, path))}/bin:/usr/bin:/bin" if release else ""
        where = f"--image {unpacked(path)} --runtime {need_runtime(cluster, 'bwrap')} --mount /home/shared -H {hosts}"
        words = f"hvdctr launch {where} --grace 0 -x PYTHONPATH={folder}/site {flags} python3 {line}".split()
        if not until:
            return login.run(*words, cwd=folder, status=None)
        with login.started("sh", "-c", 'exec "$@" >/dev/null', "sh", *words, cwd=folder) as job:
            seen = ""
            while not all(each in seen for each in until) and (more := job.stderr.readline()):
                seen += more
            with contextlib.suppress(ProcessLookupError):
                os.kill(job.inner, signal.SIGINT)
            return subprocess.CompletedProcess(words, 0, "", seen + job.communicate()[1])

    return audit


@pytest.mark.parametrize(("program", "fault"), cases({name: each[1] for name, each in HOROVODS.items()}))
def test_horovods_examples(login, audit, folder, program, fault):
    release, faults = HOROVODS[program]
    text = (needs.checkout("horovod/horovod") / "examples" / program).read_text()
    login.write(f"{folder}/train.py", planted(text, faults[fault]) if fault else text)
    login.write(f"{folder}/site/sitecustomize.py", OFFLINE)

    done = audit("cpu", "train.py", release, until=["audit: 2 ranks; ", FAULTS.get(fault, "")])

    if fault != "one-checkpoint" or "audit: 2 ranks" in done.stderr:  # or the ranks have failed over their checkpoint
        assert re.search(r"a batch of 1(00|28) on each", said(done)), done.stderr
    assert [each for each in named(done) if each in FAULTS] == ([fault] if fault else []), done.stderr
    assert fault or "cannot" not in said(done), said(done)


@pytest.fixture
def benchmark(cluster, login, folder):
    """Writes tf_cnn_benchmarks with these changes, and gives its line."""

    def benchmark(*changes, branch="master"):
        login.run("mkdir", "-p", f"{folder}/cnn")
        source, archive = needs.checkout("tensorflow/benchmarks"), login.path(f"{folder}/cnn.tar")
        output("git", "-C", source, "archive", "-o", archive, f"origin/{branch}:scripts/tf_cnn_benchmarks")
        login.run("tar", "-xf", "../cnn.tar", cwd=f"{folder}/cnn")
        main = login.path(f"{folder}/cnn/benchmark_cnn.py")
        for each in changes:
            main.write_text(planted(main.read_text(), each))
        return f"cnn/tf_cnn_benchmarks.py {ON_CPUS}"

    return benchmark


def test_tf_cnn_benchmarks_sums_its_gradients(audit, benchmark):
    done = audit("cpu", f"{benchmark()} --model=trivial --batch_size=8")

    assert (done.returncode, named(done), "cannot" in said(done)) == (0, ["summed"], False), done.stderr
    assert "a batch of 8 on each" in said(done)


def test_it_does_so_for_ssd_too(login, audit, benchmark, shared, built, folder):
    """SSD needs tf.contrib, and has its channels first."""
    for each in UNUSED:
        login.write(f"{folder}/site/object_detection/{each}.py", "")
    line = f"{benchmark(branch='cnn_tf_v1.15_compatible')} --model=ssd300 --data_name=coco --batch_size=1"
    flags = f"--audit -x PYTHONPATH={folder}/site:{shared(releases.with_channels_first(built('cpu')))}"

    done = audit("cpu", f"{line} --data_format=NCHW --mkl --kmp_affinity=none --kmp_settings=0", "1.15", flags=flags)

    assert (done.returncode, named(done), "cannot" in said(done)) == (0, ["summed"], False), done.stderr
    assert "a batch of 1 on each" in said(done)


@pytest.mark.parametrize("fault", [None, *OF_THE_BENCHMARK])
def test_tf_cnn_benchmarks_once_it_averages(audit, benchmark, fault):
    line = benchmark(AVERAGED, *([OF_THE_BENCHMARK[fault]] if fault else []))

    done = audit("cpu", f"{line} --model=trivial --batch_size=8 --train_dir=saved")

    assert named(done) == ([fault] if fault else []), done.stderr


def test_tf_cnn_benchmarks_trains_bit_for_bit_as_without(login, audit, benchmark, folder):
    for name, flags in (("audited", "--audit"), ("plain", "")):
        assert audit("cpu", f"{benchmark()} --model=trivial --batch_size=8 --train_dir={name}", flags=flags).stdout

    audited, plain = (max(login.path(f"{folder}/{name}").glob("*-11.data-*")) for name in ("audited", "plain"))
    assert audited.read_bytes() == plain.read_bytes()


@pytest.mark.parametrize(("program", "fault"), cases(OF_DDP))
def test_the_ddp_examples_of_pytorch(login, audit, folder, program, fault):
    path = needs.checkout("pytorch/examples") / "distributed" / program
    is_tutorial = "tutorial" in program
    login.write(f"{folder}/train.py", planted(path.read_text(), OF_DDP[program][fault]) if fault else path.read_text())
    login.write(f"{folder}/datautils.py", path.with_name("datautils.py").read_text() if is_tutorial else "")
    login.write(f"{folder}/site/sitecustomize.py", (DATA / "accelerator.py").read_text() + LIKE_A_GPU * is_tutorial)

    # The tutorial saves on each host's first rank, which is right only where the hosts do not share their folder.
    done = audit("pytorch", "train.py 3 1" if is_tutorial else "train.py", hosts="a:2" if is_tutorial else "a,b")

    assert named(done) == ([fault] if fault else []), done.stderr
