"""Sending hosts only what differs between an image and a version of it that they have."""

import contextlib
import functools
import hashlib
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.network import NetworkOptions
from hvdctr.cluster.spreading import Receiver, Spreader
from hvdctr.cluster.transport.connection import Connection
from hvdctr.images import changes
from hvdctr.images.changes import Change
from hvdctr.images.store import LocalImage
from hvdctr.remote.common import folders
from hvdctr.remote.host import updates
from hvdctr.remote.host.images import Form
from hvdctr.remote.host.sharing import Load
from hvdctr.remote.squashfs import listing
from hvdctr.remote.squashfs.reader import Image

Wanted = tuple[tuple[str, str], ...]  # files, each by its content id and its path

_KEPT_LISTINGS = 16
_SMALL_CHANGE = 1 << 20  # then no better base is looked for
_WORTH_A_CHAIN = 32 << 20  # a smaller parcel is sent to each host sooner than they have found each other


class Updater:
    def __init__(self, image: LocalImage, digest: str) -> None:
        self._image, self._digest = image, digest
        self._folder = folders.cache() / "listed"
        self._lock = threading.RLock()  # the hosts' threads would all work out the same things
        self._changes: dict[str, Change | None] = {}

    @functools.cached_property
    def _listing(self) -> listing.Listing:
        if found := listing.load(self._folder, self._digest):
            return found
        with Image(str(self._image.path)) as opened:
            found = changes.listing_of(opened)
        listing.save(self._folder, self._digest, found)
        with contextlib.suppress(FileNotFoundError):  # another launch is doing the same
            for old in sorted(self._folder.glob("[!.]*"), key=lambda path: path.stat().st_mtime)[:-_KEPT_LISTINGS]:
                old.unlink()
        return found

    @functools.cached_property
    def _packed(self) -> bytes:
        return listing.pack(self._listing)

    def leave_listing(self, connection: Connection) -> None:
        """Let a host that has the image make later versions from it."""
        with self._lock:
            packed = self._packed
        connection.begin(updates.keep_listing, self._digest).result([packed])

    def plan(self, connection: Connection, form: Form, sees_file: Callable[[], object]) -> Wanted | None:
        """Have a host plan the image from its nearest version. None if it has none that is worth it.

        A large change is not, for a host that sees the image's file. Finding that out costs it a read of the whole.
        """
        found: dict[str, Change] = {}
        for base in connection.call(updates.bases, form):
            if change := self._change_from(base, connection):
                found[base] = change
                if change.bytes < _SMALL_CHANGE:
                    break
        if not found:
            return None
        base = min(found, key=lambda each: (found[each].bytes, len(found[each].differing)))
        if found[base].bytes > _WORTH_A_CHAIN and sees_file():
            return None
        planning = connection.begin(updates.plan, form, base, listing.digest(self._listing))
        wanted = planning.result([listing.pack(found[base].differing)])
        return None if wanted is None else tuple(wanted)

    def _change_from(self, base: str, connection: Connection) -> Change | None:
        with self._lock:
            if base not in self._changes:
                old = listing.load(self._folder, base)
                if old is None:
                    pieces: list[bytes] = []
                    connection.begin(updates.send_listing, base).result(on_data=pieces.append)
                    old = listing.unpack(b"".join(pieces))
                self._changes[base] = changes.between(old, self._listing)
            return self._changes[base]

    def send_parcels(self, plans: Sequence[tuple[Receiver, Wanted]], between: NetworkOptions) -> None:
        alike = defaultdict(list)
        for host, wanted in plans:
            alike[wanted].append(host)
        for wanted, hosts in alike.items():
            with tempfile.NamedTemporaryFile(dir=folders.cache()) as stream, Image(str(self._image.path)) as opened:
                digest = hashlib.sha256()
                for piece in changes.parcel_of(opened, wanted):
                    digest.update(piece)
                    stream.write(piece)
                stream.flush()
                load = Load(f"{self._digest}.{digest.hexdigest()[:16]}.parcel", digest.hexdigest(), stream.tell())
                spreader = Spreader(f"the changes to {self._image.name}", Path(stream.name), load)
                if load.size < _WORTH_A_CHAIN:
                    on_each(hosts, spreader.send)
                else:
                    spreader.spread(hosts, between, need_network=False)
