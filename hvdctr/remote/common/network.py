"""This node's addresses, and real connections to the other nodes of a job."""

import contextlib
import ctypes
import math
import os
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, List, NamedTuple, Optional, Tuple

from .errors import HvdctrError
from .session import Session

_IFF_UP = 0x1
_MOST_PROBES_AT_ONCE = 128


PortRange = Optional[Tuple[int, int]]  # None: any port


class Address(NamedTuple):
    interface: str
    address: str  # with its netmask
    speed: int  # megabits a second, or 0 where the driver does not say


class Addresses(NamedTuple):
    stack: str  # the same for two agents only if they share one loopback interface
    listed: List[Address]
    has_ipv6: bool = False  # an address that is valid beyond its own link


class Endpoint(NamedTuple):
    """Where another agent listens, and the token by which the two know each other."""

    address: str
    port: int
    token: str


class _Servers:
    def __init__(self) -> None:
        self.listening: List[socket.socket] = []


class _SocketAddress(ctypes.Structure):
    _fields_ = (("family", ctypes.c_ushort), ("port", ctypes.c_ushort), ("address", ctypes.c_ubyte * 4))


class _InterfaceAddress(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.POINTER(_SocketAddress)),
        ("netmask", ctypes.POINTER(_SocketAddress)),
    )


def _addresses() -> List[Address]:
    """Every IPv4 address of an interface that is up."""
    libc = ctypes.CDLL(None, use_errno=True)
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), "cannot list the network interfaces")
    found = []
    pointer = first.value
    while pointer:
        entry = _InterfaceAddress.from_address(pointer)
        pointer = entry.next
        if entry.address and entry.address.contents.family == socket.AF_INET and entry.flags & _IFF_UP:
            name = os.fsdecode(entry.name)
            address, mask = (socket.inet_ntoa(bytes(each.contents.address)) for each in (entry.address, entry.netmask))
            found.append(Address(name, f"{address}/{mask}", _speed(name)))
    libc.freeifaddrs(first)
    return found


def _speed(name: str) -> int:
    try:
        with open(f"/sys/class/net/{name.partition(':')[0]}/speed") as stream:
            return max(int(stream.read()), 0)
    except (OSError, ValueError):
        return 0


def _has_ipv6() -> bool:
    with contextlib.suppress(OSError), open("/proc/net/if_inet6") as stream:
        return any(line.split()[3] == "00" for line in stream)
    return False


def survey(session: Session) -> Addresses:
    return addresses()


def addresses() -> Addresses:
    with open("/proc/sys/kernel/random/boot_id") as stream:
        return Addresses(stream.read().strip() + os.readlink("/proc/self/ns/net"), _addresses(), _has_ipv6())


def _mark(port: int) -> Optional[socket.socket]:
    """Claim a free port among all agents on this machine, in any container, while the result is open."""
    mark = socket.socket(socket.AF_UNIX)
    try:
        mark.bind(f"\0hvdctr-port-{port}")  # such names belong to the network stack, as ports do
        with socket.socket() as trial:
            trial.bind(("", port))
    except OSError:
        mark.close()
        return None
    return mark


def _marked_port(within: PortRange) -> Tuple[int, socket.socket]:
    """Claim any free port, or the highest free one of a range: ranks take theirs from the low end."""
    for port in range(within[1], within[0] - 1, -1) if within else (_any_port() for _ in range(100)):
        mark = _mark(port)
        if mark:
            return port, mark
    raise HvdctrError("no port is free" + (f" from {within[0]} to {within[1]}" if within else ""), "widen --port-range")


def reserve(session: Session, port: int) -> bool:
    """Keep a port, if it is free, for a program that is to take it."""
    mark = _mark(port)
    return bool(mark and session.cleanup.enter_context(mark))


def free_port(session: Session, within: PortRange) -> int:
    port, mark = _marked_port(within)
    session.cleanup.enter_context(mark)
    return port


def _any_port() -> int:
    with socket.socket() as trial:
        trial.bind(("", 0))
        return int(trial.getsockname()[1])


def serve(session: Session, handle: Callable[[socket.socket], None], within: PortRange) -> int:
    """Listen on a temporary port until `stop_serving`. Each connection is handled in a thread of its own."""
    port, mark = _marked_port(within)
    server = socket.socket()
    with mark:
        server.bind(("", port))
        server.listen(socket.SOMAXCONN)
    session.kept(_Servers).listening.append(server)  # only now: one that never listened cannot be shut down

    def one(peer: socket.socket) -> None:
        with peer, contextlib.suppress(OSError):
            handle(peer)

    def accept() -> None:
        while server.fileno() >= 0:
            with contextlib.suppress(OSError):
                threading.Thread(target=one, args=(server.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return port


def stop_serving(session: Session) -> None:
    servers = session.kept(_Servers).listening
    while servers:
        server = servers.pop()
        server.shutdown(socket.SHUT_RDWR)
        server.close()


def listen(session: Session, token: str, within: PortRange) -> int:
    """Answer each connection to a temporary port with the token, so that a peer knows whom it reached."""
    return serve(session, lambda peer: peer.sendall(token.encode()), within)


def connect(peer: Endpoint, timeout: float) -> socket.socket:
    """A connection that fails if its peer vanishes, and whose end leaves the peer's port free at once."""
    link = socket.create_connection((peer.address, peer.port), timeout)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    keep_alive(link, 30)
    return link


def keep_alive(link: socket.socket, seconds: int) -> None:
    """Have the kernel test an idle connection, and fail it once the peer has been silent for this long."""
    pause = math.ceil(seconds / 100)  # the kernel counts to 127
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, pause)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, seconds // pause)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, pause)


def wording(error: OSError, timeout: float) -> str:
    return (error.strerror or f"no answer within {timeout:g} s").lower()


def probe(session: Session, peers: List[Endpoint], timeout: float) -> List[Optional[str]]:
    """For each peer, None if it answered (with its token, if it has one), or else what happened."""

    def one(peer: Endpoint) -> Optional[str]:
        try:
            with connect(peer, timeout) as link:
                known = not peer.token or link.recv(256) == peer.token.encode()
                return None if known else "another machine answers there"
        except OSError as error:
            return wording(error, timeout)

    with ThreadPoolExecutor(_MOST_PROBES_AT_ONCE) as pool:
        return list(pool.map(one, peers))
