"""This node's addresses, and real connections to the other nodes of a job."""

import ctypes
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Dict, List, Optional

from .errors import HvdctrError
from .session import Session

_IFF_UP = 0x1
_MOST_PROBES_AT_ONCE = 32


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


def interfaces() -> List[Dict[str, Any]]:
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
            found.append({"name": name, "address": f"{address}/{mask}", "speed": _speed(name)})
    libc.freeifaddrs(first)
    return found


def _speed(name: str) -> int:
    """Megabits a second, or 0 where the driver does not say."""
    try:
        with open(f"/sys/class/net/{name.partition(':')[0]}/speed") as stream:
            return max(int(stream.read()), 0)
    except (OSError, ValueError):
        return 0


def stack_identity() -> str:
    """The same for two agents only if they share one loopback interface."""
    with open("/proc/sys/kernel/random/boot_id") as stream:
        return stream.read().strip() + os.readlink("/proc/self/ns/net")


def reserve(session: Session, port: int) -> bool:
    """Keep all other agents on this machine, in any container, off a free port that a program is to take."""
    mark = socket.socket(socket.AF_UNIX)
    try:
        mark.bind(f"\0hvdctr-port-{port}")  # such names belong to the network stack, as ports do
        with socket.socket() as trial:
            trial.bind(("", port))
    except OSError:
        mark.close()
        return False
    session.cleanup.enter_context(mark)
    return True


def free_port(session: Session, within: Optional[List[int]]) -> int:
    """Reserve a port: the highest free one of a range, whose low end ranks take from, or else any."""
    for port in range(within[1], within[0] - 1, -1) if within else (_any_port() for _ in range(100)):
        if reserve(session, port):
            return port
    raise HvdctrError("no port is free" + (f" from {within[0]} to {within[1]}" if within else ""), "widen --port-range")


def _any_port() -> int:
    with socket.socket() as trial:
        trial.bind(("", 0))
        return int(trial.getsockname()[1])


def listen(session: Session, token: str, within: Optional[List[int]]) -> int:
    """Answer each connection to a temporary port with the token, so that a peer knows whom it reached."""
    server = session.cleanup.enter_context(socket.socket())
    server.bind(("", free_port(session, within) if within else 0))
    server.listen(128)

    def serve() -> None:
        while server.fileno() >= 0:
            try:
                with server.accept()[0] as peer:
                    peer.sendall(token.encode())
            except OSError:
                continue

    threading.Thread(target=serve, daemon=True).start()
    return int(server.getsockname()[1])


def probe(session: Session, peers: List[Dict[str, Any]], timeout: float) -> List[Optional[str]]:
    """For each peer, None if it answered with its token, or else what happened."""

    def one(peer: Dict[str, Any]) -> Optional[str]:
        try:
            with socket.create_connection((peer["address"], peer["port"]), timeout) as link:
                return None if link.recv(256) == peer["token"].encode() else "another machine answers there"
        except OSError as error:
            return (error.strerror or f"no answer within {timeout:g} s").lower()

    with ThreadPoolExecutor(_MOST_PROBES_AT_ONCE) as pool:
        return list(pool.map(one, peers))
