"""What a rank would find in this container. The controller's checks judge it."""

import contextlib
import glob
import hashlib
import os
import re
import resource
import shutil
import site
import sys
import time
from pathlib import Path
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from ..common import facts, nccl, network
from ..common.session import Session
from ..host import mountpoints
from . import cuda, sources
from .cuda import Cuda

_LOGIN_VARIABLES = ("HOME", "USER", "LOGNAME", "HOSTNAME", "PWD")
_TELLING = re.compile(
    "HVDCTR_(ENTRYPOINT|GPUS|IMAGE|MOUNTS|WORKER)|(CUDA|CUDA_DRIVER|CUDNN|NCCL)_VERSION|NVIDIA_BUILD_ID"
    "|_CUDA_COMPAT_STATUS|NCCL_(SOCKET_IFNAME|IB_DISABLE|IBEXT_DISABLE|CUMEM_HOST_ENABLE)|UCX_NET_DEVICES"
)
_PACKAGE = re.compile(
    r"(?:nvidia_)?(tensorflow|horovod|keras|torch|jax)(?:_[cg]pu)?-(\d[^-]*)(?:-py.*)?\.(?:dist|egg)-info"
)
_DISTRIBUTION = re.compile(r"([^-]+)-(\d[^-]*)(?:-py.*)?\.(?:dist|egg)-info")
_AFFECTING = re.compile(r"PATH|PYTHONPATH|LD_LIBRARY_PATH|LD_PRELOAD|CUDA_\w+|NCCL_CONF_FILE")
_CAP_IPC_LOCK = 14
_HASHED_BYTES = 1 << 20
_CUDA_SECONDS = 8  # beyond what nvidia-smi has taken


class GpuFacts(NamedTuple):
    number: str
    uuid: str  # empty without nvidia-smi
    used: int  # MiB, or 0 where the driver does not say
    total: int
    driver: str
    model: str


class ContainerFacts(NamedTuple):
    user: str
    name: str  # the host name that it gives itself
    in_container: bool
    variables: Mapping[str, str]  # the few that the checks read
    packages: Mapping[str, str]  # the versions of the frameworks, Horovod and Keras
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
    cuda: Optional[Cuda] = None  # how it starts; None without GPUs, or if that takes too long
    frameworks: Mapping[str, int] = {}  # the major version of each one's CUDA; 0 for a CPU build
    rdma_links: Sequence[str] = ()  # of those ports: InfiniBand, or Ethernet for RoCE
    kernel: str = ""
    lacks_uvm: bool = False
    allowed_cpus: Optional[int] = None  # if that is not all of the host's
    uses: Sequence[str] = ()  # what the job's code does, by the names in sources.py
    hides_memory: bool = False  # so the ranks must hand theirs over, if their stacks are to be read
    installed: Optional[Mapping[str, str]] = None  # only on a host, with no container: see `installed`

    @property
    def is_host(self) -> bool:
        """Whether the worker has no container, as with --runtime host."""
        return self.installed is not None

    @property
    def place(self) -> str:
        return "the host" if self.is_host else "the container"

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


class Wanted(NamedTuple):
    """What a job needs of a container."""

    workdir: str
    named: bool  # the user asked for this working folder
    programs: Sequence[str]  # those of the launcher
    command: Sequence[str]
    script: Optional[str]
    variables: Mapping[str, str]  # the job's own, as far as they are `affecting`


def affecting(variables: Mapping[str, str]) -> Dict[str, str]:
    """Those of a job's variables that change what its ranks would find."""
    return {name: value for name, value in variables.items() if _AFFECTING.fullmatch(name)}


def survey(session: Optional[Session], in_place: bool, wanted: Wanted) -> ContainerFacts:
    """Look at the container as the job would find it."""
    workdir, named, programs, command, script, _ = wanted
    program = command[0]
    environment, path = started_with(in_place), wanted.variables.get("PATH")
    of_a_rank = {**environment, **wanted.variables}
    os.environ["PATH"] = environment.get("PATH", os.defpath)
    has_workdir = os.path.isdir(workdir) if in_place else mountpoints.is_usable(workdir, named)
    folder = workdir if has_workdir else os.getcwd()
    on_path = script and script.endswith(".sh") and shutil.which(script, os.R_OK, path)  # where a shell looks next
    visible, packages = of_a_rank.get("CUDA_VISIBLE_DEVICES"), _package_folders(of_a_rank)
    gpus, gpu_problem, started = _try_gpus(visible, of_a_rank)
    variables = {**nccl.configured(of_a_rank), **environment}
    if visible in ("", "-1"):  # then it is not meant to have any
        variables.pop("HVDCTR_GPUS", None)
    ports = _rdma_ports()
    allowed_cpus = len(os.sched_getaffinity(0))
    # Open MPI is judged by its files. Asking its programs would cost every launch a tenth of a second.
    mpirun = Path(os.path.realpath(shutil.which("mpirun") or "/bin/mpirun"))
    mpi_prefix = Path(environment.get("OPAL_PREFIX") or mpirun.parent.parent)
    return ContainerFacts(
        user=facts.user_name(),
        name=os.uname().nodename,
        in_container=facts.in_container(),
        variables={name: value for name, value in variables.items() if _TELLING.fullmatch(name)},
        packages=_packages(packages),
        programs={name: shutil.which(name) for name in programs},
        open_mpi=4 if mpirun.with_name("orted").exists() else 5,
        excluding=_excluding(mpi_prefix, environment),
        has_ucx=_has_ucx(mpi_prefix),
        has_workdir=has_workdir,
        start_folder=os.getcwd(),
        script=script and (_digest(os.path.join(folder, script)) or (on_path and _digest(on_path)) or None),
        runnable=bool(shutil.which(os.path.join(folder, program) if "/" in program else program, path=path)),
        program_is_file=os.path.isfile(os.path.join(folder, program)),
        gpus=gpus,
        gpu_problem=gpu_problem,
        cuda=started,
        frameworks=cuda.frameworks(packages),
        kernel=os.uname().release,
        uses=sources.uses(command, folder, list(filter(None, of_a_rank.get("PYTHONPATH", "").split(":")))),
        lacks_uvm=facts.lacks_uvm(),
        hides_memory=facts.hides_memory(),
        installed=installed(of_a_rank) if facts.ON_HOST in environment else None,
        allowed_cpus=allowed_cpus if allowed_cpus != os.cpu_count() else None,
        rdma_devices=bool(facts.rdma_devices()),
        rdma_ports=list(ports),
        rdma_links=sorted(set(filter(None, ports.values()))),
        memlock=_memlock(),
        shared_memory=shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0,
        addresses=network.addresses(),
        clock=time.time(),
    )


