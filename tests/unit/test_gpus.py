"""The driver's errors, the frameworks' builds, NCCL's log, and the kinds of Docker that cannot be used."""

import os
import re

import pytest

from hvdctr import runtimes
from hvdctr.cluster.workers import scripts
from hvdctr.core.errors import HvdctrError
from hvdctr.doctor import gpus
from hvdctr.doctor.report import Report
from hvdctr.remote.checks import driver
from hvdctr.remote.checks import gpus as gpu_checks
from hvdctr.remote.checks.findings import Checked
from hvdctr.remote.host import machine
from hvdctr.remote.job import container, cuda
from hvdctr.remote.monitor.gpu_use import GpuUse
from tests.harness import hardware
from tests.unit.test_checks import worker


@pytest.mark.parametrize(
    ("built", "words"),
    [
        ({}, None),
        ({"status": 34}, "only a stub of libcuda"),
        ({"status": 100}, "CUDA finds no GPU"),
        ({"status": 803}, "another version than the kernel's"),
        ({"status": 804}, "no forward compatibility"),
        ({"status": 999}, "CUDA does not start"),
        ({"status": 12345}, "CUDA does not start"),
        ({"status": -2}, "CUDA crashes"),
        ({"count": 7}, "CUDA finds 7 of the 8 GPUs"),
    ],
)
def test_each_way_in_which_cuda_fails_is_named(tmp_path, built, words):
    hardware.driver(tmp_path, "", "a", **{"count": 8} | built)

    started = cuda.Trial({"LD_LIBRARY_PATH": str(tmp_path)}).result(60)

    found = list(driver.judge(Checked("a", 8, worker(1, cuda=started, frameworks={"PyTorch": 12}).facts), ""))
    assert [(words in each.fact, each.refusal) for each in found] == ([(True, True)] if words else [])


def test_a_driver_that_hangs_is_not_waited_for(tmp_path):
    hardware.driver(tmp_path, "", "a", 1, status=-3)

    assert cuda.Trial({"LD_LIBRARY_PATH": str(tmp_path)}).result(0.5) is None


def test_a_driver_without_nvidia_smi(tmp_path, monkeypatch):
    hardware.driver(tmp_path, "", "a", 2)
    monkeypatch.setenv("HVDCTR_GPUS", "2")
    monkeypatch.setattr("hvdctr.remote.common.facts.find_program", lambda name: None)
    variables = container.affecting({"LD_LIBRARY_PATH": str(tmp_path), "SECRET": "x"})

    found = container.survey(None, True, container.Wanted("/", False, ["mpirun"], ["true"], None, variables))

    pods = [Checked(name, 2, found._replace(frameworks={"PyTorch": 12}, allowed_cpus=None)) for name in "ab"]
    assert (len(found.gpus), list(variables), list(gpu_checks.judge(pods, False, ""))) == (2, ["LD_LIBRARY_PATH"], [])


@pytest.mark.parametrize("in_pods", [False, True])
def test_only_pods_may_share_a_gpu(in_pods):
    sharing = [Checked(name, 1, worker(1).facts) for name in "ab"]

    assert [each.refusal for each in gpu_checks.judge(sharing, False, "", in_pods)] == [not in_pods]


@pytest.mark.parametrize(
    ("said", "words"),
    [
        (b"gpu_device.cc:1] Ignoring visible gpu device (device: 0, name: K40)", "TensorFlow does not take"),
        (b"cuda_driver.cc:2] failed call to cuInit: CUDA_ERROR_UNKNOWN", "TensorFlow runs on CPUs"),
        (b"UserWarning: CUDA initialization: The NVIDIA driver on your system is too old", "driver is too old"),
        (b"An NVIDIA GPU may be present on this machine, but a CUDA-enabled jaxlib is not installed.", "JAX runs on"),
    ],
)
def test_a_frameworks_own_words_give_one_warning(capfd, said, words):
    watch = GpuUse(expected=True)

    for rank in (0, 1):
        watch.read("a", rank, said)

    assert capfd.readouterr().err.count(words) == 1


