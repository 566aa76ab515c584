"""Getting an image to the hosts."""

import functools
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hvdctr import runtimes
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.network import NetworkOptions
from hvdctr.cluster.spreading import Receiver, Spreader
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.transport.connection import Connection
from hvdctr.cluster.updating import Updater, Wanted
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images import startup
from hvdctr.images.config import oci_architecture
from hvdctr.images.store import LocalImage
from hvdctr.remote.common.containers import DOCKER_IMAGE, Node
from hvdctr.remote.host import images, machine, stock, updates
from hvdctr.remote.host.images import Form, digest_of
from hvdctr.remote.host.sharing import Load
from hvdctr.remote.squashfs.reader import Image

_UNPACKED_PER_PACKED = 3.5  # roughly, for making room


@dataclass(kw_only=True)
class Target(Receiver):
    """A host, and how far the image has come there.

    Its `file` is the image's, or with `wanted` the parcel. Its `source` may also be "file", if it saw the image's file,
    or "changes". It is None if the image was staged before.
    """

    node: Node
    form: Form
    root: str | None  # what its runtime starts from, once there is that
    is_listed: bool
    wanted: Wanted | None = None  # what it needs to make the image from another version


class Stager:
    def __init__(
        self, image: LocalImage, between: NetworkOptions, cache_limit: int | None = None, called: str = "the image"
    ) -> None:
        self.image, self._called = image, called
        # A host that joins a job later must get this version, even if the image has been built again by then.
        held = os.open(image.path, os.O_RDONLY)
        weakref.finalize(self, os.close, held)
        self._path = Path(f"/proc/self/fd/{held}")
        self.digest = digest_of(str(self._path))
        self._load = Load(images.file_name(self.digest), self.digest, os.fstat(held).st_size)
        self._between, self._cache_limit = between, cache_limit
        self._updater = Updater(replace(image, path=self._path), self.digest)
        with Image(str(self._path)) as opened:
            self._compression = opened.compression

    def look(self, connection: Connection, node: Node, form: Form) -> Target:
        image, here = self.image, oci_architecture(node.architecture)
        if image.info.config.architecture not in ("", here):
            fact = f"{image.name} is for {image.info.config.architecture} processors, and this host has {here}"
            raise HvdctrError(fact, f"import the image with --platform linux/{here}", connection.host)
        found = connection.call(images.look, form, self.digest, self._compression, image.docker_id)
        source = None if found.root else "file"
        return Target(connection, found.file, source, node=node, form=form, root=found.root, is_listed=found.is_listed)

    def spread(self, targets: Sequence[Target], need_network: bool) -> None:
        """Get each host what it needs to `install`. With `need_network`, hosts that are cut off are refused."""
        lacking = [each for each in targets if not each.root]
        on_each(lacking, self._prepare)
        whole = [each for each in targets if each.wanted is None and (each.file or not each.root)]
        Spreader(self.image.name, self._path, self._load).spread(whole, self._between, need_network)
        self._updater.send_parcels([(each, each.wanted) for each in lacking if each.wanted is not None], self._between)

    def _prepare(self, target: Target) -> None:
        link, size = target.connection, self._load.size
        seen_file = functools.cache(lambda: link.call(images.sees, str(self.image.path), size, self.digest))
        target.wanted = None if target.file else self._updater.plan(link, target.form, seen_file)
        if target.wanted is None and not target.file:
            target.file = seen_file()
        coming = 0 if target.wanted is not None else int(size * (_UNPACKED_PER_PACKED + (not target.file)))
        make_room(link, coming, self._cache_limit)

    def install(self, target: Target) -> str:
        """Make the image ready for a host's runtime. Returns what that starts from."""
        link = target.connection
        if not target.root and target.wanted is not None:
            self._apply(target)
        if not target.root:
            installing = link.begin(images.install, target.form, self.digest, target.file or "", self._called)
            target.root = installing.result(on_data=lambda step: report.note(f"{link.host}: {step.decode()}"))
        if not target.is_listed:
            self._updater.leave_listing(link)
        return target.root

    def _apply(self, target: Target) -> None:
        applied = target.connection.call(updates.apply, target.form, self.digest, target.file or "")
        if applied.root:
            target.root, target.source, target.is_listed = applied.root, "changes", True
        else:
            report.note(f"{target.connection.host}: the changes could not be applied: {applied.problem}")
            Spreader(self.image.name, self._path, self._load).send(target)


def make_room(connection: Connection, coming: int, limit: int | None) -> None:
    """Keep a host's cache under its limit. What is about to be used must be held first."""
    for title in connection.call(stock.make_room, coming, limit):
        report.note(f"{connection.host}: removed {title}, which was used least recently")


def form_for(node: Node, needs_owner: bool) -> Form:
    """`needs_owner`: the job is to write to the image, or to read files that only their owner can."""
    runtime = runtimes.RUNTIMES[node.runtime]
    owned = needs_owner and runtime.image_form == DOCKER_IMAGE and not runtime.runs_as_root(node)
    return Form(runtime.image_form or "", owned)


def stage(
    hosts: Sequence[Host],
    ssh_config: Path | None,
    image: LocalImage,
    runtime: str,
    between: NetworkOptions,
    cache_limit: int | None = None,
) -> list[Target]:
    stager = Stager(image, between, cache_limit)
    with Image(str(image.path)) as opened:
        needs_owner = startup.survey(opened, image.info.config).has_closed_files
    with Fleet(ConnectOptions(ssh_config)) as fleet:

        def look(host: Host) -> Target:
            connection = fleet.to_host(host)
            probes = runtimes.probes(runtime, gpus=True, network=len(hosts) > 1)
            node = connection.call(machine.survey, probes, []).node
            return stager.look(connection, node, form_for(node, needs_owner))

        targets = on_each(hosts, look)
        stager.spread(targets, need_network=False)
        on_each(targets, stager.install)
    return targets
