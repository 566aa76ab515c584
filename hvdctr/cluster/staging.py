"""Getting an image to the hosts."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdctr import runtimes
from hvdctr.cluster import network
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.network import NetworkOptions
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.transport.connection import Connection, Pending
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images import startup
from hvdctr.images.config import oci_architecture
from hvdctr.images.software import has_mpirun, missing_ssh_programs
from hvdctr.images.source import file_chunks
from hvdctr.images.store import LocalImage
from hvdctr.remote.common.containers import DOCKER_IMAGE, Node
from hvdctr.remote.common.network import Endpoint, stop_serving
from hvdctr.remote.host import images, machine, sharing
from hvdctr.remote.host.images import digest_of
from hvdctr.remote.squashfs.reader import Image
from hvdctr.workloads.reports.wording import counted


@dataclass
class Target:
    """A host, and how far the image has come there."""

    connection: Connection
    node: Node
    root: str | None = None  # what its runtime starts from, once there is that
    file: str | None = None  # where it has the image's file
    source: str | None = None  # "launcher", "file", or the host that passed the file on; None if it was staged before


class Stager:
    def __init__(self, image: LocalImage, between: NetworkOptions, writable: bool = False) -> None:
        self.image = image
        self.digest = digest_of(str(image.path))
        self._size = image.path.stat().st_size
        self._between = between
        with Image(str(image.path)) as opened:
            self._compression = opened.compression
            self.missing_ssh_programs = missing_ssh_programs(opened, image.info.config)
            self.has_mpirun = has_mpirun(opened, image.info.config)
            self.startup = startup.survey(opened, image.info.config)
        self._needs_owner = writable or self.startup.has_closed_files

    def form(self, node: Node) -> images.Form:
        runtime = runtimes.RUNTIMES[node.runtime]
        owned = self._needs_owner and runtime.image_form == DOCKER_IMAGE and not runtime.runs_as_root(node)
        return images.Form(runtime.image_form or "", owned)

    def look(self, connection: Connection, node: Node) -> Target:
        image, here = self.image, oci_architecture(node.architecture)
        if image.info.config.architecture not in ("", here):
            fact = f"{image.name} is for {image.info.config.architecture} processors, and this host has {here}"
            raise HvdctrError(fact, f"import the image with --platform linux/{here}", connection.host)
        form, path = self.form(node), str(image.path)
        found = connection.call(images.look, form, self.digest, path, self._size, self._compression, image.docker_id)
        return Target(connection, node, found.root, found.file, None if found.root else "file")

    def spread(self, targets: Sequence[Target], need_network: bool) -> None:
        """Get the file to the hosts that lack the image. With `need_network`, hosts that are cut off are refused."""
        lacking = [each for each in targets if not each.root and not each.file]
        holders = [each for each in targets if each.file][: len(lacking)]
        if len(holders) + len(lacking) > 1:
            try:
                members = on_each([*holders, *lacking], lambda each: network.member_at(each.connection))
                chosen = network.choose(members, [each.connection for each in (*holders, *lacking)], self._between)
            except HvdctrError as error:
                if need_network:
                    raise
                report.note(f"{error}, so each host is sent the image from here")
            else:
                self._pass_along(holders, lacking, [str(each.address.ip) for each in chosen.interfaces])
            on_each([*holders, *lacking], lambda each: each.connection.call(stop_serving))
        on_each([each for each in lacking if not each.file], self._send)

    def _pass_along(self, holders: list[Target], lacking: list[Target], addresses: list[str]) -> None:
        """Pass the file from host to host in chains. All links flow at once, so a chain takes one copy's time."""
        token, order, chains = secrets.token_hex(16), [*holders, *lacking], len(holders) or 1
        within = self._between.port_range
        ports = on_each(order[:-chains], lambda each: each.connection.call(sharing.offer, token, each.file, within))
        receivers, pending = order[chains:], []
        for sender, address, port, target in zip(order, addresses, ports, receivers, strict=False):
            target.source = sender.connection.host
            pending.append(
                target.connection.begin(sharing.fetch, self.digest, self._size, Endpoint(address, port, token))
            )
        report.note(f"passing {self.image.name} on to {counted(len(receivers), 'host')}")
        if not holders:
            self._send(order[0])
        for target, fetched in zip(receivers, on_each(pending, Pending.result), strict=True):
            target.file = fetched.file
            if not target.file:
                report.note(f"{target.connection.host}: no image came from {target.source}: {fetched.problem}")

    def _send(self, target: Target) -> None:
        fetching = target.connection.begin(sharing.fetch, self.digest, self._size, source=None)
        target.file, target.source = fetching.result(self._chunks(target.connection.host)).file, "launcher"

    def _chunks(self, host: str) -> Iterator[bytes]:
        report.note(f"{host}: sending {self.image.name} ({report.size_text(self._size)})")
        with report.progress(host, self._size) as advance:
            for chunk in file_chunks(self.image.path):
                advance(len(chunk))
                yield chunk

    def install(self, target: Target) -> str:
        """Unpack the image on a host, or load it into Docker. Returns what its runtime starts from."""
        if not target.root:
            link = target.connection
            installing = link.begin(images.install, self.form(target.node), self.digest, target.file or "")
            target.root = installing.result(on_data=lambda step: report.note(f"{link.host}: {step.decode()}"))
        return target.root


def stage(
    hosts: Sequence[Host], ssh_config: Path | None, image: LocalImage, runtime: str, between: NetworkOptions
) -> list[Target]:
    stager = Stager(image, between)
    with Fleet(ConnectOptions(ssh_config)) as fleet:

        def look(host: Host) -> Target:
            connection = fleet.to_host(host)
            probes = runtimes.probes(runtime, gpus=True, network=len(hosts) > 1)
            return stager.look(connection, connection.call(machine.survey, probes, []).node)

        targets = on_each(hosts, look)
        stager.spread(targets, need_network=False)
        on_each(targets, stager.install)
    return targets
