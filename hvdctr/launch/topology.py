"""The facts that a job is planned from: what was found on its hosts, and the network that was chosen."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from hvdctr.launch.placement import Placement
from hvdctr.remote.launchers.world import Member, World


@dataclass(frozen=True)
class JobHost:
    """One host of a job. The defaults are marks, which a dry run shows where only the host could tell."""

    placement: Placement
    workdir: str
    address: str = "<address>"
    interface: str = "<interface>"  # the one that is on the job's network
    defaults: Mapping[str, str] = field(default_factory=dict)  # for NCCL and UCX, where nobody has set these
    has_nccl_interface: bool = False  # its container names one, perhaps in NCCL's own files
    has_other_address: bool = False  # its interface's first, which is not the one on the job's network
    ports: tuple[str, ...] = ()  # that are reserved for its ranks to listen on
    gpus: tuple[str, ...] = ()
    hides_memory: bool = False  # as in ContainerFacts
    copy: str | None = None  # as in Worker

    @property
    def member(self) -> Member:
        ranks, interface = self.placement.ranks, "" if self.has_other_address else self.interface
        return Member(self.address, interface, ranks, self.ports or ("<port>",) * len(ranks), self.gpus)


@dataclass(frozen=True)
class Topology:
    hosts: tuple[JobHost, ...]  # the primary is first
    ranks: int  # 0: not known until a discovery script has run
    subnet: str = "<subnet>"  # or several, with commas
    control_port: str = "<port>"  # reserved on every host for Open MPI's daemons, under --port-range
    rdma: bool | None = None  # None: not known
    on_gpus: bool = False  # its ranks are to be watched for running on CPUs
    tcp_by_ucx: bool = False  # see mpi_tcp.py
    open_mpi: int = 4  # its major version
    excluding: frozenset[str] = frozenset()  # the layers to which an Open MPI settings file gives an exclude list
    other_interfaces: tuple[str, ...] = ()
    idle: tuple[Placement, ...] = ()  # hosts that get no rank, and take no part
    uses: frozenset[str] = frozenset()  # what the job's code does; see hvdctr.remote.job.sources

    @property
    def is_loopback(self) -> bool:
        return self.subnet.startswith("127.")

    @property
    def slots(self) -> list[int]:
        return [host.placement.slots for host in self.hosts]

    @functools.cached_property
    def working(self) -> list[int]:
        """The indexes of the hosts that run ranks."""
        return [at for at, host in enumerate(self.hosts) if host.placement.ranks]

    @functools.cached_property
    def world(self) -> World:
        return World([self.hosts[at].member for at in self.working])

    def member_index(self, host: JobHost) -> int | None:
        """Where a host stands in the `world`, if it runs ranks."""
        return next((index for index, at in enumerate(self.working) if self.hosts[at] is host), None)
