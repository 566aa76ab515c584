"""This node's copy of an image's file: receiving it, and passing it on to the next node while it still arrives."""

import hashlib
import hmac
import os
import socket
import threading
from pathlib import Path
from typing import Iterator, NamedTuple, Optional

from ..common import folders, network
from ..common.errors import HvdctrError
from ..common.files import atomic_file, locked, require_space
from ..common.session import Session

_CHUNK = 1 << 20
_PEER_SECONDS = 10.0  # for a connection, and for its token


class Fetched(NamedTuple):
    file: Optional[str]
    problem: str = ""  # why no file came


class _Broken(Exception):
    """The transfer broke off, or brought something other than the image."""


class _Supply:
    """A file that may be read as far as it has been written."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._fd = -1
        self._written = 0
        self._ended = False

    def use(self, fd: int) -> None:
        with self._changed:
            self._fd = os.dup(fd)

    def grow_to(self, size: int, ended: bool = False) -> None:
        with self._changed:
            self._written, self._ended = size, ended
            self._changed.notify_all()

    def send(self, peer: socket.socket) -> None:
        sent = 0
        while True:
            with self._changed:
                while sent >= self._written and not self._ended:
                    self._changed.wait()
                fd, left = self._fd, self._written - sent
            count = os.sendfile(peer.fileno(), fd, sent, left) if left > 0 else 0
            if not count:
                return
            sent += count

    def complete(self, path: str) -> None:
        with open(path, "rb") as stream:
            self.use(stream.fileno())
        self.grow_to(os.path.getsize(path), ended=True)


def copy_path(digest: str) -> Path:
    return folders.cache() / "staged" / f"{digest}.sqsh"


def offer(session: Session, token: str, path: Optional[str], within: network.PortRange) -> int:
    """Send a file, or else what `fetch` is about to bring, to whoever shows the token on the returned port."""
    supply = session.keep(_Supply())
    if path:
        supply.complete(path)

    def serve(peer: socket.socket) -> None:
        peer.settimeout(_PEER_SECONDS)
        with peer.makefile("rb") as stream:
            shown = stream.read(len(token))
        if hmac.compare_digest(shown, token.encode()):
            peer.settimeout(None)
            supply.send(peer)

    return network.serve(session, serve, within)


def fetch(session: Session, digest: str, size: int, source: Optional[network.Endpoint]) -> Fetched:
    """Get the file from another host, or with no source from the controller. A peer's failure is returned."""
    supply = session.kept(_Supply)
    copy = copy_path(digest)
    try:
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            require_space(copy.parent, size, "the image")
            _store(_from_peer(session, source) if source else session.upload(), copy, digest, size, supply)
        supply.complete(str(copy))
    except BaseException as error:
        supply.grow_to(0, ended=True)
        if not isinstance(error, _Broken):
            raise
        if source:
            return Fetched(None, str(error))
        fix = "wait until it is complete, and try again"
        raise HvdctrError("the image changed while it was being sent", fix) from None
    return Fetched(str(copy))


def _from_peer(session: Session, source: network.Endpoint) -> Iterator[bytes]:
    try:
        with network.connect(source, _PEER_SECONDS) as link:
            link.sendall(source.token.encode())
            while True:
                session.check(None, until=link.fileno())
                chunk = link.recv(_CHUNK)
                if not chunk:
                    return
                yield chunk
    except OSError as error:
        raise _Broken(network.wording(error, _PEER_SECONDS)) from None


def _store(chunks: Iterator[bytes], copy: Path, digest: str, size: int, supply: _Supply) -> None:
    # Nodes that share a home take turns. One that locked before its bytes flowed could hold up its own source.
    chunk = next(chunks, b"")
    with locked(copy.with_suffix(".lock")):
        if copy.exists():
            return
        received = hashlib.sha256()
        with atomic_file(copy, 0o600) as stream:
            supply.use(stream.fileno())
            while chunk and stream.tell() + len(chunk) <= size:
                received.update(chunk)
                stream.write(chunk)
                stream.flush()
                supply.grow_to(stream.tell())
                chunk = next(chunks, b"")
            if received.hexdigest() != digest:
                raise _Broken("it broke off" if stream.tell() < size else "its copy is damaged")
