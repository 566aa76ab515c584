"""Faults that are prevented, refused or warned of before a job starts."""

import contextlib
import glob
import shlex

import pytest

from hvdctr.remote.host.images import digest_of
from tests.cluster.conftest import need_runtime
from tests.harness import hardware, needs
from tests.harness.cluster import HOME, REPOSITORY, SUBNET, UID, eventually
from tests.harness.command import beyond_staging, refused, warned


@pytest.fixture
def launch(login):
    return lambda line, *more, **options: login.hvdctr(f"launch {line}", *more, **{"cwd": "work", **options})


@pytest.fixture
def on_own(cluster, launch, image):
    line = f"--image {image} --runtime {need_runtime(cluster, 'bwrap')}"
    return lambda rest, *more, **options: launch(f"{line} {rest}", *more, **options)


@pytest.mark.fault(2)
def test_a_port_that_leads_to_the_hosts_own_sshd_which_lets_us_in(cluster, launch):
    need_runtime(cluster, "bwrap")
    # In a root without the marks of a container, which the test machine may itself be.
    shown = [word for path in glob.glob("/[a-z]*") for word in ("--dev-bind-try", path, path)]
    sshd = ["bwrap", *shown, "--die-with-parent", "/usr/sbin/sshd", "-De", "-f", "/run/host/sshd_config", "-p", "2222"]
    with cluster["a"].started(*sshd, root=True) as server:
        server.stderr.readline()

        done = launch(f"-H a -p 2222 -i {HOME}/.ssh/id_ed25519 true", status=1)

    refused(done, "error: a: the sshd on port 2222 is the host's own", "--skip-check container")
    assert done.stderr.count("error:") == 1


@pytest.mark.fault(2, 8)
def test_a_port_that_another_jobs_worker_has(login, start, launch, on_own):
    start("-H a")
    start("-H b --ssh-dir /home/shared/ssh")

    refused(launch("-H a,b true", status=1), "error: b: the sshd on port 12345 is not a worker with your keys")
    refused(on_own("-H b,c -p 12345 true", status=1), "error: b: the worker that runs on port 12345 differs")
    assert beyond_staging(on_own("-H a,b true").stderr) == ""


@pytest.mark.fault(4)
def test_keys_that_another_user_owns_and_the_group_may_read(login, start, launch):
    login.hvdctr("keys init --ssh-dir /home/shared/ssh")
    give_away = f"cd /home/shared/ssh && chown -R 0:{UID} . && chmod 640 * && chmod 750 ."
    with login.changed(give_away, "rm -r /home/shared/ssh"):
        start("-H a,b --ssh-dir /home/shared/ssh")

        done = launch("-H a,b --ssh-dir /home/shared/ssh hostname")

    assert (sorted(done.stdout.splitlines()), done.stderr) == (["[0] a", "[1] b"], "")


@pytest.mark.fault(5)
def test_a_worker_inside_enroot_with_a_pretended_root(cluster, login, launch, on_own, image, inside):
    need_runtime(cluster, "enroot")
    on_own("-H a true")  # only to get the image there
    digest = digest_of(str(image))
    (tree,) = (path for path in cluster["a"].path(".cache/hvdctr/trees").glob(f"{digest}*") if path.is_dir())
    places = {"ENROOT_DATA_PATH": f"{HOME}/.cache/hvdctr/trees", "ENROOT_RUNTIME_PATH": "/tmp/by-hand"}
    line = f"enroot start --root -m {REPOSITORY}:/source -m /home/shared:/shared {tree.name}"
    worker = shlex.split("start-worker --runtime none --ssh-dir /shared/ssh --foreground")
    with cluster["a"].started(*line.split(), *inside, *worker, env=places) as container:
        assert "ready" in container.stdout.readline(), container.stderr.read()

        assert launch("-H root@a --ssh-dir /home/shared/ssh id -u").stdout == "[0] 0\n"


@pytest.mark.fault(11)
@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("tcp flags & (syn|ack) == syn tcp dport != { 22, 12345 } drop", "port 12345 answers, other ports do not"),
        (f"ip saddr {SUBNET}.2 tcp dport 12345 reject with tcp reset", "not the worker's port 12345"),
    ],
    ids=["only ssh ports are open", "the worker's port is open only to us"],
)
def test_a_firewall(cluster, start, launch, rule, words):
    start("-H a,b")
    with cluster["b"].filtering(rule):
        done = launch("-H a,b true", status=1)

    refused(done, f"b cannot be reached from a on {SUBNET}.0/24", words, "firewall")


@contextlib.contextmanager
def renamed(cluster, *names):
    """a and b get these names, which lead to loopback, and know no other host's."""
    with contextlib.ExitStack() as undo:
        for host, name in zip("ab", names, strict=True):
            rename = f"cp /etc/hosts /run/hosts && echo 127.0.1.1 localhost {name} >/etc/hosts && hostname {name}"
            undo.enter_context(cluster[host].changed(rename, f"cp /run/hosts /etc/hosts && hostname {host}"))
        yield


