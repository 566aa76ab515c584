"""What /proc says of a process. One that has gone has no variables, files or counts."""

import contextlib
import glob
import os
import re
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional

_TICKS = os.sysconf("SC_CLK_TCK")
_STATES = {b"R": "running", b"T": "stopped", b"t": "stopped", b"D": "blocked", b"Z": "ended"}


class Status(NamedTuple):
    name: str = ""
    state: str = "ended"
    parent: int = 0
    faults: int = 0
    cpu_seconds: float = 0
    started: float = 0  # in seconds after the boot
    memory_bytes: int = 0


def read(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""


def status(pid: int, thread: Optional[int] = None) -> Status:
    head, _, rest = read(pid, f"task/{thread}/stat" if thread else "stat").rpartition(b")")
    fields = rest.split()
    if not fields:
        return Status()
    return Status(
        name=os.fsdecode(head.partition(b"(")[2]),
        state=_STATES.get(fields[0], "sleeping"),
        parent=int(fields[1]),
        faults=int(fields[7]) + int(fields[9]),
        cpu_seconds=(int(fields[11]) + int(fields[12])) / _TICKS,
        started=int(fields[19]) / _TICKS,
        memory_bytes=int(fields[21]) * os.sysconf("SC_PAGE_SIZE"),
    )


def threads(pid: int) -> List[int]:
    with contextlib.suppress(OSError):
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    return []


def counts(pid: int, name: str) -> Dict[str, int]:
    """The numbers of a file with lines such as `rchar: 12`."""
    return {key.decode(): int(value) for key, value in re.findall(rb"(?m)^(\w+):\s+(\d+)", read(pid, name))}


def program(pid: int) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/exe")
    return ""


def catches(pid: int, number: int) -> bool:
    """Whether a process has a handler for this signal."""
    return any(int(mask, 16) >> number - 1 & 1 for mask in re.findall(rb"SigCgt:\s*(\w+)", read(pid, "status")))


def environment(pid: int) -> Dict[str, str]:
    """As the process was started with."""
    pairs = (each.partition("=") for each in os.fsdecode(read(pid, "environ")).split("\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def open_files(pid: int) -> List[str]:
    found = []
    for link in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError):
            found.append(os.readlink(link))
    return found


def has_opened_a_gpu(pid: int) -> bool:
    return any(re.fullmatch(r"/dev/(nvidia\d+|dxg)", each) for each in open_files(pid))  # the second is WSL's


def maps(pid: int, pattern: bytes) -> bool:
    """Whether a process has mapped a file whose path matches."""
    return bool(re.search(pattern, read(pid, "maps")))


def mapped_at(pid: int, path: str) -> Optional[int]:
    """Where a file's first mapping starts."""
    listed = read(pid, "maps")
    end = listed.find(b" " + os.fsencode(path) + b"\n")
    return None if end < 0 else int(listed[listed.rfind(b"\n", 0, end) + 1 : end].partition(b"-")[0], 16)


def memory_kills() -> int:
    """How often the kernel has killed for memory: in our cgroup, or on the whole machine if that cannot be read."""
    groups, counters = os.fsdecode(read(os.getpid(), "cgroup")), []
    for path in re.findall(r"(?m)^\d+:memory:(.*)", groups):  # version 1, of which Docker mounts only our part
        counters += [f"/sys/fs/cgroup/memory{each}/memory.oom_control" for each in (path, "")]
    counters += [f"/sys/fs/cgroup{path}/memory.events" for path in re.findall(r"(?m)^0::(.*)", groups)]
    for counter in (*counters, "/proc/vmstat"):
        with contextlib.suppress(OSError):
            found = re.search(r"(?m)^oom_kill (\d+)", Path(counter).read_text())
            if found:
                return int(found[1])
    return 0
