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
from functools import partial

from ..common import wire
from ..common.errors import HvdctrError
from ..common.facts import find_program
from . import CONTROL_PORT, GIVEN, OWN, PROGRAM, SSH_PORT
from .common import DRAIN, IMAGE_FIX, START_TENSORBOARD, Settings, local_ranks, require, start_tensorboard, watch_link


def _start_sshd() -> None:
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
    argv = [find_program("sshd") or "sshd", "-De", "-f", "/dev/null", *(f"-o{each}" for each in settings)]
    sshd = subprocess.Popen(argv, stderr=subprocess.PIPE, universal_newlines=True, errors="replace")
    assert sshd.stderr
    said = []
    for line in sshd.stderr:
        if "Server listening" in line:
            threading.Thread(target=shutil.copyfileobj, args=(sshd.stderr, sys.stderr), daemon=True).start()
            return
        said.append(line.strip())
    raise HvdctrError(f"its sshd did not start: {' '.join(said)}", IMAGE_FIX)


def _serve(link: socket.socket, settings: Settings, problem: object) -> None:
    """Tell the launcher whether this pod is ready, and then what happens to its ranks, until the launcher has gone."""
    watch_link(link, settings)
    send = partial(wire.send, link.fileno())
    ranks = local_ranks(settings, send)
    send(problem)
    while True:
        if ranks.forward([link.fileno()], 0.5):
            request = link.recv(1)
            if request == START_TENSORBOARD:
                start_tensorboard(settings.logdir)
            elif request == DRAIN:
                ranks.drain()
                send(None)
            else:
                return


def work(settings: Settings) -> None:
    problem, token = None, (GIVEN / "token").read_bytes()
    try:
        require(settings, ["sshd", "mpirun"])
        _start_sshd()
    except HvdctrError as error:  # the launcher reports it, so that all pods end
        problem = wire.Failure(error.fact, error.fix)
    deadline = time.monotonic() + settings.start_timeout
    with socket.socket() as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.bind(("", CONTROL_PORT))
        server.listen(16)
        while select.select([server], [], [], max(deadline - time.monotonic(), 0))[0]:
            with contextlib.suppress(OSError), server.accept()[0] as link:
                link.settimeout(5)
                if hmac.compare_digest(link.recv(len(token), socket.MSG_WAITALL), token):
                    with contextlib.suppress(OSError):
                        _serve(link, settings, problem)
                    return
    raise HvdctrError(f"the launcher has not come within {settings.start_timeout} s", "see why its pod does not run")
