"""Which of the controller's variables the ranks get. The others may be secrets, or wrong in the container."""

import os
import re

from hvdctr.core import report
from hvdctr.remote.common.files import is_within
from hvdctr.remote.common.shell import VARIABLE_NAME
from hvdctr.settings import values

# These tune a library, and so mean the same in the container.
_PASSED_UNASKED = re.compile(
    r"(HOROVOD|NCCL|TORCH|PYTORCH|UCX|XLA|CUBLAS|CUDNN|OMP|GOMP|KMP|MKL|NUMEXPR)_\w+|OPENBLAS_NUM_THREADS"
    r"|TF_(?!TOKEN_|VAR_|CLI_)\w+"  # which are Terraform's, and hold its secrets
    r"|JAX_(?!PLATFORM|COORDINATOR|LOCAL_DEVICE)\w+"  # which describe this machine
    r"|CUDA_LAUNCH_BLOCKING|KERAS_BACKEND|PYTHON(FAULTHANDLER|HASHSEED|WARNINGS)"
)
_FOLDERS = re.compile(r"(?!(HOROVOD|NCCL|TF|UCX)_)\w+_(DIR|HOME|PATH|ROOT)")  # such as a module sets, for the host
# Bare, these mean the container's own values, which every rank has anyway.
_CONTAINERS_OWN = ("PATH", "LD_LIBRARY_PATH")


def from_the_shell() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if _PASSED_UNASKED.fullmatch(name) and not _FOLDERS.fullmatch(name)
    }


def named(entry: str) -> dict[str, str]:
    """What one -x gives: NAME=VALUE, NAME for its value here, or PREFIX* for all that start so."""
    if entry in _CONTAINERS_OWN:
        return {}
    if entry.endswith("*") and VARIABLE_NAME.fullmatch(entry[:-1]):
        return {name: value for name, value in os.environ.items() if name.startswith(entry[:-1])}
    if VARIABLE_NAME.fullmatch(entry) and entry not in os.environ:
        report.warn(f"{entry} is not set here, so it is not passed on", f"export it, or write -x {entry}=VALUE")
        return {}
    return values.variables([entry])


def python_path(folder: str) -> tuple[str, ...]:
    """The entries of our PYTHONPATH that hold the user's own code: those in this folder, but for installed packages."""
    entries = (os.path.normpath(os.path.join(folder, each)) for each in os.getenv("PYTHONPATH", "").split(":") if each)
    return tuple(each for each in entries if is_within(each, folder) and not re.search("/(site|dist)-packages", each))
