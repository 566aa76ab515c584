"""One rank: the user's command, with its output tagged and its failure named."""

import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
import time
from typing import List, NoReturn

from . import OWN, WORKLOADS
from .common import given, saved, say


def _pass_tagged(rank: "subprocess.Popen[bytes]", tag: bytes) -> bytes:
    """Until it exits, though a child of its may hold the pipe. Returns its last words.

    Each state of a progress bar becomes a line, since a pod's log keeps nothing else.
    """
    assert rank.stdout
    fd, held, words, deadline = rank.stdout.fileno(), b"", b"", float("inf")
    while True:
        if rank.poll() is not None:
            deadline = min(deadline, time.monotonic() + 1)
        readable = bool(select.select([fd], [], [], 0.5)[0])
        data = os.read(fd, 1 << 16) if readable else b""
        over = (readable and not data) or (time.monotonic() > deadline and len(data) < 1 << 16)
        words, lines = (words + data)[-(1 << 15) :], (held + data).splitlines(True)
        unfinished = lines and data and not over and not lines[-1].endswith(b"\n") and len(lines[-1]) < 1 << 16
        held = lines.pop() if unfinished else b""
        sys.stdout.buffer.write(b"".join(tag + line.rstrip(b"\r\n") + b"\n" for line in lines))
        sys.stdout.buffer.flush()
        if over:
            return words


def _announce() -> None:
    """With an empty note, since the user's options may send mpirun's output anywhere."""
    with (OWN / "notes").open("wb") as notes:
        fcntl.flock(notes, fcntl.LOCK_EX)
        notes.write(b"\n")


def run() -> NoReturn:
    """mpirun's own --tag-output drops lines when many come at once."""
    _announce()
    pod, number = saved(), os.environ["OMPI_COMM_WORLD_RANK"]
    env = {**given("settings")["defaults"], **os.environ, "PYTHONUNBUFFERED": "1", **given("env")}
    if WORKLOADS.exists():
        env["PYTHONPATH"] = ":".join(filter(None, [str(WORKLOADS), env.get("PYTHONPATH")]))
        env["HVDCTR_NOTES"] = str(OWN / "notes")
    tag, name = f"[{number}] ".encode(), f"{socket.gethostname()}: rank {number}"
    try:
        rank = subprocess.Popen(
            pod["command"], env=env, cwd=pod["folder"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        say(f"failed: {name} cannot run {pod['command'][0]!r}: {error.strerror}")
        sys.exit(127)
    told: List[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: told.append(number))
    words = _pass_tagged(rank, tag)
    status, followed = rank.wait(), b"Horovod has been shut down" in words
    last = b"".join(words.strip().splitlines()[-1:])
    if status and followed:
        time.sleep(5)  # or mpirun would kill the rank that went first, before it had said so
    elif status and not told:
        how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        say(f"failed: {name} {how}" + (f": {last.decode(errors='replace')[:200]}" if last else ""))
    sys.exit(status if status >= 0 else 128 - status)
