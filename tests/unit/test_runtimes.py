"""The command lines for hardware that the test machines lack."""

from dataclasses import replace

import pytest

from hvdctr.cluster.workers.workerplan import WorkerOptions, choose_gpus
from hvdctr.core.errors import UsageError
from hvdctr.remote.common import facts
from hvdctr.remote.common.containers import Node
from hvdctr.remote.common.facts import Gpu
from hvdctr.runtimes import RUNTIMES
from hvdctr.runtimes.base import ContainerSpec, Mount

GPUS = (Gpu(0, "GPU-a"), Gpu(1, "GPU-b"))
NGC = ContainerSpec("w", "/trees/ngc", ("true",), "/s", image_env={"NVIDIA_VISIBLE_DEVICES": "all", "PATH": "/bin"})


def node(runtime, **more):
    return Node(runtime, runtime, "me", 1000, 100, groups=(27,), **more)


def command_for(spec, machine):
    return RUNTIMES[machine.runtime].command(spec, machine)


def test_docker_gets_gpus_rdma_memlock_and_shared_memory():
    devices = ("/dev/infiniband/rdma_cm", "/dev/infiniband/uverbs0")

    argv = command_for(replace(NGC, gpus=GPUS), node("docker", gpus=GPUS, rdma_devices=devices)).argv

    assert {'--gpus="device=GPU-a,GPU-b"', "--env=NVIDIA_VISIBLE_DEVICES=GPU-a,GPU-b"} < set(argv)
    assert {"--cap-add=IPC_LOCK", *(f"--device={each}" for each in devices)} < set(argv)
    assert {"--ulimit=memlock=-1", "--ulimit=stack=67108864", "--ipc=host", "--network=host"} < set(argv)
    assert {"--user=1000:100", "--group-add=27"} < set(argv)


def test_under_rootless_docker_the_user_is_the_containers_root():
    command = command_for(
        NGC, node("docker", runtime_info="[name=seccomp,profile=builtin name=rootless name=cgroupns]")
    )

    assert "--user=0:0" in command.argv
    assert command.files["passwd"].startswith("me:*:0:0:")


def test_enroot_gets_gpus_and_rdma():
    spec = replace(NGC, gpus=GPUS[1:], image_env={"NVIDIA_DISABLE_REQUIRE": "1"})

    command = command_for(spec, node("enroot", gpus=GPUS, rdma_devices=("/dev/infiniband/uverbs0",)))

    wanted = {"VISIBLE_DEVICES": "GPU-b", "DRIVER_CAPABILITIES": "compute,utility", "DISABLE_REQUIRE": "1"}
    assert {name: command.env[f"NVIDIA_{name}"] for name in wanted} == wanted
    assert "/dev/infiniband:/dev/infiniband:none:x-create=auto,rbind" in command.argv


def test_docker_can_use_nvidias_runtime_instead():
    said = "invoking the NVIDIA Container Runtime Hook directly is not supported. Please use --runtime=nvidia"
    again = RUNTIMES["docker"].retry(replace(NGC, gpus=GPUS), said)

    argv = command_for(again, node("docker", gpus=GPUS)).argv

    assert RUNTIMES["docker"].retry(again, said) is None
    assert [each for each in argv if each.startswith(("--gpus", "--runtime"))] == ["--runtime=nvidia"]


def test_an_ngc_image_asks_for_no_gpu_on_a_node_without_one():
    assert command_for(NGC, node("enroot")).env["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert "--env=NVIDIA_VISIBLE_DEVICES=void" in command_for(NGC, node("docker")).argv


def test_bwrap_mounts_the_driver():
    machine = node("bwrap", gpus=GPUS, driver_files={"libcuda.so.1": "/usr/lib/libcuda.so.1"})

    line = " ".join(command_for(replace(NGC, gpus=GPUS[:1]), machine).argv)

    assert "--ro-bind /usr/lib/libcuda.so.1 /usr/local/nvidia/lib64/libcuda.so.1" in line
    assert "--setenv LD_LIBRARY_PATH /usr/local/nvidia/lib64" in line
    assert "--setenv CUDA_VISIBLE_DEVICES GPU-a" in line


def test_mounts():
    assert Mount.parse("/data/") == Mount("/data", "/data")
    assert Mount.parse("/data:ro") == Mount("/data", "/data", True)
    assert Mount.parse("/a b:/c/../d:RO") == Mount("/a b", "/d", True)
    for text in ("", "/a:b", "/a:/b:/c", "/a:/"):
        with pytest.raises(UsageError):
            Mount.parse(text)


def test_a_worker_takes_only_the_gpus_that_the_host_allows():
    machine = node("docker", gpus=GPUS, cuda_visible_devices="1")

    assert choose_gpus(WorkerOptions(), machine) == choose_gpus(WorkerOptions(gpu_count=1), machine) == GPUS[1:]
    assert choose_gpus(WorkerOptions(gpu_ids=("0",)), machine) == GPUS[:1]


@pytest.mark.parametrize(
    ("listed", "uuids"),
    [("1,0", "GPU-b GPU-a"), ("GPU-b", "GPU-b"), ("GPU-", ""), ("0,-1,1", "GPU-a"), ("MIG-1,MIG-2", "MIG-1 MIG-2")],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(listed, uuids):
    chosen = choose_gpus(WorkerOptions(), node("docker", gpus=GPUS, cuda_visible_devices=listed))

    assert [each.uuid for each in chosen] == uuids.split()


def test_the_empty_nvidia_smi_that_the_hook_leaves_means_no_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    assert facts.gpus() == ([], None)
