"""Noticing that a job which has GPUs runs on CPUs."""

import re

from .. import messages
from ..checks.driver import ON_CPUS

_BY_WORDS = (  # what the frameworks say as they fall back on CPUs
    (
        rb"Cannot dlopen some GPU libraries",
        "TensorFlow runs on CPUs, since a CUDA library is missing",
        "install cuDNN and the others in the image, as `pip install 'tensorflow[and-cuda]'` does",
    ),
    (rb"Ignoring visible gpu device", "TensorFlow does not take a GPU of this kind", "see its words above"),
    (rb"failed call to cuInit", "TensorFlow runs on CPUs, since CUDA does not start", "see its words above"),
    (
        rb"The NVIDIA driver on your system is too old",
        "PyTorch runs on CPUs, since the NVIDIA driver is too old",
        "have it upgraded, or use an older image",
    ),
    (rb"UserWarning: CUDA initialization", "PyTorch runs on CPUs, since CUDA does not start", "see its words above"),
    (
        rb"CUDA-enabled jaxlib is not installed",
        "JAX runs on CPUs, since it has no CUDA plugin",
        "install 'jax[cuda12]' in the image",
    ),
)


class GpuUse:
    """Warns once in a job."""

    def __init__(self, expected: bool) -> None:
        self._watching = expected

    def read(self, host: str, rank: int, stderr: bytes) -> None:
        for pattern, cause, fix in _BY_WORDS if self._watching else ():
            if re.search(pattern, stderr):
                self._warn(f"{host}: in rank {rank}, {cause}", fix)

    def note_unused(self, host: str) -> None:
        fix = "see that the framework is built for CUDA and has cuDNN, and that the script does not hide the GPUs"
        self._warn(f"{host}: the ranks are computing, and none uses a GPU", fix)

    def _warn(self, fact: str, fix: str) -> None:
        if self._watching:
            messages.warn(fact, f"{fix}; {ON_CPUS}")
        self._watching = False
