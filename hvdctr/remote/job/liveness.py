"""Agents watching each other, over idle connections that their kernels keep testing.

So a host that is only slow, however slow, is never taken for lost; and both sides of a cut learn of it. The only
byte that travels says that a host's ranks have ended.
"""

import contextlib
import socket
import threading
from typing import Dict, List, NamedTuple, Set

from ..common import network
from ..common.errors import HvdctrError
from ..common.session import Mailbox, Session

_CONNECT_SECONDS = 5.0


class Peer(NamedTuple):
    position: int  # among the job's hosts
    label: str
    endpoint: network.Endpoint


class Lost(NamedTuple):
    position: int
    vital: bool = True  # the job cannot go on without that peer


class Losses(Mailbox[Lost]):
    """The peers that have fallen silent."""

    def __init__(self) -> None:
        super().__init__()
        self.links: Dict[Lost, socket.socket] = {}
        self.finished: Set[int] = set()  # the positions of the peers whose ranks have ended, or that have gone
        self.gone: Set[int] = set()

    def awaited(self, position: int) -> bool:
        """Whether a host whose ranks have ended must wait, since mpirun kills all ranks once one daemon has gone.

        The primary waits for all, and the others wait for it.
        """
        return any(each.position not in self.finished for each in list(self.links) if 0 in (position, each.position))

    def say_finished(self) -> None:
        for link in list(self.links.values()):
            with contextlib.suppress(OSError):
                link.send(b".", socket.MSG_DONTWAIT)

    def with_imminent(self, lost: Lost) -> List[Lost]:
        """The links of one cut fail up to a second apart, and a job that ends at the first would blame that alone."""
        return [lost, *(each for each, link in list(self.links.items()) if each != lost and _is_failing(link))]


def _is_failing(link: socket.socket) -> bool:
    """Whether at least half of the probes that a link is allowed have gone unanswered."""
    with contextlib.suppress(OSError):  # it has been closed
        unanswered = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)[3]  # tcpi_probes
        return unanswered >= max(2, link.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) // 2)
    return False


def _hold(session: Session, losses: Losses, link: socket.socket, seconds: int, if_lost: Lost) -> None:
    link.settimeout(None)
    network.keep_alive(link, seconds)
    losses.links[if_lost] = link
    try:
        with contextlib.suppress(ConnectionResetError):  # like a plain end, it comes from a host that is there
            while link.recv(1):
                losses.finished.add(if_lost.position)
    except OSError:
        if if_lost.vital:
            session.lose_patience()
        losses.gone.add(if_lost.position)
        losses.put(if_lost)
    losses.gone.add(if_lost.position)
    losses.finished.add(if_lost.position)


def receive_peers(session: Session, token: str, within: network.PortRange, seconds: int, vital: bool) -> int:
    """Watch each peer that connects to the returned port. `vital`: the job ends with the loss of any."""
    losses = session.kept(Losses)
    network.stop_serving(session)  # a narrow range of ports has none to spare

    def serve(peer: socket.socket) -> None:
        peer.settimeout(_CONNECT_SECONDS)
        with peer.makefile("rb") as stream:
            shown, _, position = stream.readline(100).strip().partition(b" ")
        if shown == token.encode() and position.isdigit():
            _hold(session, losses, peer, seconds, Lost(int(position), vital))

    return network.serve(session, serve, within)


def join(session: Session, peers: List[Peer], position: int, seconds: int) -> None:
    """Connect to these peers, and watch them."""
    for peer in peers:
        try:
            link = network.connect(peer.endpoint, _CONNECT_SECONDS)
            link.sendall(f"{peer.endpoint.token} {position}\n".encode())
        except OSError as error:
            fact = f"it cannot reach {peer.label}: {network.wording(error, _CONNECT_SECONDS)}"
            raise HvdctrError(fact, "open a range of ports between the hosts, and pass it as --port-range") from None
        arguments = session, session.kept(Losses), link, seconds, Lost(peer.position)
        threading.Thread(target=_hold, args=arguments, daemon=True).start()
