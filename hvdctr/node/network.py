"""This node's addresses, and real connections to the other nodes of a job."""

import ctypes
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Dict, List, Optional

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


def listen(session: Session, token: str) -> int:
    """Answer each connection to a temporary port with the token, so that a peer knows whom it reached."""
    server = session.cleanup.enter_context(socket.socket())
    server.bind(("", 0))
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
