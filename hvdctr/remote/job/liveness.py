"""Agents watching each other: they hold idle connections to each other, which their kernels keep testing.

So a host that is only slow, however slow, is never taken for lost; and both sides of a cut learn of it.
"""

import contextlib
import math
import os
import socket
import threading
from typing import Any, Dict, List, Optional

from ..common import network
from ..common.errors import HvdctrError
from ..common.session import Session

_CONNECT_SECONDS = 5.0


def losses(session: Session) -> int:
    """A pipe that gets a line with the index of each peer that has fallen silent."""
    if "losses" not in session.state:
        session.state["losses"] = os.pipe()
    return int(session.state["losses"][0])


def _hold(session: Session, link: socket.socket, index: int, seconds: int, vital: bool) -> None:
    pause = math.ceil(seconds / 100)  # the kernel counts to 127
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPINTVL, pause), (socket.TCP_KEEPCNT, seconds // pause)):
        link.setsockopt(socket.IPPROTO_TCP, option, value)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, pause)
    try:
        with contextlib.suppress(ConnectionResetError):  # like a plain end, it comes from a host that is there
            link.recv(1)
    except OSError:
        if vital:
            session.lose_patience()
        os.write(session.state["losses"][1], b"%d %d\n" % (index, vital))


def receive_peers(session: Session, token: str, within: Optional[List[int]], seconds: int, vital: bool) -> int:
    """`vital`: the job ends with the loss of any peer. Returns the port."""
    losses(session)
    network.stop_serving(session)  # a narrow range of ports has none to spare

    def serve(peer: socket.socket) -> None:
        peer.settimeout(_CONNECT_SECONDS)
        with peer.makefile("rb") as stream:
            shown, _, index = stream.readline(100).strip().partition(b" ")
        if shown == token.encode() and index.isdigit():
            _hold(session, peer, int(index), seconds, vital)

    return network.serve(session, serve, within)


def join(session: Session, peers: List[Dict[str, Any]], token: str, index: int, seconds: int) -> None:
    losses(session)
    for peer in peers:
        try:
            link = network.connect(peer["address"], peer["port"], _CONNECT_SECONDS)
            link.sendall(f"{token} {index}\n".encode())
        except OSError as error:
            fact = f"it cannot reach {peer['label']}: {network.wording(error, _CONNECT_SECONDS)}"
            raise HvdctrError(fact, "open a range of ports between the hosts, and pass it as --port-range") from None
        threading.Thread(target=_hold, args=(session, link, peer["index"], seconds, True), daemon=True).start()
