"""Skipping a test whose real component is absent."""

import functools
import os
import subprocess

import pytest

from hvdctr.core.errors import HvdctrError
from hvdctr.node.facts import choose_runtime, find_program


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
        choose_runtime([name])
    except HvdctrError as error:
        return error.detail
    return None


def has_runtime(name):
    return _problem(name) is None


def runtime(name):
    need(has_runtime(name), _problem(name) or "")


def root(purpose):
    need(os.getuid() == 0, f"{purpose} needs root")


@functools.cache
def python36():
    """A real Python 3.6, if there is one."""
    path = os.environ.get("HVDCTR_TEST_PYTHON36") or find_program("python3.6")
    said = path and subprocess.run([path, "-V"], capture_output=True, text=True).stdout
    return path if said and said.startswith("Python 3.6.") else None
