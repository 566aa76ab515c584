"""What a rank would find in this container. The controller's checks judge it."""

import contextlib
import hashlib
import os
import re
import resource
import shutil
import site
import time
from pathlib import Path
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from ..common import facts, network
from ..common.session import Session
from ..host import mountpoints

_LOGIN_VARIABLES = ("HOME", "USER", "LOGNAME", "HOSTNAME", "PWD")
_TELLING = re.compile(
    "HVDCTR_(ENTRYPOINT|IMAGE|MOUNTS|WORKER)|CUDA_DRIVER_VERSION|_CUDA_COMPAT_STATUS|NVIDIA_BUILD_ID"
    "|NCCL_(SOCKET_IFNAME|IB_DISABLE|IBEXT_DISABLE|CUMEM_HOST_ENABLE)|UCX_NET_DEVICES"
)
_PACKAGE = re.compile(r"(?:nvidia_)?(tensorflow|horovod|keras)(?:_[cg]pu)?-(\d[^-]*)(?:-py.*)?\.(?:dist|egg)-info")
_HASHED_BYTES = 1 << 20


class GpuFacts(NamedTuple):
    number: str
    uuid: str
    used: int  # MiB, or 0 where the driver does not say
    total: int
    driver: str
    model: str


class ContainerFacts(NamedTuple):
    user: str
    name: str  # the host name that it gives itself
    in_container: bool
    variables: Mapping[str, str]  # the few that the checks read
    packages: Mapping[str, str]  # the versions of TensorFlow, Horovod and Keras
    programs: Mapping[str, Optional[str]]  # the paths of those that the launcher may need
    open_mpi: int  # its major version
    excluding: Sequence[str]  # the layers (oob, btl) to which Open MPI's settings files give an exclude list
    has_workdir: bool
    start_folder: str
    script: Optional[str]  # a digest of the job's script
    runnable: bool  # the command's first word
    program_is_file: bool
    gpus: Sequence[GpuFacts]
    gpu_problem: Optional[str]  # what nvidia-smi says as it fails
    rdma_devices: bool
    rdma_ports: Sequence[str]  # its host's that are up, as in mlx5_0:1
    memlock: Optional[int]
    shared_memory: int
    clock: float
    addresses: network.Addresses
    has_ucx: bool = False  # its Open MPI can use UCX
    lacks_uvm: bool = False
    allowed_cpus: Optional[int] = None  # if that is not all of the host's

    @property
    def has_rdma(self) -> bool:
        return self.rdma_devices and bool(self.rdma_ports)


def started_with(in_place: bool) -> Dict[str, str]:
    """The variables that the container was started with, which a login to a stock sshd does not get."""
    found = dict(os.environ)
    if in_place or "HVDCTR_WORKER" in found:
        return found
    entries = []
    with contextlib.suppress(OSError):  # where enroot keeps the image's ENV
        entries += os.fsdecode(Path("/etc/environment").read_bytes()).splitlines()
    if os.path.exists("/.dockerenv"):
        with contextlib.suppress(OSError):
            entries += os.fsdecode(Path("/proc/1/environ").read_bytes()).split("\0")
    for name, equals, value in (entry.partition("=") for entry in entries):
        if equals and name.isidentifier() and name not in _LOGIN_VARIABLES:
            found[name] = value[1:-1] if len(value) > 1 and value[0] == value[-1] == '"' else value
    return found


