"""Skipping a test whose real component is absent."""

import functools
import os
import subprocess
from pathlib import Path

import pytest

from hvdctr import runtimes
from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common.facts import find_program
from hvdctr.remote.common.files import locked
from hvdctr.remote.host.machine import choose_runtime

# Built images and conda-forge's programs are kept between runs, since the CPU image takes minutes.
CACHE = Path(os.environ.get("HVDCTR_TEST_CACHE") or Path.home() / ".cache/hvdctr-tests")
_CONDA = {"python3.6": "python=3.6", "openssh10": "openssh=10", "openmpi5": "openmpi=5"}
_CONDA |= {f"python{version}": f"python={version}" for version in ("3.10", "3.15")}
_CONDA |= {"apptainer": "apptainer", "openmpi4": "python=3.11 openmpi=4.1"}
_CONDA["kubernetes"] = "kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd coredns"


def need(condition, reason):
    """.ci/run installs everything but enroot, so there anything else that is missing is a failure."""
    if condition:
        return
    if os.environ.get("HVDCTR_TEST_NO_SKIPS") and "enroot" not in reason:
        pytest.fail(reason)
    pytest.skip(reason)


def program(name):
    need(find_program(name), f"{name} is not installed")
    return find_program(name)


@functools.cache
def _problem(name):
    try:
        choose_runtime(runtimes.probes(name))
    except HvdctrError as error:
        return error.detail
    return None


def has_runtime(name):
    return _problem(name) is None


def runtime(name):
    if name == "apptainer":  # the test hosts have conda-forge's
        conda(name)
        return
    need(has_runtime(name), _problem(name) or "")


def root(purpose):
    need(os.getuid() == 0, f"{purpose} needs root")


def conda_prefixes():
    return [CACHE / name for name in _CONDA if (CACHE / name / "conda-meta").exists()]


def conda(name):
    """Where .ci/run has installed a program from conda-forge."""
    need(CACHE / name in conda_prefixes(), f"run: micromamba create -p {CACHE / name} -c conda-forge {_CONDA[name]}")
    return CACHE / name


def lightning():
    """PyTorch with its companions. Only thorough tests need it, so it is installed when they ask."""
    prefix = CACHE / "lightning"
    with locked(CACHE / "installing-lightning"):
        if not (prefix / "lib/python3.12/site-packages/jsonargparse").exists():
            wanted = ["python=3.12", "pytorch=*=cpu_generic*", "torchvision", "lightning", "transformers", "accelerate"]
            subprocess.run(
                [program("micromamba"), "create", "-qy", "-p", prefix, "-c", "conda-forge", *wanted], check=True
            )
            older = "jsonargparse[signatures]<5"  # Lightning calls a method that 5 has dropped
            subprocess.run([prefix / "bin/python", "-m", "pip", "install", "-q", older], check=True)
    return prefix


def python36():
    """A real Python 3.6, if there is one."""
    return CACHE / "python3.6/bin/python3.6" if CACHE / "python3.6" in conda_prefixes() else None


def apptainer():
    return CACHE / "apptainer" if CACHE / "apptainer" in conda_prefixes() else None


def checkout(repository):
    """Somebody else's repository, which the tests do not fetch themselves."""
    folder = CACHE / "checkouts" / repository.partition("/")[2]
    need(folder.exists(), f"run: git clone https://github.com/{repository}.git {folder}")
    return folder
