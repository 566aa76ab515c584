"""Facts about the machine or the container that this runs in."""

import contextlib
import errno
import glob
import os
import pwd
import re
import shutil
import subprocess
from pathlib import Path
from typing import List, Mapping, NamedTuple, Optional, Tuple

from .errors import HvdctrError

_PROBE_SECONDS = 20
NVIDIA_SMI_SECONDS = 120  # without nvidia-persistenced, each GPU takes seconds to start
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
ON_HOST = "HVDCTR_ON_HOST"  # is set in a worker that has no container
USER_NAMESPACES_FIX = (
    "ask an administrator to allow unprivileged user namespaces "
    "(sysctl user.max_user_namespaces; on Ubuntu, kernel.apparmor_restrict_unprivileged_userns=0)"
)


class Gpu(NamedTuple):
    number: int  # nvidia-smi's index
    uuid: str


def find_program(name: str) -> Optional[str]:
    return shutil.which(name) or shutil.which(name, path=SYSTEM_PATH)


def probe(name: str, *arguments: str, seconds: int = _PROBE_SECONDS) -> Tuple[bool, str]:
    """Run a program. Returns whether it succeeded, with its output or else its error message."""
    program = find_program(name)
    if not program:
        return False, "not installed"
    try:
        done = subprocess.run([program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, timeout=seconds)
    except subprocess.TimeoutExpired:
        return False, f"no answer within {seconds} s"
    except OSError as error:  # NVIDIA's hook leaves its mount points in a tree, as empty programs
        return False, "not installed" if error.errno == errno.ENOEXEC else str(error)
    if done.returncode == 0:
        return True, os.fsdecode(done.stdout)
    return False, " ".join(os.fsdecode(done.stderr or done.stdout).split())[:400] or "it failed"


def in_container() -> bool:
    if any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv", "/.singularity.d"))):
        return True
    if "KUBERNETES_SERVICE_HOST" in os.environ or "HVDCTR_WORKER" in os.environ:
        return True
    # enroot leaves its lock file in the root, and bwrap is known by its user namespace.
    if os.path.exists("/.lock") and os.path.exists("/etc/rc"):
        return True
    return in_user_namespace()


def in_user_namespace() -> bool:
    with contextlib.suppress(FileNotFoundError), open("/proc/self/uid_map") as stream:
        return stream.read().split() != ["0", "0", "4294967295"]
    return False


def gpus() -> Tuple[List[Gpu], Optional[str]]:
    rows, problem = query_gpus("index,uuid")
    return [Gpu(int(index), uuid) for index, uuid in rows], problem


def driver_error(said: str) -> HvdctrError:
    fix = "have the NVIDIA driver mended (a reboot often does it), or pass --gpus 0 to run without GPUs"
    return HvdctrError("nvidia-smi cannot list the GPUs", fix, detail=said)


def query_gpus(
    fields: str, style: str = "", seconds: int = NVIDIA_SMI_SECONDS
) -> Tuple[List[List[str]], Optional[str]]:
    """Ask nvidia-smi. Returns a row for each GPU, and its error message if it fails on a host with GPUs."""
    works, said = probe("nvidia-smi", f"--query-gpu={fields}", f"--format=csv,noheader{style}", seconds=seconds)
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


def hides_memory() -> bool:
    """Whether Yama keeps a user's processes from reading each other's memory, as on Ubuntu."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip() != "0"
    return False


def lacks_uvm() -> bool:
    """Whether /dev/nvidia-uvm is missing. CUDA needs it, and cannot make it from inside a container."""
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
