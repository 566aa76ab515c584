"""What a launcher is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Topology:
    """What was found and chosen on the hosts. The primary is first."""

    slots: tuple[int, ...]
    ranks: int
    subnet: str
    interface: str  # the primary's, on that subnet
    rdma: bool = False
    control_port: int | None = None
    open_mpi: int = 4  # its major version
    excluding: frozenset[str] = frozenset()  # the layers to which a settings file gives an exclude list
    other_interfaces: tuple[str, ...] = ()


@dataclass(frozen=True)
class Start:
    """The process that runs the job, in the primary's private folder."""

    argv: tuple[str, ...]
    files: Mapping[str, str] = field(default_factory=dict)
    inherits: str = ".*"  # the names of the container's variables that it gets
    rank_prologue: str = ""
