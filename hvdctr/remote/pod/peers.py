"""The launcher's links to the workers' pods."""

import contextlib
import select
import socket
import time
from typing import Dict, List, NamedTuple, Optional, Union

from .. import messages
from ..common import wire
from ..common.errors import HvdctrError
from ..job.container import ContainerFacts
from . import CONTROL_PORT, GIVEN
from .common import Request, Settings, watch_link

_ANSWER_SECONDS = 30


class Peer(NamedTuple):
    pod: str
    link: socket.socket
    found: Union[ContainerFacts, wire.Failure]

    def ask(self, request: Request) -> None:
        with contextlib.suppress(OSError):  # receiving will tell
            wire.send(self.link.fileno(), request)


def _try(name: str, settings: Settings) -> Optional[Peer]:
    with contextlib.suppress(OSError):
        link = socket.create_connection((name, CONTROL_PORT), 5)
        watch_link(link, settings)
        link.sendall((GIVEN / "token").read_bytes())
        answer = select.select([link], [], [], _ANSWER_SECONDS)[0] and wire.receive(link.fileno())
        if answer:
            return Peer(name.partition(".")[0], link, answer[0])
        link.close()
    return None


def connect(names: List[str], settings: Settings) -> List[Peer]:
    """Wait until all are up at once. A pod that is evicted meanwhile comes again under its name."""
    peers: Dict[str, Peer] = {}
    started, told = time.monotonic(), False
    while True:
        for name in names:
            if name in peers and select.select([peers[name].link], [], [], 0)[0]:  # it has nothing to say but its end
                peers.pop(name).link.close()
            peer = peers.get(name) or _try(name, settings)
            if peer:
                peers[name] = peer
        missing = [name.partition(".")[0] for name in names if name not in peers]
        if not missing:
            return [peers[name] for name in names]
        if time.monotonic() > started + settings.start_timeout:
            fix = "see why it does not run with `hvdctr get`, and that no NetworkPolicy parts the pods"
            for each in peers.values():
                each.ask(Request("end"))
            raise HvdctrError(f"it has not answered within {settings.start_timeout} s", fix, missing[0])
        if not told and time.monotonic() > started + 15:
            messages.note(f"waiting for {missing[0]}")
            told = True
        time.sleep(0.3)
