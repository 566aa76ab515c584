"""`hvdctr tensorboard`, for a job on ssh hosts or Slurm."""

import contextlib
import os
import socket
import sys
import time
import urllib.parse

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.jobs.records import Record

_START_SECONDS = 60


def reach(record: Record, logdir: str | None, port: int) -> None:
    if not record.hosts:
        raise HvdctrError(f"{record.name} has not started", f"`hvdctr get {record.name}` tells why")
    if not record.tensorboard or logdir:
        _start_another(record, logdir or record.logdir or ".")
    elif _answers(record.tensorboard):
        print(record.tensorboard)
    else:
        _tunnel(record, urllib.parse.urlsplit(record.tensorboard), port)


def _answers(url: str) -> bool:
    """Whether we can connect. A refusal is waited out: the host is reached, and TensorBoard is starting."""
    parts, deadline = urllib.parse.urlsplit(url), time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        try:
            socket.create_connection((parts.hostname, parts.port or 80), 3).close()
        except ConnectionRefusedError:
            time.sleep(0.3)
        except OSError:
            break
        else:
            return True
    return False


def _tunnel(record: Record, url: urllib.parse.SplitResult, port: int) -> None:
    with socket.create_server(("127.0.0.1", port)) as trial:
        port = trial.getsockname()[1]
    host = record.hosts[0]["host"]
    config = [word.partition("=")[2] for word in record.details["again"] if word.startswith("--ssh-config=")]
    report.note(f"{url.netloc} cannot be reached from here, so ssh to {host} carries it; Ctrl-C ends that")
    print(f"http://127.0.0.1:{port}{url.path}", flush=True)
    with contextlib.suppress(OSError):
        os.chdir(record.workdir or ".")
    forward = f"-L127.0.0.1:{port}:127.0.0.1:{url.port}"
    os.execvp(
        "ssh", ["ssh", "-N", "-oExitOnForwardFailure=yes", forward, *(f"-F{each}" for each in config), "--", host]
    )


def _start_another(record: Record, logdir: str) -> None:
    """Start a TensorBoard beside a job that only sleeps, with the same image and files as this one."""
    host = "localhost" if record.details["files_are_here"] else record.hosts[0]["host"]
    os.chdir(record.workdir or ".")
    line = [*record.details["again"], *(["--gpus=0"] if record.image else []), f"--hosts={host}:1", "--skip-check=all"]
    report.note(f"starting a TensorBoard on {host}; Ctrl-C ends it")
    argv = [sys.executable, "-m", "hvdctr", "launch", *line, "--tensorboard", f"--logdir={logdir}", "sleep", "infinity"]
    os.execve(argv[0], argv, os.environ | {"PWD": record.workdir or os.getcwd()})
