"""Getting an image to the nodes, and off them again."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hvdctr import runtimes
from hvdctr.cluster import network
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.network import NetworkOptions
from hvdctr.cluster.transport.connection import Connection
from hvdctr.cluster.transport.ssh import ConnectOptions
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images.config import oci_architecture
from hvdctr.images.software import missing_ssh_programs
from hvdctr.images.source import file_chunks
from hvdctr.images.store import LocalImage
from hvdctr.remote.host.images import digest_of
from hvdctr.remote.squashfs.reader import Image
from hvdctr.runtimes.base import Node


@dataclass
class Target:
    """A host, and how far the image has come there."""

    connection: Connection
    node: Node
    root: str | None = None  # what its runtime starts from, once there is that
    file: str | None = None  # where it has the image's file
    source: str | None = None  # "launcher", "file", or the host that passed the file on; None if it was staged before


class Stager:
    def __init__(self, image: LocalImage, wishes: NetworkOptions) -> None:
        self.image = image
        self.digest = digest_of(str(image.path))
        self._size = image.path.stat().st_size
        self._wishes = wishes
        with Image(str(image.path)) as opened:
            self._compression = opened.compression
            self.missing_ssh_programs = missing_ssh_programs(opened, image.info.config)

    def look(self, connection: Connection, node: Node) -> Target:
        image, here = self.image, oci_architecture(node.architecture)
        if image.info.config.architecture not in ("", here):
            fact = f"{image.name} is for {image.info.config.architecture} processors, and this host has {here}"
            raise HvdctrError(fact, f"import the image with --platform linux/{here}", connection.host)
        found = connection.call(
            "host.images.look",
            runtime=node.runtime,
            digest=self.digest,
            path=str(image.path),
            size=self._size,
            compression=self._compression,
            docker_id=image.docker_id,
        )
        return Target(connection, node, found["root"], found["file"], None if found["root"] else "file")

    def spread(self, targets: Sequence[Target], need_network: bool) -> None:
        """Get the file to the hosts that lack the image. With `need_network`, hosts that are cut off are refused."""
        lacking = [each for each in targets if not each.root and not each.file]
        holders = [each for each in targets if each.file][: len(lacking)]
        if len(holders) + len(lacking) > 1:
            try:
                members = on_each([*holders, *lacking], lambda each: network.member_at(each.connection))
                chosen = network.choose(members, [each.connection for each in (*holders, *lacking)], self._wishes)
            except HvdctrError as error:
                if need_network:
                    raise
                report.note(f"{error}, so each host is sent the image from here")
            else:
                self._pass_along(holders, lacking, [str(each.address.ip) for each in chosen.interfaces])
            on_each([*holders, *lacking], lambda each: each.connection.call("common.network.stop_serving"))
        on_each([each for each in lacking if not each.file], self._send)

    def _pass_along(self, holders: list[Target], lacking: list[Target], addresses: list[str]) -> None:
        """Along a chain from each holder, or else from us. All links flow at once, so a chain takes one copy's time."""
        token, order, chains = secrets.token_hex(16), [*holders, *lacking], len(holders) or 1
        within = self._wishes.port_range
        ports = on_each(
            order[:-chains],
            lambda each: each.connection.call("host.sharing.offer", token=token, path=each.file, within=within),
        )
        for before, target in enumerate(order[chains:]):
            source = {"address": addresses[before], "port": ports[before], "token": token}
            target.source = order[before].connection.host
            target.connection.request("host.sharing.fetch", digest=self.digest, size=self._size, source=source)
        report.note(f"passing {self.image.name} on to {len(order) - chains} host{'s' * (len(order) - chains > 1)}")
        if not holders:
            self._send(order[0])
        for target, answer in zip(
            order[chains:], on_each(order[chains:], lambda t: t.connection.result()), strict=True
        ):
            target.file = answer["file"]
            if not target.file:
                report.note(f"{target.connection.host}: no image came from {target.source}: {answer['problem']}")

    def _send(self, target: Target) -> None:
        link = target.connection
        answer = link.call(
            "host.sharing.fetch", upload=self._chunks(link.host), digest=self.digest, size=self._size, source=None
        )
        target.file, target.source = answer["file"], "launcher"

    def _chunks(self, host: str) -> Iterator[bytes]:
        report.note(f"{host}: sending {self.image.name} ({report.size_text(self._size)})")
        with report.progress(host, self._size) as advance:
            for chunk in file_chunks(self.image.path):
                advance(len(chunk))
                yield chunk

    def install(self, target: Target) -> str:
        """Returns what the host's runtime starts from."""
        target.root = target.root or target.connection.call(
            "host.images.install",
            events=lambda event, _: report.note(f"{target.connection.host}: {event['text']}"),
            runtime=target.node.runtime,
            digest=self.digest,
            path=target.file,
        )
        return target.root


def survey(connection: Connection, runtime: str, paths: Sequence[str] = ()) -> tuple[Node, dict[str, Any]]:
    wanted = runtimes.AUTO_ORDER if runtime == "auto" else [runtime]
    found = connection.call("common.facts.survey", runtimes=wanted, paths=paths)
    return Node.from_facts(found["node"]), found


def stage(
    hosts: Sequence[Host], ssh: ConnectOptions, image: LocalImage, runtime: str, wishes: NetworkOptions
) -> list[Target]:
    stager = Stager(image, wishes)
    with Fleet(ssh) as fleet:

        def look(host: Host) -> Target:
            connection = fleet.to_host(host)
            return stager.look(connection, survey(connection, runtime)[0])

        targets = on_each(hosts, look)
        stager.spread(targets, need_network=False)
        on_each(targets, stager.install)
    return targets


def prune(hosts: Sequence[Host], ssh: ConnectOptions, dry_run: bool) -> list[dict[str, Any]]:
    """For each host: what was removed, what was in use, and the bytes freed."""
    with Fleet(ssh) as fleet:
        return on_each(
            hosts, lambda host: {"host": host.label, **fleet.to_host(host).call("host.prune.prune", dry_run=dry_run)}
        )
