"""The benchmarks on real TensorFlow and Horovod. No test depends on how fast they are."""

import json
import re
from xml.etree import ElementTree

import pytest

from tests.harness import needs, promises, releases
from tests.harness.command import refused
from tests.harness.images import DATA

BRIEF = "--warmup 1 --steps 2 --rounds 2"


@pytest.fixture
def bench(login, start):
    start("-H a,b --mount /home/shared")
    return lambda line, **options: login.hvdctr(f"bench {line}", cwd="work", **options)


@pytest.fixture
def wrong_allreduce(login, bench):
    """The option that makes rank 1's allreduce wrong."""
    login.write("/home/shared/wrong.c", (DATA / "wrong_allreduce.c").read_text())
    login.hvdctr("launch -H a mpicc -shared -fPIC -o /home/shared/wrong.so /home/shared/wrong.c", cwd="work")
    return "-x LD_PRELOAD=/home/shared/wrong.so"


@pytest.mark.tensorflow
@pytest.mark.thorough
def test_scaling_as_a_table_json_and_a_plot(login, bench):
    done = bench(f"synthetic -H a:2,b:1 {BRIEF} --scaling --plot s.svg --save s.json")

    result = json.loads(login.path("work/s.json").read_text())
    assert [(each["rank"], each["host"]) for each in result["by_rank"]] == [(0, "a"), (1, "a"), (2, "b")]
    assert [(each["ranks"], each["hosts"]) for each in result["scaling"]] == [(1, 1), (2, 1), (3, 2)]
    one, _, three = (each["images_per_second"]["mean"] for each in result["scaling"])
    assert result["scaling"][2]["efficiency"] == pytest.approx(three / one / 3)
    assert three == pytest.approx(sum(each["together"]["mean"] for each in result["by_rank"]))
    assert re.search(rf"\n3 +2 +{three:.1f} \+- ", done.stdout)
    assert len(ElementTree.parse(login.path("work/s.svg")).findall("{*}circle")) == 3
    promises.keys_kept("bench synthetic", result | {"findings": []})


@pytest.mark.parametrize("options", ["--model resnet50 --batch-size 1", "--fp16 --batch-size 2", "--xla --gloo"])
@pytest.mark.thorough
@pytest.mark.tensorflow
def test_synthetic_options(bench, options):
    result = json.loads(bench(f"synthetic -H a,b {BRIEF} --json {options}").stdout)

    assert (result["fp16"], result["xla"], result["ranks"]) == ("fp16" in options, "xla" in options, 2)
    assert result["weights"] == (25_557_032 if "resnet50" in options else 98_970)


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_a_slow_rank_is_named(login, bench):
    """On b, every step ends with a pause."""
    pause = "s = tf.compat.v1.Session; run = s.run; s.run = lambda *given: (run(*given), time.sleep(0.5))[0]"
    text = f"import os, time\nif os.uname()[1] == 'b':\n import tensorflow as tf; {pause}"
    login.write("/home/shared/slow/sitecustomize.py", text)

    done = bench(f"synthetic -H a,b {BRIEF} --batch-size 2 -x PYTHONPATH=/home/shared/slow")

    assert "warning: b: rank 1 is slow, at " in done.stderr


@pytest.mark.tensorflow
@pytest.mark.thorough
def test_allreduce_names_a_slow_link(cluster, login, start, bench):
    start("-H c --mount /home/shared")
    device = f"dev {cluster['b'].interface} root"
    with cluster["b"].changed(f"tc qdisc add {device} tbf rate 8mbit burst 32k latency 1s", f"tc qdisc del {device}"):
        result = json.loads(bench("allreduce -H a,b,c --max-size 20K --iterations 2 --json").stdout)

    assert [each["bytes"] for each in result["sizes"]] == [4, 16, 64, 256, 1024, 4096, 16384, 20480]
    assert {(each["checked"], each["wrong"]) for each in result["sizes"]} == {(9, 0)}
    assert [each["source"] for each in result["links"][:2]] == ["b", "b"]
    assert result["slowest_link"]["bytes_per_second"] < 1.5e6
    assert [each["name"] for each in result["findings"]] == ["slow-link"]
    promises.keys_kept("bench allreduce", result)


@pytest.mark.tensorflow
def test_convergence_on_a_sound_cluster(bench):
    result = json.loads(bench("convergence -H a:2,b:1 --json").stdout)

    assert (result["ok"], result["findings"], result["ranks"]) == (True, [], 3)
    assert 0 < result["weights_error"] < result["tolerance"] / 10
    assert result["loss"] < result["first_loss"] / 2
    promises.keys_kept("bench convergence", result)


@pytest.mark.tensorflow
def test_a_wrong_allreduce_fails_convergence(bench, wrong_allreduce):
    done = bench(f"convergence -H a,b {wrong_allreduce}", status=1)

    refused(done, "error: b: at step 1, the allreduce gave rank 1 a wrong average: the cluster is at fault")
    assert "trains correctly" not in done.stdout


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_a_wrong_allreduce_fails_allreduce(bench, wrong_allreduce):
    done = bench(f"allreduce -H a,b --max-size 1K --no-links {wrong_allreduce}", status=1)

    refused(done, "error: b: the allreduce gave rank 1 wrong sums, first at 4 B")


def test_cnn_without_its_script(bench):
    refused(bench("cnn -H a,b --script /home/shared/absent", status=1), "there is no tf_cnn_benchmarks.py at /home/")


@pytest.mark.parametrize("source", ["--script", "--sync-source"])
@pytest.mark.thorough
@pytest.mark.tensorflow
def test_the_real_tf_cnn_benchmarks(login, shared, image, source):
    needs.runtime("bwrap")
    checkout = shared(needs.checkout("tensorflow/benchmarks"))
    line = f"bench cnn --image {image} --runtime bwrap --mount /home/shared -H a,b {source} {checkout} --save cnn.json"

    done = login.hvdctr(f"{line} --model=trivial --batch_size 8 --num_batches=10 --num_warmup_batches=1", cwd="work")

    assert (done.stdout + done.stderr).count("total images/sec: ") == 1
    assert float(done.stdout.split()[-1]) > 0
    assert "--variable_update=horovod --device=cpu --data_format=NHWC" in done.stdout
    assert re.search(r"\[0\] Batch size: +16 global", done.stderr)
    promises.keys_kept("bench cnn", json.loads(login.path("work/cnn.json").read_text()))


@pytest.mark.parametrize("release", releases.RELEASES)
@pytest.mark.thorough
@pytest.mark.tensorflow
def test_on_an_older_tensorflow(login, start, shared, image, release):
    prefix = shared(releases.installed(release, image))
    login.write("/home/shared/training.py", (DATA / "training.py").read_text())
    start("-H a,b --mount /home/shared")
    where = f"-H a,b -x PATH={prefix}/bin:/usr/bin:/bin"
    lines = [
        f"synthetic {BRIEF} --xla",
        f"synthetic {BRIEF} --model resnet50 --batch-size 1",
        "allreduce",
        "convergence",
    ]

    results = [json.loads(login.hvdctr(f"bench {line} {where} --json", cwd="work").stdout) for line in lines]

    assert {(each["ok"], each["tensorflow"].rpartition(".")[0], each["ranks"]) for each in results} == {
        (True, release, 2)
    }
    assert len(results[2]["links"]) == 2
    for style in ("keras", "tape") if release != "1.15" else ():  # test_audit_of_public_programs.py has that
        done = login.hvdctr(f"launch {where} --audit python3 /home/shared/training.py {style} summed", cwd="work")
        assert "warning: audit: the gradients are summed" in done.stderr
