"""Receiving an image's file or a parcel, and passing it on to the next node while it still arrives.

What has come of a transfer that broke off is kept, and the next one goes on from there.
"""

import contextlib
import errno
import hashlib
import hmac
import os
import socket
import threading
from pathlib import Path
from typing import Iterator, NamedTuple, Optional

from ..common import folders, network
from ..common.files import locked, require_space
from ..common.session import Session

_CHUNK = 1 << 20
_PEER_SECONDS = 10.0  # for a connection, and for its token


class Load(NamedTuple):
    """A file that is to be sent."""

    name: str  # starts with the digest of the image that it is for
    digest: str
    size: int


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

    def send(self, peer: socket.socket, sent: int) -> None:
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


def copy_path(name: str) -> Path:
    return folders.cache() / "staged" / name


def _part_path(load: Load) -> Path:
    return copy_path(f"{load.name}.part")


def received(session: Session, load: Load) -> int:
    """How many of its bytes have come before."""
    with contextlib.suppress(FileNotFoundError):
        return min(_part_path(load).stat().st_size, load.size)
    return 0


def offer(session: Session, token: str, path: Optional[str], within: network.PortRange) -> int:
    """Send a file, or else what `fetch` is about to bring, to whoever shows the token on the returned port."""
    supply = session.keep(_Supply())
    if path:
        supply.complete(path)

    def serve(peer: socket.socket) -> None:
        peer.settimeout(_PEER_SECONDS)
        with peer.makefile("rb") as stream:
            shown, start = stream.read(len(token)), stream.read(8)
        if hmac.compare_digest(shown, token.encode()):
            peer.settimeout(None)
            supply.send(peer, int.from_bytes(start, "big"))

    return network.serve(session, serve, within)


def fetch(session: Session, load: Load, source: Optional[network.Endpoint], start: int) -> Fetched:
    """Get a file from byte `start` on, from another host or with no source from the controller."""
    supply = session.kept(_Supply)
    copy = copy_path(load.name)
    try:
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            require_space(copy.parent, load.size - start, "the image")
            _store(_from_peer(session, source, start) if source else session.upload(), load, start, supply)
        supply.complete(str(copy))
    except BaseException as error:
        supply.grow_to(0, ended=True)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            error.filename = str(copy)
            with contextlib.suppress(FileNotFoundError):  # there was no room even to make it
                _part_path(load).unlink()
        if not isinstance(error, _Broken):
            raise
        return Fetched(None, str(error))
    return Fetched(str(copy))


def _from_peer(session: Session, source: network.Endpoint, start: int) -> Iterator[bytes]:
    try:
        with network.connect(source, _PEER_SECONDS) as link:
            link.sendall(source.token.encode() + start.to_bytes(8, "big"))
            while True:
                session.check(None, until=link.fileno())
                chunk = link.recv(_CHUNK)
                if not chunk:
                    return
                yield chunk
    except OSError as error:
        raise _Broken(network.wording(error, _PEER_SECONDS)) from None


def _store(chunks: Iterator[bytes], load: Load, start: int, supply: _Supply) -> None:
    # Nodes that share a home take turns. One that locked before its bytes flowed could hold up its own source.
    # Where there are no locks they write the same bytes to the same places.
    chunk, copy, part = next(chunks, b""), copy_path(load.name), _part_path(load)
    with locked(copy.with_suffix(".lock")):
        if copy.exists():
            return
        digest = hashlib.sha256()
        with open(os.open(str(part), os.O_CREAT | os.O_RDWR, 0o600), "r+b") as stream:
            supply.use(stream.fileno())
            for earlier in iter(lambda: stream.read(min(_CHUNK, start - stream.tell())), b""):
                digest.update(earlier)
            while chunk and stream.tell() + len(chunk) <= load.size:
                digest.update(chunk)
                stream.write(chunk)
                stream.flush()
                supply.grow_to(stream.tell())
                chunk = next(chunks, b"")
            if not chunk and stream.tell() < load.size:
                raise _Broken("it broke off")
        with contextlib.suppress(FileNotFoundError):
            if digest.hexdigest() == load.digest:
                part.replace(copy)
            else:
                part.unlink()
        if not copy.exists():
            raise _Broken("its copy is damaged")
