"""Other people's PyTorch, Lightning, JAX and TensorFlow programs, as they publish them, on the awkward hosts."""

import json
import re

import pytest
import yaml

from tests.cluster.conftest import assert_trained, need_runtime
from tests.harness import needs
from tests.harness.cluster import REPOSITORY
from tests.harness.images import DATA

pytestmark = [pytest.mark.xdist_group("public programs"), pytest.mark.framework, pytest.mark.thorough]
WORK = "/home/shared/public"


@pytest.fixture
def launch(cluster, login, built, unpacked):
    login.run("install", "-Dm644", "-t", WORK, *DATA.glob("*.py"))

    def launch(image, line, *more):
        path = built(image) if image == "tiny" else unpacked(built(image))
        where = f"--image {path} --runtime {need_runtime(cluster, 'bwrap')} --mount /home/shared"
        return login.hvdctr(f"launch {where} {line}", *more, cwd=WORK)

    return launch


@pytest.fixture
def like_ngc(launch, shared):
    """Launches in an image that has Open MPI, and PyTorch with its companions."""
    prefix = needs.lightning()
    options = f"--mount {shared(prefix)}:{prefix} -x PATH={prefix}/bin:/usr/bin:/bin -x PL_USE_MOCKED_MNIST=1"
    return lambda line: launch("tiny", f"{options} {line}")


def published(repository, path):
    return (needs.checkout(repository) / path).read_text()


@pytest.mark.parametrize("program", ["python", "torchrun"])
def test_the_ddp_example_of_pytorch(login, launch, program):
    login.write(f"{WORK}/example.py", published("pytorch/examples", "distributed/ddp/example.py"))
    login.write(f"{WORK}/hardware/sitecustomize.py", (DATA / "accelerator.py").read_text())

    done = launch("pytorch", f"-H a:2,b:1 -x PYTHONPATH={WORK}/hardware {program} example.py")

    assert done.stdout.count("world_size = 3, rank = ") == 3
    assert sorted(re.findall(r"training completed in rank (\d)", done.stdout)) == ["0", "1", "2"]


def test_a_lightning_example_reaches_the_loss_of_one_process(login, like_ngc):
    script = "pytorch/basics/backbone_image_classifier.py"
    login.write(f"{WORK}/{script}", published("Lightning-AI/pytorch-lightning", f"examples/{script}"))
    like_ngc("-H a python digits.py lightning Datasets/MNIST/complete")
    brief = "--trainer.strategy=ddp --trainer.devices=1 --trainer.max_steps=20 --trainer.limit_val_batches=1"

    def loss(start, hosts):
        done = like_ngc(f"{start} {script} {brief} --trainer.num_nodes={hosts} --data.batch_size={64 // hosts}")
        assert f"Starting with {hosts} processes" in done.stderr
        return float(re.search(r"test_loss\W+(\d+\.\d+)", done.stdout)[1])

    alone = loss("-H a --launcher torch python", 1)

    assert alone < 2  # it starts at more than ln 10
    for start in ("python", "--launcher torch python", "torchrun"):
        assert loss(f"-H a,b {start}", 2) == pytest.approx(alone, rel=1e-4), start


@pytest.mark.parametrize("start", ["python", "--launcher torch python"])
def test_hugging_faces_trainer_and_accelerate_see_all_ranks(like_ngc, start):
    assert_trained(like_ngc(f"-H a:2,b:1 {start} train_transformers.py"), 3)


def test_the_multi_process_example_of_jax(launch):
    job = yaml.safe_load(published("jax-ml/jax", "examples/k8s/example.yaml"))
    (container,) = job["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"]

    done = launch("jax", "-H a:2,b:1", *container["command"], *container["args"])

    assert sorted(line.count("CpuDevice") for line in done.stdout.splitlines()) == [1, 1, 1, 3, 3, 3]


def test_the_transformer_of_jaxs_cookbook_reaches_the_loss_of_one_process(login, launch):
    """Its own main program is for one process and a million steps, so this calls its training loop."""
    login.write(f"{WORK}/cookbook.py", published("jax-ml/jax", "docs/the-training-cookbook.py"))
    small = "mesh_shape=(2,), num_train_steps=6, num_layers=1, embed_dim=32, mlp_dim=32, head_dim=8, dtype='float32'"
    small += ", learning_rate=0.01, host_batch_size=4 // jax.process_count()"
    script = f"import jax; jax.distributed.initialize(); from cookbook import *; train_loop(Config({small}))"

    def losses(line):
        said = launch("jax", f"{line} python -c", script).stdout
        return [float(each) for each in re.findall(r"\[0\] step: \d\s+train_loss: (\S+)", said)]

    alone = losses("-H a -x JAX_NUM_CPU_DEVICES=2")

    assert alone[4] < alone[0]
    assert losses("-H a,b") == pytest.approx(alone, rel=1e-4)


def test_the_multi_worker_keras_tutorial(login, launch):
    """It sets no seed, so its loss cannot be compared."""
    notebook = published("tensorflow/docs", "site/en/tutorials/distribute/multi_worker_with_keras.ipynb")
    for first, *lines in (cell["source"] for cell in json.loads(notebook)["cells"] if cell["source"]):
        if first.startswith("%%writefile"):
            login.write(f"{WORK}/{first.split()[1]}", "".join(lines))
    launch("cpu", "-H a python digits.py keras .")
    loading = "lambda: [[np.load('mnist.npz')[f'{axis}_{part}'] for axis in 'xy'] for part in ('train', 'test')]"
    text = f"import numpy as np, tensorflow as tf\ntf.keras.datasets.mnist.load_data = {loading}\n"
    login.write(f"{WORK}/offline/sitecustomize.py", text)

    done = launch("cpu", f"--launcher tensorflow -H a,b -x PYTHONPATH={WORK}/offline python main.py")

    first, second = (re.findall(rf"\[{rank}\][^\n]*70/70[^\n]*step - loss: (\S+)", done.stdout) for rank in (0, 1))
    assert (len(first), first) == (3, second), done.stdout
    assert float(first[2]) < float(first[0])


def test_tf_cnn_benchmarks_without_horovod_by_the_manuals_line(launch, shared):
    script = f"{shared(needs.checkout('tensorflow/benchmarks'))}/scripts/tf_cnn_benchmarks/tf_cnn_benchmarks.py"
    line = re.search(r"sh -c '(python tf_cnn_benchmarks[^']*)'", (REPOSITORY / "docs/frameworks.md").read_text())[1]
    on_cpus = "--device=cpu --local_parameter_device=cpu --data_format=NHWC --model=trivial --batch_size=8"
    line = f"{line.replace('tf_cnn_benchmarks.py', script)} {on_cpus} --num_batches=10 --num_warmup_batches=1"

    done = launch("cpu", "--launcher tensorflow -H a,b sh -c", line)

    assert len(re.findall(r"Batch size: +16 global", done.stdout)) == 2
    assert done.stdout.count("total images/sec: ") == 2
