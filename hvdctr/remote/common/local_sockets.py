"""Unix sockets in private folders, at paths of any length. A socket's address holds only 107 bytes."""

import contextlib
import os
import socket
from pathlib import Path
from typing import Iterator, Tuple


def listen(path: Path) -> socket.socket:
    with _socket_for(path) as (server, address):
        server.bind(address)
        server.listen(4096)
    return server


def connect(path: Path) -> socket.socket:
    with _socket_for(path) as (link, address):
        link.connect(address)
    return link


@contextlib.contextmanager
def _socket_for(path: Path) -> Iterator[Tuple[socket.socket, str]]:
    folder = os.open(str(path.parent), os.O_RDONLY)
    made = socket.socket(socket.AF_UNIX)
    try:
        yield made, f"/proc/self/fd/{folder}/{path.name}"
    except OSError:
        made.close()
        raise
    finally:
        os.close(folder)
