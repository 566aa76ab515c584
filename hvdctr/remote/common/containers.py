"""What a Runtime and a host's agent tell each other."""

from typing import Mapping, NamedTuple, Optional, Tuple

from .facts import Gpu
from .nccl import OfHost

TREE, DOCKER_IMAGE = "tree", "Docker image"  # the forms that runtimes start from


class Limit(NamedTuple):
    """A state of a runtime in which it works, but not for us."""

    pattern: str  # for the output of Probe.info, then the lines `uid=N`, `run=FOLDER` and `found=PROGRAM PROGRAM`
    problem: str
    fix: str
    matters_for: str = "all"  # or GPUS, or NETWORK: a worker that other hosts must reach


GPUS, NETWORK = "gpus", "network"


class Probe(NamedTuple):
    """How to tell whether a host can use a runtime."""

    program: str = ""  # must be installed
    test: Tuple[str, ...] = ()  # a command that must succeed, if it is installed
    fix: str = ""  # for a test that fails
    skipped_by_root: bool = False
    info: Tuple[str, ...] = ()  # a command whose output the runtime needs, as Node.runtime_info
    helpers: Tuple[str, ...] = ()  # programs to look for, for the limits
    limits: Tuple[Limit, ...] = ()
    other_name: str = ""  # that the program has on some hosts


class Node(NamedTuple):
    """A host, and the runtime that was chosen for it."""

    runtime: str
    program: str
    user: str
    uid: int
    gid: int
    groups: Tuple[int, ...] = ()
    architecture: str = "x86_64"
    runtime_info: str = ""
    gpus: Tuple[Gpu, ...] = ()
    gpu_problem: Optional[str] = None  # what nvidia-smi says as it fails
    cuda_visible_devices: Optional[str] = None
    driver_files: Mapping[str, str] = {}  # the NVIDIA driver's, by name
    rdma_devices: Tuple[str, ...] = ()
    nccl: OfHost = OfHost()


class Command(NamedTuple):
    """How a runtime starts and stops a container."""

    argv: Tuple[str, ...]
    env: Mapping[str, str] = {}
    inherit_env: bool = True
    files: Mapping[str, str] = {}  # to be written into the worker's folder
    stop: Tuple[str, ...] = ()  # ends the container, where killing the command's descendants does not
    mount_points: Tuple[Tuple[str, str], ...] = ()  # mounts whose targets must be there first: source and target
