"""Getting one file to many hosts, which pass it on to each other."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdctr.cluster import network
from hvdctr.cluster.fleet import on_each
from hvdctr.cluster.network import NetworkOptions
from hvdctr.cluster.transport.connection import Connection, Pending
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common.network import Endpoint, stop_serving
from hvdctr.remote.host import sharing, transfer
from hvdctr.remote.host.sharing import Load
from hvdctr.workloads.reports.wording import counted


@dataclass
class Receiver:
    connection: Connection
    file: str | None = None  # where it has the file
    source: str | None = None  # "launcher", or the host that passed the file on


@dataclass(frozen=True)
class Spreader:
    title: str
    path: Path
    load: Load

    def spread(self, hosts: Sequence[Receiver], between: NetworkOptions, need_network: bool) -> None:
        """Get the file to the hosts that lack it. With `need_network`, hosts that are cut off are refused."""
        lacking = [each for each in hosts if not each.file]
        holders = [each for each in hosts if each.file][: len(lacking)]
        if len(holders) + len(lacking) > 1:
            links = [each.connection for each in (*holders, *lacking)]
            try:
                chosen = network.choose(on_each(links, network.member_at), links, between)
            except HvdctrError as error:
                if need_network:
                    raise
                report.note(f"{error}, so each host is sent the image from here")
            else:
                self._pass_along(holders, lacking, [str(each.address.ip) for each in chosen.interfaces], between)
            on_each(links, lambda each: each.call(stop_serving))
        on_each([each for each in lacking if not each.file], self.send)

    def _pass_along(
        self, holders: list[Receiver], lacking: list[Receiver], addresses: list[str], between: NetworkOptions
    ) -> None:
        """Pass the file from host to host in chains. All links flow at once, so a chain takes one copy's time."""
        token, order, chains = secrets.token_hex(16), [*holders, *lacking], len(holders) or 1
        within = between.port_range
        ports = on_each(order[:-chains], lambda each: each.connection.call(sharing.offer, token, each.file, within))
        receivers, pending = order[chains:], []
        starts = on_each(receivers, lambda each: each.connection.call(sharing.received, self.load))
        for sender, address, port, host, start in zip(order, addresses, ports, receivers, starts, strict=False):
            host.source = sender.connection.host
            pending.append(host.connection.begin(sharing.fetch, self.load, Endpoint(address, port, token), start))
        report.note(f"passing {self.title} on to {counted(len(receivers), 'host')}")
        if not holders:
            self.send(order[0])
        for host, fetched in zip(receivers, on_each(pending, Pending.result), strict=True):
            host.file = fetched.file
            if not host.file:
                report.note(f"{host.connection.host}: no image came from {host.source}: {fetched.problem}")

    def send(self, host: Receiver) -> None:
        """Send it from here. If what had come before proves damaged, start again."""
        link = host.connection
        for start in dict.fromkeys((link.call(sharing.received, self.load), 0)):
            fetching = link.begin(sharing.fetch, self.load, None, start)
            host.file, host.source = fetching.result(self._chunks(link.host, start)).file, "launcher"
            if host.file:
                return
        fix = "wait until it is complete, and try again"
        raise HvdctrError("the image changed while it was being sent", fix, link.host)

    def _chunks(self, host: str, start: int) -> Iterator[bytes]:
        left = self.load.size - start
        report.note(f"{host}: sending {'the rest of ' if start else ''}{self.title} ({report.size_text(left)})")
        with report.progress(host, left) as advance, self.path.open("rb") as stream:
            stream.seek(start)
            for chunk in transfer.chunks(stream, left):
                advance(len(chunk))
                yield chunk