def test_gpus_that_were_given_and_are_not_there():
    facts = worker(1, gpus=[], variables={"HVDCTR_GPUS": "8", "CUDA_VERSION": "12.6.2"}).facts

    (found,) = driver.judge(Checked("a", 8, facts), "mend the hook")

    assert (found.fact, found.refusal) == ("it was given GPUs, but its container sees none", True)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"tensorflow_core/python/platform/build_info.py": "cuda_version_number = '10.0'"}, {"TensorFlow": 10}),
        ({"tensorflow/python/platform/build_info.py": "[('is_cuda_build', False)]"}, {"TensorFlow": 0}),
        ({"torch/version.py": "__all__ = ['cuda']\ncuda: Optional[str] = '12.1'"}, {"PyTorch": 12}),
        ({"torch/version.py": "cuda = None"}, {"PyTorch": 0}),
        ({"jaxlib/version.py": ""}, {"JAX": 0}),
        ({"jaxlib/version.py": "", "jax_cuda13_plugin/x.py": ""}, {"JAX": 13}),
        ({"tensorflow/__init__.py": ""}, {}),
    ],
)
def test_which_cuda_a_framework_was_built_for(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)

    assert cuda.frameworks([str(tmp_path), "/absent"]) == expected


def test_the_transport_that_nccl_has_chosen():
    output = """\
[0] a:7:9 [0] NCCL INFO Using network IB
[0] a:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read
[1] a:8:9 [1] NCCL INFO Channel 00/0 : 1[1] -> 2[0] [send] via NET/IB/1/GDRDMA(PCI)
[3] c:7:9 [0] NCCL INFO Channel 00 : 3[0] -> 4[1] via direct shared memory
[3] c:7:9 [0] NCCL INFO Channel 01/0 : 3[0] -> 0[0] [send] via NET/AWS Libfabric/0/GDRDMA/Shared
[2] b:7:9 [0] NCCL INFO Using network Socket
"""
    outcome = Report({})

    gpus.record_transports(outcome, output, {0: "a", 1: "a", 2: "b", 3: "c"}, expects_rdma=True)

    used = [each["transport"] for each in outcome.notes.values()]
    assert used == ["NET/IB/GDRDMA, P2P", "NET/AWS Libfabric/GDRDMA, SHM", "NET/Socket"]
    assert [(each.hosts, "--tcp" in each.fix) for each in outcome.findings] == [(("b",), True)]
    assert outcome.facts["b"]["nccl_log"] == ["Using network Socket"]


PODMAN = 'Error: template: info:1:10: executing \\"info\\" at <.ServerVersion>: can\'t evaluate field ServerVersion'


@pytest.mark.parametrize(
    ("info", "needs", "words"),
    [
        (f'echo "{PODMAN}" >&2; exit 125', {}, "is podman"),
        ("echo version=28.1.1 data=/var/snap/docker/common", {}, "it is the snap"),
        ("echo version=29.4.0 [name=rootless]", {"network": True}, "before 29.5"),
        ("echo version=29.4.0 [name=rootless]", {}, None),
        ("echo version=29.10.0 [name=rootless]", {"network": True}, None),
        ("echo version=29.5.0 [] runc", {"gpus": True}, "cannot hand out GPUs"),
        ("echo version=29.5.0 [] nvidia runc", {"gpus": True}, None),
    ],
)
def test_a_docker_that_cannot_serve_is_passed_over_with_the_reason(tmp_path, monkeypatch, info, needs, words):
    (tmp_path / "docker").write_text(f'#!/bin/sh\n[ "$1" = version ] && exit\n{info}\n')
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr("os.getuid", lambda: 1000)
    monkeypatch.setattr("hvdctr.remote.common.folders.run", lambda: "/tmp/hvdctr-1000")
    probes = {"docker": runtimes.probes("auto", **needs)["docker"]._replace(helpers=())}

    try:
        said = machine.choose_runtime(probes, has_gpus=True)[0]
    except HvdctrError as error:
        said = error.detail

    assert words in said if words else said == "docker"


def test_the_workers_sshd_has_no_setting_that_is_newer_than_openssh_6_8():
    """These are from the keywords in servconf.c of that release."""
    known = "allowagentforwarding allowstreamlocalforwarding allowtcpforwarding authenticationmethods "
    known += "authorizedkeysfile challengeresponseauthentication forcecommand hostkey maxstartups "
    known += "passwordauthentication permitrootlogin permittunnel permituserrc pidfile port printmotd strictmodes "
    known += "usedns usepam x11forwarding"
    config = scripts.sshd_config("/shared", 1).lower()

    assert set(re.findall(r"(?m)^\w+", config)) <= set(known.split())
    assert "prohibit-password" not in config
