"""Trying CUDA in this container, and reading which CUDA its frameworks were built for. No framework is imported."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Dict, Mapping, NamedTuple, Optional, Sequence

NOT_LOADED, CRASHED = -1, -2

# In a process of its own, since a broken driver can crash or hang, and CUDA reads its variables only once.
_TRIAL = f"""\
import ctypes, json
version, devices, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
try:
    cuda = ctypes.CDLL("libcuda.so.1")
except OSError as error:
    status, said = {NOT_LOADED}, str(error)
else:
    cuda.cuDriverGetVersion(ctypes.byref(version))
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(devices))
    cuda.cuGetErrorName(status, ctypes.byref(name))
    said = "cuInit gave %d, %s" % (status, (name.value or b"an unknown error").decode()) if status else ""
print(json.dumps([status, said, version.value, devices.value]))
"""


class Cuda(NamedTuple):
    status: int  # cuInit's, or NOT_LOADED or CRASHED
    said: str = ""
    version: int = 0  # the newest CUDA that the driver runs, as in 12040
    devices: int = 0


class Trial:
    """Starts CUDA in the background, with a rank's variables."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        argv, pipe = [sys.executable, "-I", "-S", "-c", _TRIAL], subprocess.PIPE
        self._process = subprocess.Popen(argv, env=dict(environment), stdout=pipe, stderr=pipe)

    def result(self, seconds: float) -> Optional[Cuda]:
        """None if it takes longer, or cannot be tried."""
        try:
            printed, said = self._process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()  # not waited for: the driver may hold it
            return None
        if self._process.returncode:
            return Cuda(CRASHED, os.fsdecode(said).strip()[-400:]) if self._process.returncode < 0 else None
        return Cuda(*json.loads(os.fsdecode(printed).splitlines()[-1]))


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""


def frameworks(folders: Sequence[str]) -> Dict[str, int]:
    """For each framework in these package folders, the major version of its CUDA, or 0 for a CPU build.

    The first folder that has one counts. A framework whose files do not tell is left out.
    """
    found: Dict[str, int] = {}
    for folder in map(Path, reversed(folders)):
        built = "".join(
            _text(folder / each / "python/platform/build_info.py") for each in ("tensorflow", "tensorflow_core")
        )
        version = re.search(r"cuda_version\w*\W+(\d+)\.", built)
        if version or re.search(r"is_cuda_build\W+False", built):
            found["TensorFlow"] = int(version.group(1)) if version else 0
        version = re.search(r"(?m)^cuda\b.*= *(?:None|['\"](\d+))", _text(folder / "torch/version.py"))
        if version:
            found["PyTorch"] = int(version.group(1) or 0)
        if (folder / "jaxlib").is_dir():
            version = re.search(r"jax\S*cuda(\d\d)", " ".join(os.listdir(str(folder))))
            found["JAX"] = int(version.group(1)) if version else 0
    return found