@pytest.mark.fault(12, 13)
@pytest.mark.parametrize(("flags", "names"), [("", ("east", "west")), ("--gloo", ("twin", "twin"))])
@pytest.mark.thorough(flags=[""])
@pytest.mark.tensorflow
def test_hosts_whose_names_do_not_resolve(cluster, on_own, flags, names):
    with renamed(cluster, *names):
        done = on_own(f"-H a:2,b:2 {flags} python allreduce.py")

    places = enumerate((at, name) for name in names for at in (0, 1))
    expected = [f"[{rank}] sum=1111..1111 local={at} on={name} uid={UID}" for rank, (at, name) in places]
    assert sorted(done.stdout.splitlines()) == expected


@pytest.mark.fault(13)
def test_open_mpi_is_not_started_on_hosts_with_one_name(cluster, on_own):
    with renamed(cluster, "twin.east", "twin.west"):
        refused(on_own("-H a,b true", status=1), "error: b: it has the same host name as a, twin")
    refused(on_own(f"-H a:2,{cluster['a'].address} true", status=1), "it is the same machine as a")


@pytest.mark.fault(18)
def test_a_script_that_is_missing_or_differs(cluster, start, launch):
    start("-H a,b,c")
    for name in "ab":
        cluster[name].write("work/train.py", "print(1)")

    refused(launch("-H a,b,c python -u train.py", status=1), f"error: c: the container cannot read train.py in {HOME}")
    skipped = launch("-H a,b,c --skip-check script python train.py", status=2)
    cluster["c"].write("work/train.py", "print(2)")

    assert "error: c: rank 2 exited with status 2" in skipped.stderr
    warned(launch("-H c,a,b python train.py"), "c: its train.py differs from a's")


@pytest.mark.fault(18)
def test_a_mount_that_one_host_lacks(cluster, start, launch, on_own):
    cluster["a"].write("work/data/file", "")
    start(f"-H a --mount {HOME}/work/data:/data")
    start("-H b")

    refused(launch("-H a,b true", status=1), "error: b: its worker lacks the mount /data, which a's has")
    refused(on_own("-H a,b --mount data true", status=1), f"error: b: there is no {HOME}/work/data to mount")


@pytest.mark.fault(19)
def test_workers_whose_images_have_one_name_and_other_contents(login, start, launch, image, by_mksquashfs):
    start("-H b,c")
    login.run("ln", "-s", by_mksquashfs, f"work/{image.name}")
    login.hvdctr(f"start-worker -H a --runtime bwrap --image ./{image.name}", cwd="work")

    refused(launch("-H a,b,c true", status=1), "error: a: its image differs from b's")


@pytest.mark.fault(19)
def test_a_host_with_another_architecture(cluster, on_own):
    python = (cluster["c"].folder / "bin/python3").readlink()
    with cluster["c"].having("python3", f'#!/bin/sh\nexec linux32 {python} "$@"\n'):
        done = on_own("-H a,c true", status=1)

    refused(done, "error: c: ", "processors, and this host has", "--platform")


@pytest.mark.fault(20)
def test_fewer_gpus_than_slots(cluster, on_own):
    with hardware.gpus(cluster["a"], 2), hardware.gpus(cluster["b"], 1):
        done = on_own("-H a:2,b:2,c:1 true", status=1)
        twice = on_own(f"-H a,{cluster['a'].address} true", status=1)
        assert on_own("-H a,b true").stderr == ""
        assert on_own("-H a:3,b:3 --gpus 0 true").stderr == ""

    refused(done, "b: it is to run 2 ranks, and its container sees 1 GPU", "c: it is to run 1 rank", "no GPU")
    refused(twice, f"{cluster['a'].address}: it has the same GPUs as a")


@pytest.mark.fault(20)
def test_gpus_that_are_full_or_of_another_model_or_on_an_old_driver(cluster, start, launch):
    with (
        hardware.gpus(cluster["a"], 1, used=80000),
        hardware.gpus(cluster["b"], 1, model="Tesla T4"),
        hardware.gpus(cluster["c"], 1, driver="470.57.02", status=804),
    ):
        start("-H a,b,c --env CUDA_DRIVER_VERSION=560.35.03")
        done = launch("-H a,b,c true")

    warned(done, "a: GPU 0 is nearly full", "b: it has a Tesla T4", "c: the NVIDIA driver is too old")


