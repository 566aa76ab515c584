"""The launcher's links to the workers' pods."""

import contextlib
import select
import socket
import time
from typing import List, NamedTuple, Optional, Sequence, Union

from .. import messages
from ..common import wire
from ..common.errors import HvdctrError
from ..job.container import ContainerFacts
from . import CONTROL_PORT, GIVEN
from .common import Request, Settings, watch_link
from .ending import Leaving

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


def _has_ended(peer: Peer) -> bool:
    """Nothing else that it says while it has no ranks matters."""
    with contextlib.suppress(OSError):
        while select.select([peer.link], [], [], 0)[0]:
            frame = wire.receive(peer.link.fileno())
            if not frame or isinstance(frame[0], Leaving):
                return True
        return False
    return True


def connect(names: List[str], settings: Settings, known: Sequence[Peer] = ()) -> List[Peer]:
    """Wait until all are up at once. A pod that is evicted meanwhile comes again under its name."""
    by_pod = {each.pod: each for each in known}
    peers = {name: by_pod[name.partition(".")[0]] for name in names if name.partition(".")[0] in by_pod}
    started, told = time.monotonic(), False
    while True:
        for name in names:
            if name in peers and _has_ended(peers[name]):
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
