"""The checks and mpirun's settings, for hardware and images that the test hosts lack."""

from ipaddress import IPv4Interface
from types import SimpleNamespace

import pytest

from hvdctr.cluster.hosts import Host
from hvdctr.cluster.network import Interface, Member, NetworkOptions
from hvdctr.launch import checks, rdma
from hvdctr.launch.launchers import mpirun
from hvdctr.launch.spec import Elastic, JobSpec
from hvdctr.launch.workers import Worker
from hvdctr.remote.job.container import ContainerFacts, GpuFacts

NGC = {"HVDCTR_WORKER": "12345", "CUDA_DRIVER_VERSION": "560.35"}


def worker(number, driver="570.86", **changes):
    found = dict.fromkeys(("in_container", "has_workdir", "runnable", "program_is_file", "rdma_devices"), True)
    found["rdma_ports"] = ["mlx5_0:1", "mlx5_1:1"]
    found |= dict.fromkeys(("script", "gpu_problem", "memlock", "addresses")) | {
        "user": "me",
        "name": f"n{number}",
        "clock": 0,
    }
    found |= {"variables": NGC, "packages": {}, "open_mpi": 4, "excluding": (), "start_folder": "/"}
    found |= {"programs": {name: f"/bin/{name}" for name in ("mpirun", "horovodrun", "ssh")}, "shared_memory": 1 << 40}
    found["gpus"] = [GpuFacts(str(at), f"GPU-{number}{at}", 0, 80000, driver, "H100") for at in range(8)]
    label, address = found["name"], IPv4Interface(f"10.0.0.{number}/24")
    member = Member(label, label, (Interface("eth0", address, 0),))
    return Worker(Host(label), SimpleNamespace(host=label), 8, 12345, (), member, ContainerFacts(**found | changes))


@pytest.mark.parametrize(
    ("job", "changes", "start"),
    [
        ({}, {}, None),
        ({}, {"rdma_links": ["Ethernet"]}, None),
        ({}, {"lacks_uvm": True}, "CUDA cannot start"),
        ({}, {"allowed_cpus": 8}, "the job may use only 8 processors to feed 8 GPUs"),
        ({}, {"driver": "535.1", "variables": NGC | {"_CUDA_COMPAT_STATUS": "CUDA Driver OK"}}, None),
        ({}, {"driver": "535.1", "variables": NGC | {"_CUDA_COMPAT_STATUS": "No"}}, "its NVIDIA driver is 535.1"),
        ({"network": NetworkOptions(port_range=(2000, 2099))}, {}, "--port-range does not hold for NCCL"),
        ({}, {"packages": {"horovod": "0.19.5"}}, None),
        ({"launcher": "horovodrun"}, {"packages": {"horovod": "0.19.5"}}, "its horovodrun is of Horovod 0.19.5"),
        ({"launcher": "horovodrun", "elastic": Elastic(cooldown=(1, 2))}, {"packages": {"horovod": "0.22.0"}}, "its h"),
    ],
)
def test_what_is_found_on_gpu_hosts(job, changes, start):
    context = checks.CheckContext(
        JobSpec(("true",), **job), [worker(1, **changes), worker(2, **changes)], {"n1": 8, "n2": 8}
    )

    assert {each.fact[: len(start or "")] for each in checks.judge(context)} == ({start} if start else set())


@pytest.mark.parametrize(
    ("job", "pml"),
    [
        ({}, None),
        ({"mca": {"btl": "^openib,uct"}}, None),
        ({"env": {"NCCL_IB_DISABLE": "1"}}, "ob1"),
        ({"mca": {"btl": "self,tcp"}}, "ob1"),
        ({"mca": {"btl": "self", "pml": "ucx"}}, "ucx"),
    ],
)
def test_with_rdma_ucx_is_left_unless_tcp_is_asked_for(job, pml):
    assert mpirun.merged(JobSpec(("true",), **job), {}, rdma=True, hosts=2).get("pml") == pml


@pytest.mark.parametrize(
    ("env", "other", "expected"),
    [
        ({}, {}, {"UCX_NET_DEVICES": "mlx5_0:1,mlx5_1:1,eth0"}),
        ({"UCX_NET_DEVICES": "mlx5_1:1"}, {}, {}),
        ({"NCCL_IB_DISABLE": "1"}, {}, {"NCCL_IBEXT_DISABLE": "1"}),
        ({}, {"variables": {"NCCL_IB_DISABLE": "1"}}, {"NCCL_IB_DISABLE": "1", "NCCL_IBEXT_DISABLE": "1"}),
        ({}, {"rdma_ports": []}, {"NCCL_IB_DISABLE": "1", "NCCL_IBEXT_DISABLE": "1"}),
        ({"NCCL_IB_DISABLE": "0"}, {"rdma_ports": []}, {}),
    ],
)
def test_what_nccl_and_ucx_are_told_beside_another_host(env, other, expected):
    job, workers = JobSpec(("true",), env=env), [worker(1), worker(2, **other)]

    found = rdma.defaults(job, workers[0], "eth0", rdma.uses_rdma(job, workers))

    assert found == expected | {"NCCL_CUMEM_HOST_ENABLE": "0"}


def test_infiniband_beside_roce_is_named():
    workers = [worker(1, rdma_links=["InfiniBand"]), worker(2, rdma_links=["Ethernet"])]

    (found,) = checks.judge(checks.CheckContext(JobSpec(("true",)), workers, {"n1": 8, "n2": 8}))

    assert str(found).startswith("n2: its RDMA ports are Ethernet and n1's InfiniBand")
    assert "--tcp" in found.fix
