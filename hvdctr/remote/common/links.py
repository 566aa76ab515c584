"""Measuring the link between two agents, over TCP."""

import socket
import statistics
import time
from typing import NamedTuple

from . import network
from .errors import HvdctrError
from .session import Session

_PINGS = 50
_SILENCE_SECONDS = 5.0
_BLOCK = 1 << 20


class Speed(NamedTuple):
    round_trip_seconds: float
    bits_a_second: float


def answer(session: Session, token: str, within: network.PortRange) -> int:
    """Echo a peer's pings, take in all else, and tell it how much that was. Returns the port."""

    def serve(peer: socket.socket) -> None:
        peer.settimeout(_SILENCE_SECONDS)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if peer.recv(len(token)) != token.encode():
            return
        peer.sendall(b".")
        for _ in range(_PINGS):
            peer.sendall(peer.recv(1))
        buffer = bytearray(_BLOCK)
        peer.sendall(b"%d" % sum(iter(lambda: peer.recv_into(buffer), 0)))

    return network.serve(session, serve, within)


def measure(session: Session, peer: network.Endpoint, seconds: float) -> Speed:
    try:
        with network.connect(peer, _SILENCE_SECONDS) as link:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            trips = []
            for ping in [peer.token.encode()] + [b"."] * _PINGS:
                started = time.perf_counter()
                link.sendall(ping)
                link.recv(1)
                trips.append(time.perf_counter() - started)
            started, block = time.perf_counter(), bytes(_BLOCK)
            while time.perf_counter() < started + seconds:
                link.send(block)
            link.shutdown(socket.SHUT_WR)
            bits = 8 * int(link.recv(32) or 0)
            return Speed(statistics.median(trips), bits / (time.perf_counter() - started))
    except OSError as error:
        fact = f"it cannot send much to {peer.address}: {network.wording(error, _SILENCE_SECONDS)}"
        raise HvdctrError(fact, "compare the MTU of both interfaces with that of the switch between them") from None
