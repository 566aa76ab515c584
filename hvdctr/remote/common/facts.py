"""What the launcher needs to know about a node before it can plan for it."""

import contextlib
import errno
import glob
import os
import pwd
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any, Callable, Dict, List, Mapping, Optional, Tuple

from . import folders
from .errors import HvdctrError
from .session import Session

_PROBE_SECONDS = 20
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DRIVER_LIBRARY = re.compile(r"^\s*(lib(?:cuda|cudadebugger|nvidia-[\w-]+)\.so[.\d]*) \(.*64.*\) => (.+)$", re.M)
DRIVER_FIX = "have the NVIDIA driver mended (a reboot often does it), or pass --gpus 0 to run without GPUs"
USER_NAMESPACES_FIX = (
    "ask an administrator to allow unprivileged user namespaces "
    "(sysctl user.max_user_namespaces; on Ubuntu, kernel.apparmor_restrict_unprivileged_userns=0)"
)


def find_program(name: str) -> Optional[str]:
    return shutil.which(name) or shutil.which(name, path=SYSTEM_PATH)


def probe(name: str, *arguments: str) -> Tuple[bool, str]:
    """Whether a program ran well, with its output or else its complaint."""
    program = find_program(name)
    if not program:
        return False, "not installed"
    try:
        done = subprocess.run(
            [program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer within {_PROBE_SECONDS} s"
    except OSError as error:  # NVIDIA's hook leaves its mount points in a tree, as empty programs
        return False, "not installed" if error.errno == errno.ENOEXEC else str(error)
    if done.returncode == 0:
        return True, os.fsdecode(done.stdout)
    return False, " ".join(os.fsdecode(done.stderr or done.stdout).split())[:400] or "it failed"


def _docker_problem() -> Optional[str]:
    works, said = probe("docker", "version", "--format", "{{.Server.Version}}")
    return None if works else said


def _enroot_problem() -> Optional[str]:
    if not find_program("enroot"):
        return "not installed"
    if os.getuid() == 0 or not find_program("enroot-nsenter"):
        return None
    works, said = probe("enroot-nsenter", "--user", "--mount", "true")
    return None if works else said


def _bwrap_problem() -> Optional[str]:
    works, said = probe("bwrap", "--ro-bind", "/", "/", "true")
    return None if works else said


_RUNTIMES: Dict[str, Tuple[Callable[[], Optional[str]], str]] = {
    "docker": (_docker_problem, "start the Docker daemon, and ask an administrator to add you to the docker group"),
    "enroot": (_enroot_problem, USER_NAMESPACES_FIX),
    "bwrap": (_bwrap_problem, USER_NAMESPACES_FIX),
}


def choose_runtime(candidates: List[str]) -> str:
    """The first of these runtimes that works here."""
    problems = []
    fix = "install Docker, enroot or bubblewrap (apt install bubblewrap), and choose among them with --runtime"
    for name in candidates:
        if name == "none":
            return name
        check, remedy = _RUNTIMES[name]
        problem = check()
        if problem is None:
            return name
        problems.append(f"{name}: {problem}")
        if problem != "not installed":
            fix = remedy
    fact = "no container runtime works" if len(candidates) > 1 else f"the {candidates[0]} runtime does not work"
    raise HvdctrError(fact, fix, detail="\n".join(problems))


def in_container() -> bool:
    if any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv", "/.singularity.d"))):
        return True
    if "KUBERNETES_SERVICE_HOST" in os.environ or "HVDCTR_WORKER" in os.environ:
        return True
    # enroot leaves its lock file in the root, and bwrap is known by its user namespace.
    if os.path.exists("/.lock") and os.path.exists("/etc/rc"):
        return True
    with contextlib.suppress(FileNotFoundError), open("/proc/self/uid_map") as stream:
        return stream.read().split() != ["0", "0", "4294967295"]
    return False


def gpus() -> Tuple[List[Dict[str, Any]], Optional[str]]:
    rows, problem = query_gpus("index,uuid")
    return [{"index": int(index), "uuid": uuid} for index, uuid in rows], problem


def query_gpus(fields: str, style: str = "") -> Tuple[List[List[str]], Optional[str]]:
    """A row for each GPU, index first; and nvidia-smi's complaint if there may be some that it fails to list."""
    works, said = probe("nvidia-smi", f"--query-gpu={fields}", f"--format=csv,noheader{style}")
    if works:
        commas = fields.count(",")
        rows = ([each.strip() for each in line.split(",", commas)] for line in said.splitlines())
        return [row for row in rows if len(row) > commas and row[0].isdigit()], None
    # Clusters often give their nodes without GPUs the same system image, nvidia-smi and all.
    none_here = re.search("not installed|No devices were found", said) or (
        "couldn't communicate" in said and not _has_nvidia_card()
    )
    return [], None if none_here else said


def visible(listed: str, uuids: Mapping[str, str]) -> List[str]:
    """The UUIDs that CUDA makes of CUDA_VISIBLE_DEVICES, given each GPU's by index. It stops at a name that is none."""
    found = []
    for name in (each.strip() for each in listed.split(",")):
        fitting = [uuid for at, uuid in uuids.items() if name == at or (name[:4] == "GPU-" and uuid.startswith(name))]
        if name.startswith("MIG-") or name in fitting:  # nvidia-smi's table has no slices
            fitting = [name]
        if len(fitting) != 1:
            break
        found += fitting
    return list(dict.fromkeys(found))


def lacks_uvm() -> bool:
    """CUDA needs this device, and nvidia-smi does not. Many hosts make it only on first use, as no container may."""
    return os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/nvidia-uvm")


def _has_nvidia_card() -> bool:
    cards = (Path(each) for each in glob.glob("/sys/bus/pci/devices/*"))
    return any((c / "vendor").read_text()[:6] == "0x10de" and (c / "class").read_text()[:4] == "0x03" for c in cards)


def rdma_devices() -> List[str]:
    return sorted(path for path in glob.glob("/dev/infiniband/*") if not os.path.isdir(path))


def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        raise HvdctrError(
            f"user {os.getuid()} has no entry in /etc/passwd, and ssh refuses to work without one",
            "start the container with the host's /etc/passwd and /etc/group mounted in it",
        ) from None


def _driver_files() -> Dict[str, str]:
    """The NVIDIA driver's files by name, for the runtime that has no hook to bring them in."""
    found = dict(_DRIVER_LIBRARY.findall(probe("ldconfig", "-p")[1]))
    found["nvidia-smi"] = find_program("nvidia-smi")
    return found


def node(runtimes: List[str]) -> Dict[str, Any]:
    """The fields of hvdctr.runtimes.base.Node."""
    runtime = choose_runtime(runtimes)
    found, gpu_problem = gpus()
    if found and lacks_uvm():
        probe("nvidia-modprobe", "-u", "-c=0")
    security = probe("docker", "info", "--format", "{{.SecurityOptions}}")[1] if runtime == "docker" else ""
    return {
        "runtime": runtime,
        "program": find_program(runtime) or "",
        "rootless_docker": "name=rootless" in security,
        "user": user_name(),
        "uid": os.getuid(),
        "gid": os.getgid(),
        "groups": sorted(set(os.getgroups()) - {os.getgid()}),
        "architecture": os.uname().machine,
        "gpus": found,
        "gpu_problem": gpu_problem,
        "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "driver_files": _driver_files() if found and runtime == "bwrap" else {},
        "rdma_devices": rdma_devices(),
    }


def survey(session: Session, runtimes: List[str], paths: List[str]) -> Dict[str, Any]:
    return {
        "node": node(runtimes),
        "run_folder": str(folders.run()),
        "missing": [path for path in paths if not os.path.exists(path)],
    }
