"""A worker's pod: it waits for the launcher, starts Open MPI's daemon or its ranks, and reports on those."""

import contextlib
import hmac
import math
import os
import select
import socket
import subprocess
import time
from typing import Any, List, Optional

from ..common import wire
from ..common.errors import HvdctrError
from ..inspection.messages import Routed
from . import CONTROL_PORT, GIVEN, OWN, starts
from .common import (
    Request,
    Settings,
    local_ranks,
    look_around,
    prepare_ranks,
    read_json,
    start_tensorboard,
    watch_link,
)
from .ending import Leaving, Sigterm, Stopped

_LINGER_SECONDS = 5


class _Worker:
    def __init__(self, settings: Settings, command: List[str], sigterm: Sigterm) -> None:
        self._sigterm, self._leave_at = sigterm, math.inf
        self._is_stopping = False
        self._settings, self._found = settings, look_around(settings, command)
        self._command = command
        self._ranks = local_ranks(settings, self._send)
        said, self._daemons_output = os.pipe()
        self._ranks.add_stream(said, "stderr")
        self._daemon: Optional[subprocess.Popen[bytes]] = None
        self._starter: Optional[subprocess.Popen[bytes]] = None  # of its ranks, without mpirun
        self._has_begun = False

    def _send(self, message: Any, data: bytes = b"") -> None:
        if self._is_heard:
            wire.send(self._link.fileno(), message, data)

    def serve(self, link: socket.socket) -> bool:
        """Returns whether the job is over. If not, the launcher went before the start, and another may come."""
        self._link, self._is_heard = link, True
        with contextlib.suppress(OSError):
            watch_link(link, self._settings)
            self._send(self._found)
            while True:
                if self._ranks.forward([link.fileno()], 0.02 if self._is_stopping else 0.2):
                    frame = wire.receive(link.fileno())
                    if not frame:
                        break
                    if isinstance(frame[0], Routed):
                        self._ranks.inspector.take(*frame)
                    elif frame[0].what == "end":
                        return True
                    else:
                        self._obey(frame[0])
                self._mind_the_daemon()
                self._mind_the_starter()
                self._mind_the_end()
        self._give_grace()
        if self._has_begun:
            time.sleep(_LINGER_SECONDS)  # our failure ends the Job, which would delete a launcher that is not yet over
            raise HvdctrError("the launcher's pod was lost", "see with `hvdctr get` what has become of it")
        return False

    def _mind_the_end(self) -> None:
        """A pod that is told to end stays until the launcher has stopped all ranks, since MPI needs its daemon."""
        if self._sigterm.has_come and self._leave_at == math.inf:
            self._leave_at = time.monotonic() + self._settings.grace + _LINGER_SECONDS
            self._stop()
            self._send(Leaving())
        if self._is_stopping and self._ranks.have_stopped():
            self._is_stopping = False
            self._send(Stopped())
        if time.monotonic() > self._leave_at:
            self._sigterm.defer(False)

    def _stop(self) -> None:
        self._is_stopping = True
        self._ranks.stop(self._settings.grace)

    def _give_grace(self) -> None:
        """Without the launcher, and so without anyone to show their output to."""
        self._is_heard = False
        grace = self._ranks.stop(self._settings.grace)
        while not self._ranks.have_stopped():
            self._ranks.forward([], grace.pause)
        self._ranks.release()
        self._is_stopping = False
        self._sigterm.defer(False)

    def _obey(self, request: Request) -> None:
        if request.what == "tensorboard":
            start_tensorboard(self._settings.logdir)
        elif request.what == "drain":
            self._ranks.drain()
            self._send(None)
        elif request.what == "prepare":
            self._sigterm.defer(True)
            prepare_ranks(self._ranks, self._settings, self._command, request.setup, request.attempt)
        elif request.what == "stop":
            self._stop()
        elif request.what == "release":
            self._ranks.release()
            self._is_stopping = False
            if self._starter:
                self._starter.terminate()
        elif request.start:
            self._has_begun, self._starter = True, starts.begin(request.start, self._daemons_output)
        else:
            self._has_begun, output = True, self._daemons_output
            argv, env = ["/bin/sh", "-c", request.line], read_json(OWN / "environment.json")
            self._daemon = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def _mind_the_starter(self) -> None:
        ended = starts.ended(self._starter)
        if ended:
            self._ranks.drain()
            self._send(ended)
            self._starter = None

    def _mind_the_daemon(self) -> None:
        """mpirun would wait for ever for one that has not started. One that ends with a job is not told of."""
        if self._daemon and self._daemon.poll() in (126, 127):
            self._ranks.drain()
            self._send(wire.Failure("Open MPI's daemon cannot be started", "see its words above"))
            self._daemon = None


def work(settings: Settings, command: List[str], sigterm: Sigterm) -> None:
    worker, token = _Worker(settings, command, sigterm), (GIVEN / "token").read_bytes()
    deadline = time.monotonic() + settings.start_timeout
    with socket.socket() as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.bind(("", CONTROL_PORT))
        server.listen(16)
        while select.select([server], [], [], max(deadline - time.monotonic(), 0))[0]:
            with contextlib.suppress(OSError), server.accept()[0] as link:
                link.settimeout(5)
                if hmac.compare_digest(link.recv(len(token), socket.MSG_WAITALL), token) and worker.serve(link):
                    return
    raise HvdctrError(f"the launcher has not come within {settings.start_timeout} s", "see why its pod does not run")
