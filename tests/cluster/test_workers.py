import contextlib
import fcntl
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest

from tests.cluster.conftest import need_runtime
from tests.harness import hardware, needs
from tests.harness.cluster import HOME, UID, eventually
from tests.harness.command import refused


def record(host, port=12345):
    return json.loads(host.path(f"/tmp/hvdctr-{UID}/workers/{port}/record.json").read_text())


def test_starting_twice_is_harmless(cluster, start):
    start("-H a")
    before = record(cluster["a"])

    again = start("-H a,b --json")
    other = start("-H a --env NEW=1", status=1)

    assert [row["started"] for row in json.loads(again.stdout)["workers"]] == [False, True]
    refused(other, "a: the worker that runs on port 12345 differs in: variables", "stop-worker -H a --port 12345")
    assert record(cluster["a"]) == before


def test_two_starts_at_once_give_one_worker(cluster, login, image):
    line = f"hvdctr start-worker -H a --runtime {need_runtime(cluster, 'bwrap')} --image {image}"

    done = login.run("sh", "-c", f"{line} & {line} & wait", cwd="work")

    assert sorted(done.stdout.splitlines()) == [
        f"a: worker {s} on port 12345 (bwrap)" for s in ("already running", "ready")
    ]


@pytest.mark.thorough
def test_a_tree_that_other_hosts_hold_for_long_is_waited_for(cluster, login, start):
    start("-H a", runtime="enroot")
    login.hvdctr("stop-worker -H a")
    locks = [path.open() for path in cluster["a"].path(".cache/hvdctr/trees").glob("*/.lock")]
    for lock in locks:
        fcntl.flock(lock, fcntl.LOCK_EX)
        threading.Timer(36, lock.close).start()  # enroot gives up after 30 s

    start("-H a --start-timeout 90", runtime="enroot")

    assert locks
    assert all(lock.closed for lock in locks)


def test_a_node_starts_its_own_worker_with_keys_that_it_was_sent(cluster, login, image):
    login.hvdctr("keys distribute -H b")
    node = cluster["b"]
    shutil.copyfile(image, node.path("work/image.sqsh"))

    node.hvdctr(f"start-worker --runtime {need_runtime(cluster, 'bwrap')} --image ./image.sqsh", cwd="work")

    assert sorted(path.name for path in node.path(".config/hvdctr/keys").glob("[!.]*")) == [
        "authorized_keys",
        "format",
        "ssh_host_ed25519_key",
    ]
    assert login.hvdctr("launch -H b hostname", cwd="work").stdout == "[0] b\n"
    refused(node.hvdctr("launch true", status=1), "no --image is named", "has no private key")


def test_distribute_does_not_overwrite_keys_that_a_host_made(cluster, login):
    cluster["a"].hvdctr("keys init")
    theirs = cluster["a"].path(".config/hvdctr/keys/id_ed25519").read_text()

    refused(login.hvdctr("keys distribute -H a,b", status=1), "a: ", "holds another private key", "--force")
    done = login.hvdctr("keys distribute -H a,b --force")

    assert done.stdout == "a: keys installed\nb: has these keys already\n"
    assert cluster["a"].path(".config/hvdctr/keys/old-1/id_ed25519").read_text() == theirs


def test_mounts_and_variables_reach_the_ranks_unchanged(cluster, login, start, runtime):
    folder = 'work/odd, "name" $x\\'
    value = "two\nlines, 'quoted' \"twice\" $HOME ${HOME} `id` s3cret"
    cluster["a"].write(f"{folder}/file", "content")

    start("-H a --env TOKEN --mount", f"{HOME}/{folder}:/my data:ro", runtime=runtime, env={"TOKEN": value})

    script = "import json, os; print(json.dumps([os.environ['TOKEN'], open('/my data/file').read()]))"
    assert json.loads(login.hvdctr("launch -H a python -c", script, cwd="work").stdout[4:]) == [value, "content"]
    assert "Read-only" in login.hvdctr("launch -H a touch '/my data/new'", cwd="work", status=1).stderr
    assert not cluster["a"].running("s3cret")
    if runtime == "docker":
        assert "s3cret" not in cluster["a"].run("docker", "inspect", f"hvdctr-{UID}-12345").stdout


