"""Sending one of a job's files to the controller, and telling whether it was whole."""

import os
import time
from typing import BinaryIO, List, NamedTuple

from ..common.session import Session
from ..common.writers import Writers
from . import transfer
from .transfer import Entry

SETTLE_SECONDS = 2.0  # for which a running job must have left a file alone


class Request(NamedTuple):
    path: str
    listed: Entry  # as the listing had it
    was_open: bool  # for writing, at that time
    running: bool  # whether the job is
    known: List[str]  # the digests of files that the controller has; such a file is not sent
    offset: int = 0  # how much the controller has from an earlier try
    offset_digest: str = ""


class Sent(NamedTuple):
    entry: Entry  # with the digest of all its bytes, or its problem
    whole: bool = False
    start_again: bool = False  # the earlier try's bytes are not this file's, so nothing was sent


def send_file(session: Session, request: Request) -> Sent:
    """Send the file's bytes from the offset on. One that is still being written is sent as far as it goes."""
    try:
        with os.fdopen(os.open(request.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as stream:
            return _send(session, request, stream)
    except OSError as error:
        if request.running and not os.path.lexists(request.path):  # the job has renamed or removed it
            return Sent(request.listed)
        return Sent(request.listed._replace(problem=error.strerror or str(error)))


def _send(session: Session, request: Request, stream: BinaryIO) -> Sent:
    entry = transfer.from_status(request.listed.name, os.fstat(stream.fileno()))
    size = entry.size or 0

    def is_unchanged() -> bool:
        """By the open file, and not its name: a checkpoint that a newer one has been renamed over is still whole."""
        now = os.fstat(stream.fileno())
        return (now.st_size, now.st_mtime_ns) == (size, entry.mtime)

    is_open = request.was_open
    if entry.stamp != request.listed.stamp:
        is_open = Writers().have_open(entry.inode, entry.name)
    if request.running:
        settled = time.monotonic() + min(entry.ctime / 1e9 + SETTLE_SECONDS - time.time(), SETTLE_SECONDS)
        while not is_open and is_unchanged() and time.monotonic() < settled:
            session.check(0.05)
    if request.known and not is_open:
        whole_digest = transfer.hashed(stream, size).hexdigest()
        if whole_digest in request.known:
            return Sent(entry._replace(digest=whole_digest), whole=is_unchanged())
        stream.seek(0)
    digest = transfer.hashed(stream, request.offset)
    if request.offset > size or digest.hexdigest() != request.offset_digest:
        return Sent(entry, start_again=True)
    for chunk in transfer.chunks(stream, size - request.offset):
        digest.update(chunk)
        session.send(None, chunk)
        session.check()
    return Sent(entry._replace(digest=digest.hexdigest()), whole=not is_open and is_unchanged())
