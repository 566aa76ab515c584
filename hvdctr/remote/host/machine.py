"""Surveying a host, outside any container: its runtimes, its user, its GPUs and its room."""

import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Tuple

from ..common import facts, folders
from ..common.containers import Node, Probe
from ..common.errors import HvdctrError
from ..common.facts import find_program
from ..common.session import Session

NOT_INSTALLED = "not installed"
INSTALL_FIX = "install Docker, enroot or bubblewrap (apt install bubblewrap), and choose among them with --runtime"
_DRIVER_LIBRARY = re.compile(r"^\s*(lib(?:cuda|cudadebugger|nvidia-[\w-]+)\.so[.\d]*) \(.*64.*\) => (.+)$", re.M)
_UNSHARE = (
    "import ctypes, os, sys; libc = ctypes.CDLL(None, use_errno=True); "
    # Ubuntu lets the namespace be made, and then denies the right to mount in it.
    "failed = libc.unshare(0x10020000) or libc.mount(None, b'/', None, 0x44000, None); "
    "sys.exit(os.strerror(ctypes.get_errno()) if failed else 0)"
)


class Survey(NamedTuple):
    node: Node
    run_folder: str
    missing: List[str]  # the paths that were asked about and are not there


class Health(NamedTuple):
    runtime_problems: Dict[str, Optional[str]]
    user_namespace_problem: Optional[str]
    cache_room: Tuple[str, int]  # a folder, and the bytes that are free for it
    run_room: Tuple[str, int]
    gpus: int
    gpu_problem: Optional[str]
    has_ssh: bool
    clock: float


def _problem(probe: Probe) -> Optional[str]:
    if probe.program and not find_program(probe.program):
        return NOT_INSTALLED
    if not probe.test or not find_program(probe.test[0]) or (probe.skipped_by_root and os.getuid() == 0):
        return None
    works, said = facts.probe(*probe.test)
    return None if works else said


def choose_runtime(probes: Dict[str, Probe]) -> str:
    """The first of these runtimes that works here."""
    problems, fix = [], INSTALL_FIX
    for name, probe in probes.items():
        problem = _problem(probe)
        if problem is None:
            return name
        problems.append(f"{name}: {problem}")
        if problem != NOT_INSTALLED:
            fix = probe.fix
    fact = "no container runtime works" if len(probes) > 1 else f"the {name} runtime does not work"
    raise HvdctrError(fact, fix, detail="\n".join(problems))


def node(probes: Dict[str, Probe]) -> Node:
    runtime = choose_runtime(probes)
    probe, (gpus, gpu_problem), driver_files = probes[runtime], facts.gpus(), {}
    if gpus:
        driver_files = dict(_DRIVER_LIBRARY.findall(facts.probe("ldconfig", "-p")[1]))
        driver_files["nvidia-smi"] = find_program("nvidia-smi")
        if facts.lacks_uvm():
            facts.probe("nvidia-modprobe", "-u", "-c=0")
    return Node(
        runtime=runtime,
        program=find_program(probe.program) or "",
        user=facts.user_name(),
        uid=os.getuid(),
        gid=os.getgid(),
        groups=tuple(sorted(set(os.getgroups()) - {os.getgid()})),
        architecture=os.uname().machine,
        runtime_info=facts.probe(*probe.info)[1] if probe.info else "",
        gpus=tuple(gpus),
        gpu_problem=gpu_problem,
        cuda_visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        driver_files=driver_files,
        rdma_devices=tuple(facts.rdma_devices()),
    )


def survey(session: Session, probes: Dict[str, Probe], paths: List[str]) -> Survey:
    """What the controller needs in order to start a worker here."""
    return Survey(node(probes), str(folders.run()), missing(session, paths))


def missing(session: Session, paths: List[str]) -> List[str]:
    return [path for path in paths if not os.path.exists(path)]


def examine(session: Session, probes: Dict[str, Probe]) -> Health:
    """What `hvdctr doctor` judges a host by."""
    works, said = facts.probe(sys.executable, "-ISc", _UNSHARE)
    gpus, gpu_problem = facts.gpus()
    problems = {name: _problem(probe) for name, probe in probes.items()}
    rooms = _room(folders.cache()), _room(folders.run())
    return Health(
        problems, None if works else said, *rooms, len(gpus), gpu_problem, bool(shutil.which("ssh")), time.time()
    )


def _room(folder: Path) -> Tuple[str, int]:
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    return str(folder), shutil.disk_usage(str(existing)).free
