"""A job's ranks and their addresses, as its framework is told of them."""

from typing import NamedTuple, Optional, Sequence


class Member(NamedTuple):
    """A host that runs ranks."""

    address: str
    interface: str  # for Gloo; empty if that would take another of its addresses
    ranks: Sequence[int]
    ports: Sequence[str]  # free ones, as many as `frameworks.ports_needed` says
    gpus: Sequence[str]  # their UUIDs, or else their numbers


class World(NamedTuple):
    members: Sequence[Member]  # rank 0 is on the first

    @property
    def size(self) -> int:
        return sum(len(each.ranks) for each in self.members)

    @property
    def master_address(self) -> str:
        return self.members[0].address

    @property
    def master_port(self) -> str:
        return self.members[0].ports[0]

    @property
    def gpus_per_rank(self) -> int:
        """The same for all, since frameworks assume that."""
        return min(len(each.gpus) // len(each.ranks) for each in self.members if each.ranks)


class Torchrun(NamedTuple):
    """A command that starts with torchrun, taken apart."""

    words: Sequence[str] = ("torchrun",)  # the program, and the options that it is given as they are
    command: Sequence[str] = ()  # what each rank runs
    hosts: Optional[int] = None  # --nnodes
    port: Optional[int] = None
    per_gpu: bool = False  # --nproc-per-node is gpu or auto
    own_python: bool = False  # the command's first word stands for the Python that runs torchrun
