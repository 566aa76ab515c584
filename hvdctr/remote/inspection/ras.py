"""NCCL's own report on a job, which its RAS subsystem offers from 2.24 on."""

import contextlib
import os
import socket
import struct
import time
from pathlib import Path
from typing import Dict, Sequence

from ..common import proc

_PORT = "28028"
_SECONDS, _MOST_BYTES = 4, 1 << 15
_SHARED = (
    "another job on this host shares NCCL's status port: give each its own, as in -x NCCL_RAS_ADDR=localhost:28029"
)


def status(pids: Sequence[int]) -> str:
    """Empty unless one of these processes listens for such questions. Nobody else's is asked."""
    named = (proc.environment(pid).get("NCCL_RAS_ADDR") for pid in pids)
    port = next(filter(None, named), _PORT).rpartition(":")[2]
    listeners = _listeners(int(port)) if port.isdigit() else {}
    ours = listeners.keys() & {file for pid in pids for file in proc.open_files(pid)} if listeners else set()
    if not ours:
        return ""
    if len(ours) < len(listeners):  # the kernel would pass the question to any of them
        return _SHARED
    said, deadline = b"", time.monotonic() + _SECONDS
    with contextlib.suppress(OSError), socket.create_connection((listeners[ours.pop()], int(port)), _SECONDS) as link:
        link.sendall(b"TIMEOUT 1\nVERBOSE STATUS\n")
        for piece in iter(lambda: link.recv(_MOST_BYTES), b""):
            said += piece
            if len(said) > _MOST_BYTES:
                break
            link.settimeout(max(deadline - time.monotonic(), 0.01))
    return os.fsdecode(said[3:] if said.startswith(b"OK\n") else said).strip() or "it has not answered"


def _listeners(port: int) -> Dict[str, str]:
    """The address of each socket that listens on this port, by its name among a process's files."""
    found = {}
    for name, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path("/proc/net", name).read_text().splitlines()[1:]):
                address, _, its_port = row[1].partition(":")
                if row[3] == "0A" and int(its_port, 16) == port:
                    words = (struct.pack("I", int(address[at : at + 8], 16)) for at in range(0, len(address), 8))
                    found[f"socket:[{row[9]}]"] = socket.inet_ntop(family, b"".join(words))
    return found