@pytest.mark.fault(22)
def test_a_worker_has_the_hosts_shared_memory(cluster, login, start, runtime):
    start("-H a", runtime=runtime)

    login.hvdctr("launch -H a touch /dev/shm/seen", cwd="work")

    cluster["a"].path("/dev/shm/seen").unlink()


@pytest.mark.fault(5)
@pytest.mark.thorough
# Root's Apptainer demands every capability, and root on a virtual test machine may lack one.
@pytest.mark.parametrize("runtime", ["docker", "enroot", "bwrap"], indirect=True)
def test_root_can_run_a_worker(cluster, login, start, runtime):
    start("-H a", runtime=runtime, root=True, cwd="/")

    assert login.hvdctr("launch -H a id -u", root=True, cwd="/").stdout == "[0] 0\n"


@pytest.mark.fault(29)
def test_stop_ends_everything_in_the_worker(cluster, login, start, runtime):
    start("-H a,b", runtime=runtime)
    with login.started("hvdctr", "launch", "-H", "a,b", "sh", "-c", "echo up; sleep 600", cwd="work") as job:
        assert "up" in job.stdout.readline()
        eventually(lambda: cluster["b"].running("sleep 600"))

        login.hvdctr("stop-worker -H b")

        assert not cluster["b"].running("hvdctr", "orted", "sleep")
        assert job.wait(30) != 0
        assert "error: b: the connection was lost" in job.stderr.read()
    assert login.hvdctr("stop-worker -H b").stdout == "b: no worker of yours runs on port 12345\n"


def test_a_worker_whose_keeper_was_killed_can_be_started_again(cluster, login, start, runtime):
    start("-H a", runtime=runtime)
    cluster["a"].run("kill", "-9", record(cluster["a"])["keeper"].split()[0])

    assert "ready" in start("-H a", runtime=runtime).stdout

    assert len(cluster["a"].running("sshd -De -f /run/hvdctr")) == 1


def test_stop_spares_a_process_that_has_the_workers_old_pid(cluster, login):
    node = cluster["a"]
    with node.started("sleep", "600") as stranger:
        pid = eventually(lambda: next(iter(node.running("sleep 600")), None))
        stale = f"{pid} 1 another-boot pid:[1]"
        node.run("mkdir", "-pm700", f"/tmp/hvdctr-{UID}")
        node.write(
            f"/tmp/hvdctr-{UID}/workers/12345/record.json", json.dumps({"format": 1, "keeper": stale, "stop": []})
        )
        node.write(f"/tmp/hvdctr-{UID}/workers/12345/child", stale)

        assert "no worker of yours" in login.hvdctr("stop-worker -H a").stdout

        assert stranger.poll() is None


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_foreground_worker_ends_with_the_command(cluster, login, image, ending):
    line = ["hvdctr", "start-worker", "-H", "a", "--foreground", "--runtime", need_runtime(cluster, "bwrap")]
    with login.started(*line, "--image", image, cwd="work") as command:
        assert "ready" in command.stdout.readline()

        os.kill(command.inner, ending)

        assert command.wait(30) == (130 if ending == signal.SIGINT else -signal.SIGKILL)
    eventually(lambda: not cluster["a"].running("hvdctr"), 15)


def test_enroot_hides_other_gpus_and_overrides_the_sites_settings(cluster, login, start):
    site = "printf 'ENROOT_%s y\\n' ROOTFS_WRITABLE MOUNT_HOME UNSHARE_PID >"
    settings = Path(needs.program("enroot")).parents[1].joinpath("etc/enroot/enroot.conf")
    with (
        hardware.gpus(cluster["a"], 3),
        cluster["a"].having("nvidia-container-cli", "#!/bin/sh\n"),
        cluster["a"].changed(f"{site} /run/site.conf && mount --bind /run/site.conf {settings}", f"umount {settings}"),
    ):
        start("-H a --gpu-ids 2", runtime="enroot")
        start("-H a --gpus 0 -p 12346", runtime="enroot")
    script = f'echo "${{CUDA_VISIBLE_DEVICES-unset}}"; ! touch /usr/new 2>/dev/null && [ ! -e {HOME}/.ssh ]'

    said = [login.hvdctr(f"launch -H a -p {port} sh -c", script, cwd="work").stdout for port in (12345, 12346)]

    assert said == ["[0] GPU-a2\n", "[0] \n"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.6", "driver is too old"),
        ("nvidia-container-cli: initialization error: nvml error: driver not loaded", "NVIDIA's hook has failed"),
        (None, "enroot cannot hand out GPUs"),
    ],
    ids=["old driver", "no driver", "no hook"],
)
def test_a_failure_of_nvidias_hook_is_explained(cluster, start, words, cause):
    failing = cluster["a"].having("nvidia-container-cli", f"#!/bin/sh\necho '{words}' >&2; exit 1\n")
    with hardware.gpus(cluster["a"], 1), failing if words else contextlib.nullcontext():
        refused(start("-H a", runtime="enroot", status=1), "a: ", cause)


