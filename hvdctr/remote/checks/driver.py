"""Whether a container's framework can use the GPUs that the container was given."""

import re
from typing import Iterator, Optional, Tuple

from ..job import cuda
from .findings import Checked, Finding, warning

ON_CPUS = "for a job on CPUs, pass --gpus 0"
_REBOOT = "have the host rebooted, or its NVIDIA driver installed again"
_OLD_DRIVER = "have the NVIDIA driver upgraded, or use an older image"
_BY_STATUS = {  # cuInit's, as cuda.h names them
    cuda.NOT_LOADED: (
        "the driver's library, libcuda.so.1, cannot be loaded in the container",
        "try another --runtime, and see that the image's LD_LIBRARY_PATH does not lead to another libcuda",
    ),
    cuda.CRASHED: (
        "CUDA crashes as it starts",
        "see that the image has no libcuda of its own, or try another --runtime",
    ),
    34: ("the container has only a stub of libcuda", "take CUDA's stubs folder off the image's LD_LIBRARY_PATH"),
    35: ("the NVIDIA driver is too old for the image", _OLD_DRIVER),
    46: ("the GPUs are taken by another job", "see with nvidia-smi whose they are, and their compute mode"),
    100: ("CUDA finds no GPU, though nvidia-smi does", "see to CUDA_VISIBLE_DEVICES; a GPU in MIG mode needs a slice"),
    802: (
        "CUDA is not ready: the fabric manager is down",
        "have nvidia-fabricmanager started, at the driver's version",
    ),
    803: ("libcuda is of another version than the kernel's driver", f"remove any libcuda from the image, or {_REBOOT}"),
    804: ("the NVIDIA driver is too old for the image, and this GPU has no forward compatibility", _OLD_DRIVER),
    805: ("CUDA cannot reach the host's MPS daemon", "mount its pipe folder, and pass -x CUDA_MPS_PIPE_DIRECTORY"),
}


def _needed_major(worker: Checked) -> int:
    """The major version of CUDA that the image was built for; 0 if it seems not to be for GPUs."""
    builds = worker.facts.frameworks.values()
    return min(filter(None, builds), default=0) if builds else _first_number(worker.facts.variables.get("CUDA_VERSION"))


def _first_number(version: Optional[str]) -> int:
    found = re.match(r"[0-9]{1,9}", version or "")
    return int(found.group()) if found else 0


def _obstacle(worker: Checked, without_gpus_fix: str) -> Optional[Tuple[str, str, str]]:
    """The fact, the fix and the driver's own words."""
    facts, started = worker.facts, worker.facts.cuda
    if not facts.gpus:
        return "it was given GPUs, but its container sees none", without_gpus_fix, ""
    if not started:
        return None
    if started.status:
        fact, fix = _BY_STATUS.get(started.status, ("CUDA does not start", f"see what `dmesg` says, or {_REBOOT}"))
        return fact, fix, started.said
    if started.version // 1000 < _needed_major(worker):  # within a major version, an older driver will do
        version = f"{started.version // 1000}.{started.version % 1000 // 10}"
        fact = f"its NVIDIA driver, {facts.gpus[0].driver}, is too old: it runs CUDA up to {version}"
        return f"{fact}, and the image needs {_needed_major(worker)}", _OLD_DRIVER, ""
    if started.devices < min(worker.ranks, len(facts.gpus)):
        fact = f"CUDA finds {started.devices} of the {len(facts.gpus)} GPUs that nvidia-smi lists"
        return fact, "see what `dmesg` says of the others; CUDA takes only one MIG slice", ""
    return None


def judge(worker: Checked, without_gpus_fix: str) -> Iterator[Finding]:
    """A job whose image is for GPUs is refused if it would run on CPUs. Any other gets a warning."""
    facts = worker.facts
    if not facts.gpus and not _first_number(facts.variables.get("HVDCTR_GPUS")):
        return
    obstacle = _obstacle(worker, without_gpus_fix)
    if facts.frameworks and not any(facts.frameworks.values()):
        fact = f"the job would run on CPUs: the image's {' and '.join(facts.frameworks)} is a CPU build"
        yield warning(worker.label, fact, f"use an image for GPUs, such as one of NGC's; {ON_CPUS}")
    elif obstacle:
        fact, fix, said = obstacle
        yield Finding((worker.label,), fact, f"{fix}; {ON_CPUS}", bool(_needed_major(worker)), said)
    elif not facts.cuda:
        yield from _by_versions(worker)


def will_use_gpus(worker: Checked) -> bool:
    """Whether it has GPUs, and nothing is known to keep the job from them."""
    return bool(worker.facts.gpus) and not any(judge(worker, ""))


def _by_versions(worker: Checked) -> Iterator[Finding]:
    """Where CUDA was too slow to tell. Data-centre GPUs may run on an old driver, through a compatibility library."""
    wanted, verdict = (worker.facts.variables.get(name, "") for name in ("CUDA_DRIVER_VERSION", "_CUDA_COMPAT_STATUS"))
    for have in {card.driver for card in worker.facts.gpus}:
        if 0 < _first_number(have) < _first_number(wanted) and verdict != "CUDA Driver OK":  # NGC's own trial
            fact = f"its NVIDIA driver is {have}, and the image was built for {wanted}"
            fact += f" ({verdict})" if verdict else ""
            yield warning(worker.label, fact, f"if CUDA fails to start, {_OLD_DRIVER}")
