"""Getting an image to a node, and off it again."""

from collections.abc import Iterator, Sequence
from typing import Any

from hvdctr.cluster.connection import Connection
from hvdctr.cluster.fleet import Fleet, on_each
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.ssh import Ssh
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images.config import oci_architecture
from hvdctr.images.source import file_chunks
from hvdctr.images.store import LocalImage
from hvdctr.node.images import digest_of
from hvdctr.runtimes.spec import Node


class Stager:
    def __init__(self, image: LocalImage) -> None:
        self.image = image
        self.digest = digest_of(str(image.path))
        self._size = image.path.stat().st_size

    def stage(self, connection: Connection, node: Node) -> str:
        """Returns what the node's runtime starts from. The file is sent only if the node asks for it."""
        image, here = self.image, oci_architecture(node.architecture)
        if image.info.config.architecture not in ("", here):
            fact = f"{image.name} is for {image.info.config.architecture} processors, and this host has {here}"
            raise HvdctrError(fact, f"import the image with --platform linux/{here}", connection.host)
        root: str = connection.call(
            "images.stage",
            events=lambda event, _: report.note(f"{connection.host}: {event['text']}"),
            upload=self._chunks(connection.host),
            runtime=node.runtime,
            digest=self.digest,
            path=str(image.path),
            size=self._size,
            docker_id=image.docker_id,
        )
        return root

    def _chunks(self, host: str) -> Iterator[bytes]:
        report.note(f"{host}: sending {self.image.name} ({report.size_text(self._size)})")
        with report.progress(host, self._size) as advance:
            for chunk in file_chunks(self.image.path):
                advance(len(chunk))
                yield chunk


def prune(hosts: Sequence[Host], ssh: Ssh, dry_run: bool) -> list[dict[str, Any]]:
    """For each host: what was removed, what was in use, and the bytes freed."""
    with Fleet(ssh) as fleet:
        return on_each(
            hosts, lambda host: {"host": host.label, **fleet.to_host(host).call("prune.prune", dry_run=dry_run)}
        )