def test_a_missing_uvm_device_is_asked_for_and_then_named(cluster, login, start):
    asking = '#!/bin/sh\necho "$@" >/tmp/asked; exit 1\n'
    with hardware.gpus(cluster["a"], 1), hardware.device(cluster["a"], "nvidiactl"):
        with cluster["a"].having("nvidia-modprobe", asking):
            start("-H a")

        refused(login.hvdctr("launch -H a true", cwd="work", status=1), "a: CUDA cannot start without /dev/nvidia-uvm")

    assert cluster["a"].path("/tmp/asked").read_text() == "-u -c=0\n"


def test_docker_is_asked_again_where_nvidias_toolkit_refuses_gpus(cluster, login, start):
    toolkit = f"""#!/bin/sh
for word; do
    shift
    case $word in
    --gpus=*) echo "invoking the hook directly is not supported: use --runtime=nvidia" >&2; exit 125 ;;
    --runtime=nvidia) word=--env=RUNTIME=nvidia ;;
    esac
    set -- "$@" "$word"
done
exec {needs.program("docker")} "$@"
"""
    with hardware.gpus(cluster["a"], 1), cluster["a"].having("docker", toolkit):
        start("-H a", runtime="docker")

        done = login.hvdctr("launch -H a printenv RUNTIME NVIDIA_VISIBLE_DEVICES", cwd="work")
        login.hvdctr("stop-worker -H a")

    assert done.stdout == "[0] nvidia\n[0] GPU-a0\n"


def test_gpus_are_chosen_from_what_the_host_has(cluster, login, start):
    with hardware.gpus(cluster["a"], 3):
        refused(start("-H a --gpus 4", status=1), "a: --gpus asks for 4, and nvidia-smi lists 3")
        refused(start("-H a --gpu-ids 1,7", status=1), "a: there is no GPU 7", "0, 1, 2")
        start("-H a --gpu-ids 2,0")
        done = login.hvdctr("launch -H a sh -c 'echo $CUDA_VISIBLE_DEVICES $(command -v nvidia-smi)'", cwd="work")
    with cluster["a"].having("nvidia-smi", "#!/bin/sh\necho Driver/library version mismatch; exit 18\n"):
        refused(start("-H a --port 12346", status=1), "a: nvidia-smi cannot list the GPUs", "mismatch", "--gpus 0")

    # A host without slots has one for each GPU.
    expected = [f"[{rank}] GPU-a2,GPU-a0 /usr/local/nvidia/bin/nvidia-smi" for rank in (0, 1)]
    assert sorted(done.stdout.splitlines()) == expected


@pytest.mark.fault(8)
def test_a_taken_port(cluster, start):
    with cluster["b"].started("python3", "-um", "http.server", "12345") as server:
        server.stdout.readline()

        done = start("-H a,b", status=1)

    refused(done, "error: b: port 12345 is taken", "--port")


def test_hosts_that_fail_alike_are_named_together(start):
    refused(start("-H a,b --mount /nowhere", status=1), "error: a, b: there is no /nowhere to mount")


def test_a_missing_working_folder(start):
    refused(start("-H a --workdir /nowhere", status=1), "a: the working folder does not exist in the container")


def test_an_image_without_python(cluster, login, bare_image, runtime):
    done = login.hvdctr(f"start-worker -H a --runtime {runtime} --image {bare_image}", status=1)

    refused(done, "a: the worker's sshd is up, but the worker's image has no Python 3.6 or later")
    assert not list(cluster["a"].path(f"/tmp/hvdctr-{UID}/workers").iterdir())