def _python(environment: Mapping[str, str]) -> str:
    return shutil.which("python3", path=environment.get("PATH")) or sys.executable


def installed(environment: Mapping[str, str]) -> Dict[str, str]:
    """The versions of the Python on this PATH, and of all packages beside it."""
    python = _python(environment)
    found = {"Python": (facts.probe(python, "-V")[1].split() or [""])[-1]}
    prefix = glob.escape(os.path.dirname(os.path.dirname(python)))
    for path in sorted(glob.glob(f"{prefix}/lib*/python3*/*-packages/*-info")):
        name = _DISTRIBUTION.fullmatch(os.path.basename(path))
        found.update({name.group(1).lower(): name.group(2)} if name else {})
    return found


def _package_folders(environment: Mapping[str, str]) -> List[str]:
    """Where a rank's Python looks, in its order. The agent runs without `site`, which would know of a venv."""
    prefixes = [f"{environment.get('HOME', '')}/.local", os.path.dirname(os.path.dirname(_python(environment)))]
    own = [each for prefix in prefixes for each in glob.glob(f"{glob.escape(prefix)}/lib/python3*/site-packages")]
    return [*filter(None, environment.get("PYTHONPATH", "").split(":")), *own, *site.getsitepackages()]


def _packages(folders: Sequence[str]) -> Dict[str, str]:
    names: List[str] = []
    for folder in reversed(folders):
        with contextlib.suppress(OSError):
            names += sorted(os.listdir(folder))
    return {found.group(1): found.group(2) for found in map(_PACKAGE.fullmatch, names) if found}


def _has_ucx(prefix: Path) -> bool:
    folders = ("lib*/openmpi", "lib/*-linux-gnu/openmpi/lib/openmpi*")  # the second is Debian's
    return any(next(prefix.glob(f"{each}/mca_pml_ucx.so"), None) for each in folders)


def _excluding(prefix: Path, environment: Mapping[str, str]) -> List[str]:
    """The layers (oob, btl) to which Open MPI's settings files give a list of excluded interfaces."""
    files = [f"{folder}/openmpi-mca-params.conf" for folder in (f"{prefix}/etc", "/etc/openmpi")]
    layers = set()
    for path in [*files, f"{environment.get('HOME', '')}/.openmpi/mca-params.conf"]:
        with contextlib.suppress(OSError):
            text = os.fsdecode(Path(path).read_bytes())
            layers.update(re.findall(r"(?m)^\s*(oob|btl)_tcp_if_exclude\s*=", text))
    return sorted(layers)


def _rdma_ports() -> Dict[str, str]:
    """The link layer of each port that is up. Like NCCL, we count Ethernet ones too."""
    found = {}
    for port in sorted(Path("/sys/class/infiniband").glob("*/ports/*")):
        with contextlib.suppress(OSError):
            if (port / "state").read_text().strip() == "4: ACTIVE":
                layer = port / "link_layer"
                found[f"{port.parents[1].name}:{port.name}"] = layer.read_text().strip() if layer.exists() else ""
    return found


def _memlock() -> Optional[int]:
    """None if there is no limit. IPC_LOCK lifts it, unless it is held only within a user namespace."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    held = int(re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text("latin-1"))[0], 16)
    is_lifted = held >> _CAP_IPC_LOCK & 1 and not facts.in_user_namespace()
    return None if limit == resource.RLIM_INFINITY or is_lifted else limit


def _digest(path: str) -> Optional[str]:
    """A digest of a file's size and first megabyte; None if a rank could not read it."""
    if os.path.exists(path) and not os.path.isfile(path):
        return "no plain file"
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        return hashlib.sha256(stream.read(_HASHED_BYTES) + b"%d" % os.path.getsize(path)).hexdigest()
    return None


def _try_gpus(
    visible: Optional[str], environment: Mapping[str, str]
) -> Tuple[List[GpuFacts], Optional[str], Optional[Cuda]]:
    """Ask nvidia-smi and start CUDA side by side, since each may take a second or more."""
    has_smi, was_given = facts.find_program("nvidia-smi"), environment.get("HVDCTR_GPUS", "0") != "0"
    if visible in ("", "-1") or not (has_smi or was_given):
        return [], None, None
    trial = cuda.Trial(environment)
    if has_smi:
        gpus, problem = _gpus(visible)
        started = trial.result(_CUDA_SECONDS if gpus else 0)
    else:  # a cluster may mount the driver's libraries alone
        started, problem = trial.result(facts.NVIDIA_SMI_SECONDS), None
        gpus = [GpuFacts(str(at), "", 0, 0, "unknown", "") for at in range(started.devices if started else 0)]
    return gpus, problem, started if gpus else None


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
