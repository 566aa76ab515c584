import json

import pytest

from tests.cluster.conftest import need_runtime
from tests.harness import hardware, needs, promises
from tests.harness.cluster import HOME, SUBNET


def table(done):
    header, *rows = (line.split() for line in done.stdout.partition("\n\n")[0].splitlines())
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def test_this_machine(cluster, login):
    need_runtime(cluster, "bwrap")
    with login.small_disk(f"{HOME}/.cache", "10m"):
        done = login.hvdctr("doctor")

    assert "bwrap" in done.stdout
    assert f"warning: localhost: {HOME}/.cache/hvdctr has only 10 MB free" in done.stdout


def test_a_machine_without_user_namespaces(cluster, login):
    need_runtime(cluster, "bwrap")
    forbid = "echo 0 >/proc/sys/user/max_user_namespaces && exec setpriv --bounding-set=-all hvdctr doctor --json"

    done = login.run(
        "unshare",
        "--map-root-user",
        "sh",
        "-c",
        f"HVDCTR_HOME=~/work/own; export HVDCTR_HOME; {forbid} --runtime bwrap",
        status=1,
    )

    found = {each["check"]: each for each in json.loads(done.stdout)["findings"]}
    assert found["runtime"]["refusal"]
    assert "user.max_user_namespaces" in found["userns"]["fix"]


@pytest.mark.tensorflow
def test_a_healthy_cluster_in_depth(cluster, login, image):
    line = f"doctor -H a:2,b,c --image {image} --runtime {need_runtime(cluster, 'bwrap')} --deep --json"

    done = login.hvdctr(line, cwd="work")

    report = json.loads(done.stdout)
    assert (report["ok"], report["findings"], "warning" in done.stderr) == (True, [], False)
    assert [host["checks"]["allreduce"] for host in report["hosts"]] == [
        {"status": "ok", "note": "right on 4 ranks"}
    ] * 3
    assert report["hosts"][0]["checks"]["network"]["note"] == f"{SUBNET}.0/24"
    assert [(each["source"], each["target"]) for each in report["links"]] == [("a", "b"), ("b", "c"), ("c", "a")]
    assert cluster.leftovers() == []
    promises.keys_kept("doctor --deep", {"links": report["links"]})


def test_every_fault_is_found_in_one_run_and_equal_ones_are_grouped(cluster, login, start):
    with hardware.gpus(cluster["a"], 1):
        start("-H a,b")
        with cluster["b"].firewall("22, 12345"):
            done = login.hvdctr("doctor -H a,b,c python absent.py", cwd="work", status=1)

    cells = table(done)
    assert [cells[name]["worker"] for name in "abc"] == ["ok", "ok", "FAIL"]
    assert [cells[name]["gpus"] for name in "abc"] == ["ok", "FAIL", "-"]
    assert [cells[name]["network"] for name in "ab"] == ["ok", "FAIL"]
    assert "error: a, b: the container cannot read absent.py" in done.stdout
    assert done.stdout.count("\nerror: ") == done.stdout.count("\n  fix: ") == 4


def test_hosts_without_workers_and_a_slow_link(cluster, login):
    needs.program("nft")
    with cluster["c"].filtering(f"ip saddr {cluster['b'].address} limit rate over 5 mbytes/second drop"):
        done = login.hvdctr("doctor -H a,b,c,nowhere --deep", status=1)

    assert [row["login"] for row in table(done).values()] == ["ok", "ok", "ok", "FAIL"]
    assert table(done)["b"]["links"] == "warn"
    assert "warning: b: it sends " in done.stdout


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_an_allreduce_that_fails_is_explained(login, start):
    start("-H a,b")

    done = login.hvdctr("doctor -H a,b --deep -mca btl self", cwd="work", status=1)

    assert "FAIL" in {row["allreduce"] for row in table(done).values()}
    assert "rank " in done.stdout.partition("error: ")[2]
