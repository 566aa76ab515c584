"""A worker's pod: sshd, and its link to the launcher."""

import contextlib
import hmac
import os
import select
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from typing import Any, Dict

from . import CONTROL_PORT, GIVEN, OWN, PROGRAM, SSH_PORT
from .common import IMAGE_FIX, SYSTEM_PATH, fail, kept_alive, obstacle, open_notes, start_board


def _start_sshd() -> str:
    """Returns what is wrong, if anything is."""
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    settings = [
        f"Port={SSH_PORT}",
        f"HostKey={OWN}/host_key",
        f"AuthorizedKeysFile={GIVEN}/authorized_keys",
        f"ForceCommand={shlex.quote(sys.executable)} {PROGRAM} login",
        "AuthenticationMethods=publickey",
        "DisableForwarding=yes",
        "PermitRootLogin=prohibit-password",
        "PidFile=none",
        "StrictModes=no",
        "UsePAM=no",
    ]
    program = shutil.which("sshd", path=f"{os.environ.get('PATH')}:{SYSTEM_PATH}") or "sshd"
    argv = [program, "-De", "-f", "/dev/null", *(f"-o{each}" for each in settings)]
    sshd = subprocess.Popen(argv, stderr=subprocess.PIPE, universal_newlines=True, errors="replace")
    assert sshd.stderr
    said = []
    for line in sshd.stderr:
        if "Server listening" in line:
            threading.Thread(target=shutil.copyfileobj, args=(sshd.stderr, sys.stderr), daemon=True).start()
            return ""
        said.append(line.strip())
    return f"its sshd did not start: {' '.join(said)}\t{IMAGE_FIX}"


def _serve(launcher: socket.socket, notes: int, logdir: str) -> None:
    """Until the launcher has finished, and every note has gone to it."""
    while True:
        if notes in select.select([notes, launcher.fileno()], [], [])[0]:
            launcher.sendall(os.read(notes, 1 << 16))
        elif launcher.recv(1):  # it asks for TensorBoard
            start_board(logdir)
        else:
            return


def work(settings: Dict[str, Any]) -> None:
    problem, token = obstacle(settings, ["sshd", "mpirun"]) or _start_sshd(), (GIVEN / "token").read_bytes()
    deadline, notes = time.monotonic() + settings["start_timeout"], open_notes()
    with socket.socket() as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.bind(("", CONTROL_PORT))
        server.listen(16)
        while select.select([server], [], [], max(deadline - time.monotonic(), 0))[0]:
            with contextlib.suppress(OSError), server.accept()[0] as link:
                link.settimeout(5)
                if hmac.compare_digest(link.recv(len(token), socket.MSG_WAITALL), token):
                    link.sendall(f"{problem}\n".encode())
                    with contextlib.suppress(OSError):
                        _serve(kept_alive(link, settings["host_timeout"]), notes, settings["logdir"])
                    return
    fail(f"the launcher has not come within {settings['start_timeout']} s", "see why its pod does not run")
