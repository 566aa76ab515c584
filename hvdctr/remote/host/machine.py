"""Surveying a host, outside any container: its runtimes, its user, its GPUs and its room."""

import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Tuple

from ..common import facts, folders, nccl
from ..common.containers import GPUS, Node, Probe
from ..common.errors import HvdctrError
from ..common.facts import find_program
from ..common.session import Session

NOT_INSTALLED = "not installed"
INSTALL_FIX = (
    "install Docker, enroot, bubblewrap (apt install bubblewrap) or Apptainer, and choose among them with --runtime; "
    "--runtime host needs none"
)
_DRIVER_LIBRARY = re.compile(
    r"(?m)^\s*(lib(?:cuda|cudadebugger|nvcuvid|nvoptix|nvidia-[\w-]+|\w+_nvidia)\.so[.\d]*) \(.*64.*\) => (.+)$"
)
_UNSHARE = (
    "import ctypes, os, sys; libc = ctypes.CDLL(None, use_errno=True); "
    # Ubuntu lets the namespace be made, and then denies the right to mount in it.
    # The flags are CLONE_NEWUSER | CLONE_NEWNS, and MS_REC | MS_PRIVATE.
    "failed = libc.unshare(0x10020000) or libc.mount(None, b'/', None, 0x44000, None); "
    "sys.exit(os.strerror(ctypes.get_errno()) if failed else 0)"
)


class Survey(NamedTuple):
    node: Node
    run_folder: str
    missing: List[str]  # the paths that were asked about and are not there


class Health(NamedTuple):
    runtime_problems: Dict[str, Tuple[Optional[str], str]]  # each with its fix
    user_namespace_problem: Optional[str]
    cache_room: Tuple[str, int]  # a folder, and the bytes that are free for it
    run_room: Tuple[str, int]
    gpus: int
    gpu_problem: Optional[str]
    has_ssh: bool
    clock: float


class _Verdict(NamedTuple):
    problem: Optional[str]
    fix: str = ""
    info: str = ""


def _program(probe: Probe) -> str:
    return find_program(probe.program) or find_program(probe.other_name) or ""


def _try(probe: Probe, has_gpus: bool) -> _Verdict:
    if probe.program and not _program(probe):
        return _Verdict(NOT_INSTALLED)
    if probe.test and find_program(probe.test[0]) and not (probe.skipped_by_root and os.getuid() == 0):
        works, said = facts.probe(*probe.test)
        if not works:
            return _Verdict(said, probe.fix)
    info = facts.probe(*probe.info)[1] if probe.info else ""
    state = f"{info}\nuid={os.getuid()}\nrun={folders.run()}\nfound={' '.join(filter(find_program, probe.helpers))}"
    for limit in probe.limits:
        if re.search(limit.pattern, state, re.S) and (has_gpus or limit.matters_for != GPUS):
            return _Verdict(limit.problem, limit.fix)
    return _Verdict(None, info=info)


def choose_runtime(probes: Dict[str, Probe], has_gpus: bool = False) -> Tuple[str, str]:
    """The first of these runtimes that works here, and the output of its Probe.info."""
    problems, fix = [], INSTALL_FIX
    for name, probe in probes.items():
        verdict = _try(probe, has_gpus)
        if verdict.problem is None:
            return name, verdict.info
        problems.append(f"{name}: {verdict.problem}")
        fix = verdict.fix or fix
    fact = "no container runtime works" if len(probes) > 1 else f"the {name} runtime does not work"
    raise HvdctrError(fact, fix, detail="\n".join(problems))


def _may_use(gpus: List[facts.Gpu]) -> bool:
    return bool(gpus) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def node(probes: Dict[str, Probe]) -> Node:
    (gpus, gpu_problem), driver_files = facts.gpus(), {}
    runtime, info = choose_runtime(probes, _may_use(gpus))
    if gpus:
        driver_files = dict(_DRIVER_LIBRARY.findall(facts.probe("ldconfig", "-p")[1]))
        driver_files["nvidia-smi"] = find_program("nvidia-smi")
        if facts.lacks_uvm():
            facts.probe("nvidia-modprobe", "-u", "-c=0")
    return Node(
        runtime=runtime,
        program=_program(probes[runtime]),
        user=facts.user_name(),
        uid=os.getuid(),
        gid=os.getgid(),
        groups=tuple(sorted(set(os.getgroups()) - {os.getgid()})),
        architecture=os.uname().machine,
        runtime_info=info,
        gpus=tuple(gpus),
        gpu_problem=gpu_problem,
        cuda_visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        driver_files=driver_files,
        rdma_devices=tuple(facts.rdma_devices()),
        nccl=nccl.of_host(),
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
    verdicts = {name: _try(probe, _may_use(gpus)) for name, probe in probes.items()}
    problems = {name: (each.problem, each.fix) for name, each in verdicts.items()}
    rooms = _room(folders.cache()), _room(folders.run())
    return Health(
        problems, None if works else said, *rooms, len(gpus), gpu_problem, bool(shutil.which("ssh")), time.time()
    )


def _room(folder: Path) -> Tuple[str, int]:
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    return str(folder), shutil.disk_usage(str(existing)).free
