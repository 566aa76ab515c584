"""The address that a container's own host name leads to.

Since 0.23, Horovod's Gloo listens there whatever interface it is given, and Debian makes it 127.0.1.1. So each worker
has a private copy of /etc/hosts, in which a job puts that right.
"""

import contextlib
import os
import socket
from typing import Optional

from .errors import HvdctrError
from .facts import ON_HOST
from .folders import SHARED
from .session import Session

COPY = "hosts"  # in the worker's shared folder


def host_file() -> str:
    with contextlib.suppress(OSError), open("/etc/hosts", "rb") as stream:
        return os.fsdecode(stream.read())
    return "127.0.0.1 localhost\n"


def _resolved(name: str) -> Optional[str]:
    with contextlib.suppress(OSError, UnicodeError):
        return str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
    return None


def point_at(session: Session, address: str, must: bool) -> None:
    """Only our own workers can be put right. With `must`, any other is refused unless it is right already."""
    name, copy = socket.gethostname(), f"{SHARED}/{COPY}"
    with contextlib.suppress(OSError):
        if os.path.samefile(copy, "/etc/hosts"):
            _rewrite(copy, name, address)
    if not must:
        return
    found = _resolved(name)
    if not found or (found.startswith(("127.", "::1", "fe80:")) and not address.startswith("127.")):
        fix = f"start the container with --add-host {name}:{address}, or let --image or start-worker start it"
        if ON_HOST in os.environ:
            fix = f"have /etc/hosts lead it to {address}; or use MPI, or an --image"
        raise HvdctrError(f"Gloo listens where the host's name leads, and {name} leads to {found or 'no address'}", fix)


def _rewrite(path: str, name: str, address: str) -> None:
    before = host_file()
    lines = [[word for word in line.partition("#")[0].split() if word != name] for line in before.splitlines()]
    after = "".join(" ".join(words) + "\n" for words in [[address, name], *lines] if len(words) > 1)
    if after != before:
        with open(path, "r+b") as stream:  # in place, since it is mounted
            stream.write(os.fsencode(after))
            stream.truncate()
