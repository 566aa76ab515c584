"""The Python processes of a job on this worker, and access to their memory."""

import contextlib
import json
import os
import re
import select
import socket
import struct
import subprocess
import sys
import threading
from typing import Any, Dict, List, Optional

from ..common import proc, reaper
from . import layout
from .interpreter import Call, Interpreter, Layout

_PYTHON = re.compile(r"(platform-)?python[\d.]*[mdtu]*")
_LAYOUT_SECONDS = 20


class Unreadable(Exception):
    """Why a Python's stack cannot be had."""


class Pythons:
    def __init__(self, handover: socket.socket) -> None:
        """`handover` listens for hvdctr.workloads.handover."""
        self._layouts: Dict[str, Optional[Layout]] = {}  # by executable
        self._handed: Dict[str, int] = {}  # descriptors of memory, by process identity
        self._lock = threading.Lock()
        self._handover = handover
        handover.setblocking(False)

    def stacks(self, pid: int, all_threads: bool = False) -> List[List[Call]]:
        """The main thread's first. There are none for a process that is no Python, or has gone."""
        try:
            program = os.readlink(f"/proc/{pid}/exe")
            if not _PYTHON.fullmatch(os.path.basename(program)):
                return []
            found = self._layout(pid, program)
            base = proc.mapped_at(pid, found.module)
            if base is None:
                return []
            with contextlib.ExitStack() as opened:
                memory = self._open(pid)
                opened.callback(os.close, memory)
                return Interpreter(memory, found, base).stacks(all_threads)
        except (FileNotFoundError, ProcessLookupError):
            return []
        except PermissionError:
            raise Unreadable("the kernel hides its memory, and it has not loaded hvdctr's sitecustomize") from None
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise Unreadable(str(error)) from None

    def _layout(self, pid: int, program: str) -> Layout:
        with self._lock:
            if program not in self._layouts:
                self._layouts[program] = _find_layout(program, proc.environment(pid))
        found = self._layouts[program]
        if not found:
            raise Unreadable(f"hvdctr cannot read the stacks of {program}")
        return found

    def _open(self, pid: int) -> int:
        with self._lock:
            self._receive()
            handed = self._handed.get(reaper.identity(pid) or "")
            return os.open(f"/proc/{pid}/mem", os.O_RDONLY) if handed is None else os.dup(handed)

    def _receive(self) -> None:
        """Take what has been handed over since the last time. A process that runs a new program does so again."""
        while select.select([self._handover], [], [], 0)[0]:
            with self._handover.accept()[0] as link, contextlib.suppress(OSError, IndexError):
                pid = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
                link.settimeout(1)
                rights = link.recvmsg(1, socket.CMSG_LEN(4))[1][0][2]
                identity = reaper.identity(pid) or ""
                for old in [each for each in self._handed if each == identity or not reaper.live_pid(each)]:
                    os.close(self._handed.pop(old))
                self._handed[identity] = int.from_bytes(rights, sys.byteorder)


def _find_layout(program: str, environment: Dict[str, str]) -> Optional[Layout]:
    loader: Any = layout.__spec__.loader
    env = {name: value for name, value in environment.items() if name in ("LD_LIBRARY_PATH", "PYTHONHOME")}
    argv = [program, "-sSc", loader.get_source(layout.__name__)]
    quiet = subprocess.DEVNULL
    with contextlib.suppress(subprocess.CalledProcessError):
        said = subprocess.check_output(argv, env=env, cwd="/", stdin=quiet, stderr=quiet, timeout=_LAYOUT_SECONDS)
        return Layout(**json.loads(said.decode()))
    return None