def survey(
    session: Session,
    in_place: bool,
    workdir: str,
    named: bool,
    programs: Sequence[str],
    program: str,
    script: Optional[str],
    path: Optional[str],
    visible: Optional[str],
) -> ContainerFacts:
    """Look at the container as the job would find it.

    `named`: the user asked for this working folder. `path` and `visible`: the job's own PATH and CUDA_VISIBLE_DEVICES.
    """
    environment = started_with(in_place)
    os.environ["PATH"] = environment.get("PATH", os.defpath)
    has_workdir = os.path.isdir(workdir) if in_place else mountpoints.is_usable(workdir, named)
    folder = workdir if has_workdir else os.getcwd()
    on_path = script and script.endswith(".sh") and shutil.which(script, os.R_OK, path)  # where a shell looks next
    visible = environment.get("CUDA_VISIBLE_DEVICES") if visible is None else visible
    gpus, gpu_problem = _gpus(visible) if visible not in ("", "-1") else ([], None)
    allowed_cpus = len(os.sched_getaffinity(0))
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    # Open MPI is judged by its files. Asking its programs would cost every launch a tenth of a second.
    mpirun = Path(os.path.realpath(shutil.which("mpirun") or "/bin/mpirun"))
    return ContainerFacts(
        user=facts.user_name(),
        name=os.uname().nodename,
        in_container=facts.in_container(),
        variables={name: value for name, value in environment.items() if _TELLING.fullmatch(name)},
        packages=_packages(),
        programs={name: shutil.which(name) for name in programs},
        open_mpi=4 if mpirun.with_name("orted").exists() else 5,
        excluding=_excluding(mpirun, environment),
        has_ucx=_has_ucx(Path(environment.get("OPAL_PREFIX") or mpirun.parent.parent)),
        has_workdir=has_workdir,
        start_folder=os.getcwd(),
        script=script and (_digest(os.path.join(folder, script)) or (on_path and _digest(on_path)) or None),
        runnable=bool(shutil.which(os.path.join(folder, program) if "/" in program else program, path=path)),
        program_is_file=os.path.isfile(os.path.join(folder, program)),
        gpus=gpus,
        gpu_problem=gpu_problem,
        lacks_uvm=facts.lacks_uvm(),
        allowed_cpus=allowed_cpus if allowed_cpus != os.cpu_count() else None,
        rdma_devices=bool(facts.rdma_devices()),
        rdma_ports=_rdma_ports(),
        memlock=None if memlock == resource.RLIM_INFINITY else memlock,
        shared_memory=shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0,
        addresses=network.survey(session),
        clock=time.time(),
    )


def _packages() -> Dict[str, str]:
    names: List[str] = []
    for folder in site.getsitepackages()[::-1]:
        with contextlib.suppress(OSError):
            names += sorted(os.listdir(folder))
    return {found.group(1): found.group(2) for found in map(_PACKAGE.fullmatch, names) if found}


def _has_ucx(prefix: Path) -> bool:
    folders = ("lib*/openmpi", "lib/*-linux-gnu/openmpi/lib/openmpi*")  # the second is Debian's
    return any(next(prefix.glob(f"{each}/mca_pml_ucx.so"), None) for each in folders)


def _excluding(mpirun: Path, environment: Mapping[str, str]) -> List[str]:
    """The layers (oob, btl) to which Open MPI's settings files give a list of excluded interfaces."""
    prefix = environment.get("OPAL_PREFIX") or str(mpirun.parent.parent)
    files = [f"{folder}/openmpi-mca-params.conf" for folder in (f"{prefix}/etc", "/etc/openmpi")]
    layers = set()
    for path in [*files, f"{environment.get('HOME', '')}/.openmpi/mca-params.conf"]:
        with contextlib.suppress(OSError):
            text = os.fsdecode(Path(path).read_bytes())
            layers.update(re.findall(r"(?m)^\s*(oob|btl)_tcp_if_exclude\s*=", text))
    return sorted(layers)


def _rdma_ports() -> List[str]:
    found = []
    for state in sorted(Path("/sys/class/infiniband").glob("*/ports/*/state")):
        with contextlib.suppress(OSError):
            if state.read_text().strip() == "4: ACTIVE":
                found.append(f"{state.parents[2].name}:{state.parent.name}")
    return found


def _digest(path: str) -> Optional[str]:
    """A digest of a file's size and first megabyte; None if a rank could not read it."""
    if os.path.exists(path) and not os.path.isfile(path):
        return "no plain file"
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        return hashlib.sha256(stream.read(_HASHED_BYTES) + b"%d" % os.path.getsize(path)).hexdigest()
    return None


def _gpus(visible: Optional[str]) -> Tuple[List[GpuFacts], Optional[str]]:
    """The GPUs that CUDA would see, in its order; and nvidia-smi's error message."""
    rows, problem = facts.query_gpus("index,uuid,memory.used,memory.total,driver_version,name", ",nounits")
    cards = {row[1]: row for row in rows}
    uuids = cards if visible is None else facts.visible(visible, {row[0]: row[1] for row in rows})
    return [_card(*cards.get(uuid, [uuid, uuid, "", "", "", ""])) for uuid in uuids], problem


def _card(index: str, uuid: str, used: str, total: str, driver: str, model: str) -> GpuFacts:
    return GpuFacts(
        index, uuid, int(used) if used.isdigit() else 0, int(total) if total.isdigit() else 0, driver, model
    )