@pytest.mark.fault(20)
def test_a_worker_that_has_lost_its_gpus(cluster, start, launch):
    with hardware.gpus(cluster["a"], 2):
        start("-H a")
        cluster["a"].install("nvidia-smi", "#!/bin/sh\necho Failed to initialize NVML: Unknown Error; exit 255\n")

        refused(launch("-H a true", status=1), "error: a: nvidia-smi fails in the container", "NVML")


@pytest.mark.fault(22)
def test_little_shared_memory_and_rdma_that_cannot_work(cluster, on_own):
    low_limit = f'#!/bin/sh\nexec prlimit --memlock=65536 {needs.program("bwrap")} "$@"\n'
    with (
        cluster["a"].small_disk("/dev/shm", "64m"),
        hardware.rdma(cluster["b"], with_device=False),
        hardware.rdma(cluster["c"], with_device=True),
        cluster["c"].having("bwrap", low_limit),
    ):
        done = on_own("-H a,b,c true")
        assert on_own("-H a,b,c --tcp --skip-check shm true").stderr == ""

    expected = ["a: /dev/shm has only 67 MB", "a: it has no RDMA port that is up, as c has"]
    warned(done, *expected, "b: the host has RDMA cards, but", "c: the memlock limit is 66 kB")


@pytest.mark.fault(22)
def test_rdma_is_used_by_all_hosts_or_by_none(cluster, on_own):
    script = "echo $NCCL_IB_DISABLE,$NCCL_IBEXT_DISABLE,$NCCL_CUMEM_HOST_ENABLE,${UCX_NET_DEVICES%,*}"
    with hardware.rdma(cluster["a"], with_device=True), hardware.rdma(cluster["b"], with_device=True):
        whole, mixed = (sorted(on_own(f"-H {hosts} sh -c", script).stdout.splitlines()) for hosts in ("a,b", "a,c"))

    assert whole == ["[0] ,,0,mlx5_0:1", "[1] ,,0,mlx5_0:1"]
    assert mixed == ["[0] 1,1,0,", "[1] ,,0,"]


@pytest.mark.fault(22)
def test_docker_is_given_the_rdma_devices(cluster, launch, image):
    with hardware.rdma(cluster["a"], with_device=True):
        done = launch(f"--image {image} --runtime {need_runtime(cluster, 'docker')} -H a ls /dev/infiniband")

    assert done.stdout == "[0] uverbs0\n"


@pytest.mark.fault(23)
def test_an_nccl_interface_list_that_lets_loopback_in(start, launch):
    start("-H a,b")

    done = launch("-H a,b true", env={"NCCL_SOCKET_IFNAME": "^docker0"})

    warned(done, "a, b: NCCL_SOCKET_IFNAME=^docker0 lets NCCL choose lo,")
    assert launch("-H a,b -x NCCL_SOCKET_IFNAME=^lo,docker true").stderr == ""


@pytest.mark.fault(24)
def test_a_host_that_cannot_read_the_images_compression(cluster, login, bare_image):
    node = cluster["c"]
    node.write("work/lib/libzstd.so.1", "")
    python = (node.folder / "bin/python3").readlink()
    script = f'#!/bin/sh\nexport XDG_CACHE_HOME=$HOME/work/cache\nLD_LIBRARY_PATH=$HOME/work/lib exec {python} "$@"\n'
    with node.having("python3", script):
        done = login.hvdctr(
            f"launch --image {bare_image} --runtime {need_runtime(cluster, 'bwrap')} -H c true", status=1
        )

    refused(done, "error: c: this machine cannot read images compressed with zstd", "--compression gzip")
    assert "sending" not in done.stderr


@pytest.mark.fault(25)
def test_a_clock_that_is_minutes_off(cluster, start, launch):
    library = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
    needs.need(library, "libfaketime is not installed")
    mount = f"--mount {library[0]}:/faketime.so"
    start(f"-H a {mount} --env LD_PRELOAD=/faketime.so --env FAKETIME=-7m --env FAKETIME_DONT_FAKE_MONOTONIC=1")
    start(f"-H b {mount}")

    done = launch("-H a,b true")

    cluster["a"].run("sh", "-c", "hvdctr stop-worker && rm -f /dev/shm/*faketime*")
    warned(done, "a: its clock is 7 min behind")


def test_a_host_whose_login_hangs(cluster, login, on_own):
    with cluster["b"].having("python3", "#!/bin/sh\nexec cat >/dev/null\n"):
        refused(on_own("-H a,b --start-timeout 2 true", status=1), "error: b: the login did not finish within 2 s")

    eventually(lambda: not cluster["b"].running("cat"))


def test_open_mpis_parameters_reach_every_rank_unchanged(on_own):
    value = 'a "b" $HOME `id`'

    done = on_own("-H a,b -mca coll_own", value, "printenv", "OMPI_MCA_coll_own")

    assert sorted(done.stdout.splitlines()) == [f"[0] {value}", f"[1] {value}"]