def test_no_runtime(cluster, login, image):
    broken = ("docker", "enroot-nsenter", "bwrap")
    for name in broken:
        cluster["a"].install(name, f"#!/bin/sh\necho '{name}: not allowed here' >&2; exit 1\n")
    try:
        with cluster["a"].lacking("apptainer"):
            done = login.hvdctr(f"start-worker -H a --image {image}", status=1)
    finally:
        for name in broken:
            (cluster["a"].folder / "bin" / name).unlink()

    refused(done, "a: no container runtime works", "bwrap: not allowed here")


@pytest.mark.parametrize(
    ("host", "words"),
    [
        ("nowhere", "ssh does not know this name"),
        ("nobody@a", "ssh was not let in"),
        ("10.213.7.99", "cannot reach it"),
    ],
)
def test_a_host_that_cannot_be_logged_in_to(start, host, words):
    refused(start(f"-H {host}", status=1), f"error: {host}: ", words)


@pytest.mark.thorough
def test_mount_points_that_an_earlier_worker_left_do_no_harm(cluster, login, start):
    for host in (login, cluster["a"]):
        host.write("work/first/inner/file", "found")
    start(f"-H a --mount {HOME}/work/allreduce.py:/point", runtime="enroot", cwd="work/first")
    login.hvdctr("stop-worker -H a")

    start(f"-H a --mount {HOME}/work/first:/point", runtime="enroot", cwd="work/first/inner")

    assert login.hvdctr("launch -H a cat file /point/inner/file", cwd="work/first/inner").stdout == "[0] foundfound\n"
    assert "does not see" in login.hvdctr("launch -H a true", cwd="work/first").stderr
    login.hvdctr("stop-worker -H a")
    start("-H a", runtime="enroot")
    refused(login.hvdctr("launch -H a --workdir /point true", status=1), "has no folder /point")
    assert "does not see /tmp" in login.hvdctr("launch -H a true", cwd="/tmp").stderr


def test_the_hosts_bashrc_stays_out_of_a_worker_that_has_the_home(cluster, login, start, runtime):
    cluster["a"].write(".bashrc", "export FROM_THE_HOST=yes\n")
    try:
        start("-H a", runtime=runtime, cwd=HOME)
        start("-H a --port 12346", runtime=runtime, cwd=HOME)  # enroot rewrites /etc/passwd at each start
        done = login.hvdctr("launch -H a sh -c 'echo ${FROM_THE_HOST:-no} $(getent passwd $USER)'")
    finally:
        cluster["a"].run("rm", ".bashrc")

    assert done.stdout == f"[0] no researcher:*:{UID}:{UID}::/run/hvdctr/home:/bin/sh\n"


@pytest.mark.parametrize("crash", [False, True], ids=["stopped", "crashed"])
def test_a_foreground_worker_fails_only_if_it_crashes(cluster, login, image, crash):
    line = ["hvdctr", "start-worker", "-H", "a", "--foreground", "--runtime", need_runtime(cluster, "bwrap")]
    with login.started(*line, "--image", image, cwd="work") as command:
        assert "ready" in command.stdout.readline()

        if crash:
            cluster["a"].run("kill", "-9", *cluster["a"].running("sshd -De -f /run/hvdctr"))
        else:
            login.hvdctr("stop-worker -H a")

        assert command.wait(30) == crash


@pytest.mark.thorough
def test_prune_spares_the_image_of_a_running_worker(cluster, login, start, bare_image):
    start("-H a")
    login.hvdctr(f"start-worker -H a --port 12346 --runtime bwrap --image {bare_image}", status=1)  # it stays staged
    cluster["a"].install("docker", "#!/bin/sh\nexit 1\n")  # later tests would have to load their image again
    try:
        (result,) = json.loads(login.hvdctr("images prune -H a --json").stdout)["hosts"]
    finally:
        (cluster["a"].folder / "bin/docker").unlink()

    assert len(result["in_use"]) == 1
    assert result["bytes"] > 100e6
    assert len([path for path in cluster["a"].path(".cache/hvdctr/trees").iterdir() if path.is_dir()]) == 1
    assert login.hvdctr("launch -H a hostname", cwd="work").stdout == "[0] a\n"
