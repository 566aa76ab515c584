"""A command that `hvdctr exec` or `hvdctr shell` runs beside a rank, with that rank's variables and folder."""

import contextlib
import fcntl
import os
import queue
import re
import select
import shutil
import struct
import subprocess
import termios
import threading
from pathlib import Path
from typing import Any, Callable, Dict, List

from ..common import proc, wire
from ..common.reaping import reaper_command
from .messages import PIECE, WINDOW, Ended, Enter, Input, Left, Output, Resize, Taken

Send = Callable[[Any, bytes], None]
# With these, MPI or Horovod would join the running job in the rank's place, and end it.
_FOR_THE_RANK_ALONE = re.compile(r"PMIX_\w+|OMPI_MCA_(ess|orte|pmix|prte)(_\w+)?|PRTE_\w+|HOROVOD_GLOO_RENDEZVOUS_\w+")
_OF_A_RANK = re.compile(r"((LOCAL|ROLE|GROUP)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")


class Command:
    def __init__(self, asked: Enter, shell: int, pid: int, folder: Path, name: str, send: Send) -> None:
        """`pid` is the rank's first process, and `shell` its parent."""
        self._send = send
        self._input: "queue.Queue[bytes]" = queue.Queue()
        self._window, self._abandoned = threading.Semaphore(WINDOW), False
        variables = {**proc.environment(shell), **proc.environment(pid)}  # a process that renames itself spoils its own
        hidden = _FOR_THE_RANK_ALONE if asked.as_rank else _OF_A_RANK
        env = {key: value for key, value in variables.items() if not hidden.fullmatch(key)}
        env.update({"TERM": asked.term} if asked.terminal and asked.term else {})
        env.setdefault("HISTFILE", f"{env.get('HOME', '')}/.cache/shell_history")  # in ~ it would pass for a result
        argv = list(asked.argv) or [shutil.which("bash", path=env.get("PATH")) or "/bin/sh"]
        lifeline = folder / "lifeline"
        settings: Dict[str, Any] = {"lifeline": str(lifeline)} if lifeline.exists() else {}
        settings.update(argv=argv, env=env, cwd=f"/proc/{pid}/cwd", terminal=bool(asked.terminal))
        theirs = self._open_terminal(asked.terminal) if asked.terminal else self._open_pipes()
        try:
            command = reaper_command(folder, name, **settings)
            self._process = subprocess.Popen(
                command, stdin=theirs[0], stdout=theirs[1], stderr=theirs[2], start_new_session=True
            )
        finally:
            for fd in set(theirs):
                os.close(fd)
        for work in (self._feed, self._follow):
            threading.Thread(target=work, daemon=True).start()

    def _open_terminal(self, size: Resize) -> List[int]:
        ours, theirs = os.openpty()
        self._stdin, self._outputs = os.dup(ours), {ours: 1}
        self._resize(size)
        return [theirs] * 3

    def _open_pipes(self) -> List[int]:
        (stdin, self._stdin), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
        self._outputs = {out: 1, err: 2}
        return [stdin, stdout, stderr]

    def _resize(self, size: Resize) -> None:
        for fd in list(self._outputs):
            with contextlib.suppress(OSError):
                fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def take(self, message: Any, data: bytes) -> None:
        if isinstance(message, Input):
            self._input.put(data)
        elif isinstance(message, Taken):
            self._window.release()
        elif isinstance(message, Resize):
            self._resize(message)
        elif isinstance(message, Left):
            self._abandoned = True
            self._window.release()
            self._process.terminate()

    def _feed(self) -> None:
        for data in iter(self._input.get, b""):
            with contextlib.suppress(OSError):  # it reads no more
                wire.write_all(self._stdin, data)
                self._send(Taken(), b"")
        os.close(self._stdin)

    def _follow(self) -> None:
        poller = select.poll()
        for fd in self._outputs:
            poller.register(fd, select.POLLIN)
        while self._outputs:
            for fd, _ in poller.poll():
                data = b""
                with contextlib.suppress(OSError):  # as which a terminal tells of its end
                    data = os.read(fd, PIECE)
                if not data:
                    poller.unregister(fd)
                    del self._outputs[fd]
                    os.close(fd)
                elif not self._abandoned:
                    self._window.acquire()
                    self._send(Output(self._outputs[fd]), data)
        status = self._process.wait()
        self._input.put(b"")
        self._send(Ended(status if status >= 0 else 128 - status), b"")
