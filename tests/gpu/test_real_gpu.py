"""The tests that need a real NVIDIA GPU. They need only Python and pytest: `python -m pytest tests/gpu`."""

import _ctypes
import _json
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from hvdctr import runtimes
from hvdctr.remote.checks import gpus
from hvdctr.remote.checks.findings import Checked
from hvdctr.remote.common import facts
from hvdctr.remote.common.containers import DOCKER_IMAGE
from hvdctr.remote.common.errors import HvdctrError
from hvdctr.remote.common.files import write_private
from hvdctr.remote.host import machine
from hvdctr.remote.job import container, cuda
from hvdctr.runtimes.base import ContainerSpec, Mount

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not facts.gpus()[0], reason="nvidia-smi lists no GPU")]

REPOSITORY = Path(__file__).parents[2]
PYTHON = os.path.realpath(sys.executable)
INSIDE = """\
import json, os, sys
sys.path.insert(0, "/source")
from hvdctr.remote.common import facts
from hvdctr.remote.job import cuda
print(json.dumps([cuda.Trial(os.environ).result(120), facts.gpus()]))
"""


def survey(**variables):
    return container.survey(None, True, container.Wanted("/", False, ["mpirun"], ["true"], None, variables))


def test_every_gpu_is_found_with_its_memory_and_its_driver():
    listed, problem = facts.gpus()
    found = survey(CUDA_VISIBLE_DEVICES=",".join(each.uuid for each in listed))

    assert problem is None
    assert [each.uuid for each in found.gpus] == [each.uuid for each in listed]
    assert all(each.total and each.model and re.match(r"\d+\.\d+", each.driver) for each in found.gpus)


def test_the_driver_starts_and_a_healthy_host_gets_no_finding():
    found = survey()
    started = found.cuda or cuda.Trial(os.environ).result(120)
    found = found._replace(cuda=started, frameworks={"TensorFlow": started.version // 1000}, allowed_cpus=None)

    assert (started.status, started.devices) == (0, len(found.gpus))
    assert [each for each in gpus.judge([Checked("here", 1, found)], False, "") if "nearly full" not in each.fact] == []


def test_an_image_for_a_newer_cuda_is_refused():
    started = cuda.Trial(os.environ).result(120)
    found = survey()._replace(cuda=started, frameworks={"TensorFlow": started.version // 1000 + 1})

    assert any(each.refusal and "too old" in each.fact for each in gpus.judge([Checked("here", 1, found)], False, ""))


def test_the_drivers_own_error_is_read():
    started = cuda.Trial({**os.environ, "CUDA_VISIBLE_DEVICES": ""}).result(120)

    assert (started.status, started.said) == (100, "cuInit gave 100, CUDA_ERROR_NO_DEVICE")


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """A root with a shell and this Python, and nothing of the NVIDIA driver."""
    root, library = tmp_path_factory.mktemp("trees") / "root", Path(sysconfig.get_path("stdlib"))
    programs = [PYTHON, "/bin/sh", *(getattr(each, "__file__", PYTHON) for each in (_ctypes, _json))]
    needed = set(re.findall(r"(/\S+) \(0x", subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout))
    libc = next(Path(each) for each in needed if "libc.so" in each)
    needed |= {str(libc.with_name(f"lib{each}")) for each in ("dl.so.2", "m.so.6", "pthread.so.0", "rt.so.1")}
    unwanted = shutil.ignore_patterns("*-packages", "test", "__pycache__", "config-*")
    shutil.copytree(library, root / library.relative_to("/"), ignore=unwanted, ignore_dangling_symlinks=True)
    for path in {*programs, *needed}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    for name in ("dev", "etc", "proc", "run", "sys", "tmp", "usr/bin", "var"):
        (root / name).mkdir(parents=True, exist_ok=True)
    write_private(root / "etc", dict.fromkeys(("environment", "fstab", "group", "passwd"), ""))
    subprocess.run(["chmod", "-R", "a+rX", root], check=True)
    return root


@pytest.mark.parametrize("name", ["docker", "enroot", "bwrap"])
def test_a_container_gets_the_driver_and_just_its_own_gpu(request, tmp_path, name):
    runtime = runtimes.RUNTIMES[name]
    try:
        node = machine.node({name: runtime.probe})
    except HvdctrError as error:
        pytest.skip(error.detail)
    root = str(request.getfixturevalue("tree"))
    if runtime.image_form == DOCKER_IMAGE:
        loading = ["sh", "-c", 'tar -C "$0" -c . | docker import -', root]
        root = subprocess.run(loading, capture_output=True, text=True, check=True).stdout.strip()
        request.addfinalizer(lambda: subprocess.run(["docker", "rmi", root], capture_output=True))
    uuid = survey().gpus[-1].uuid
    spec = ContainerSpec(
        name=f"hvdctr-test-{os.getpid()}",
        root=root,
        command=(PYTHON, "-S", "-B", "-c", INSIDE),
        scratch=str(tmp_path),
        image_env={"PATH": "/usr/bin:/bin"},
        mounts=(Mount(str(REPOSITORY), "/source", read_only=True),),
        gpus=(facts.Gpu(0, uuid),),
        unlimited_memlock=False,
    )
    command = runtime.command(spec, node)
    write_private(tmp_path, command.files)

    env = {**(os.environ if command.inherit_env else {}), **command.env}
    done = subprocess.run(command.argv, env=env, capture_output=True, text=True, timeout=180)

    assert done.returncode == 0, done.stderr
    (status, said, _, devices), (listed, problem) = json.loads(done.stdout.splitlines()[-1])
    assert (status, said, devices, problem) == (0, "", 1, None)
    assert uuid in [each for _, each in listed]
