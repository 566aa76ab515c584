"""What a command such as `hvdctr stacks`, the job's controller and its workers say to each other.

Between the controller and a worker, each of these travels in a Routed.
"""

from typing import Any, Dict, Mapping, NamedTuple, Optional, Sequence, Tuple


class Routed(NamedTuple):
    client: int  # who has asked
    message: Any


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""


class Process(NamedTuple):
    pid: int
    name: str
    state: str  # running, sleeping, stopped, or blocked: in the kernel, as by a disk or NFS
    threads: Sequence[Sequence[Frame]] = ()  # the main one first, and the innermost frame last
    problem: str = ""  # why a Python has none


class Usage(NamedTuple):
    """Of one rank, with its children, over about a second."""

    cpu_percent: float
    memory_bytes: int
    waiting_share: Optional[float]  # of that time, which its Python spent waiting for other ranks
    gpu_percent: Optional[float] = None
    gpu_memory_bytes: Optional[int] = None


class RankView(NamedTuple):
    rank: int
    still_seconds: float  # since it last made progress
    processes: Sequence[Process] = ()  # each before its children
    usage: Optional[Usage] = None


class Look(NamedTuple):
    """Asks every worker for a View."""

    what: str  # ranks, stacks or usage


class View(NamedTuple):
    ranks: Sequence[RankView]
    network: Tuple[float, float] = (0, 0)  # the host's bytes a second, received and sent
    nccl: str = ""  # its own report on the whole job


class Views(NamedTuple):
    """The controller's answer to a Look."""

    by_host: Dict[str, View]
    silent: Sequence[str]  # hosts that have not answered
    ended: Mapping[str, int] = {}  # the exit statuses of ranks, by their numbers
    size: int = 0  # how many ranks the job is to have; 0 for an elastic one
    hang: str = ""  # the report on it, if the job hangs


class Enter(NamedTuple):
    """Runs a command beside a rank. Input and Output follow, and last an Ended or a Failure."""

    host: str
    rank: int
    argv: Sequence[str]  # none: a shell
    terminal: Optional["Resize"] = None  # its size
    term: str = ""
    as_rank: bool = True  # with the variables by which a program knows that it is one


class Attach(NamedTuple):
    """Connects to the input of rank 0, which is on this host."""

    host: str
    with_output: bool


class Input(NamedTuple):
    """No bytes come with the last."""


class Output(NamedTuple):
    fd: int


class Taken(NamedTuple):
    """An Input or an Output has been written, so another may be sent."""


class Resize(NamedTuple):
    rows: int
    columns: int


class Ended(NamedTuple):
    status: int


class Left(NamedTuple):
    """The client has gone."""


class Still(NamedTuple):
    """A worker's word, unasked: for how long none of its ranks has made progress. For ever, if none runs."""

    seconds: float
    has_python: bool


WINDOW = 64  # how many pieces may be under way without a Taken
PIECE = 1 << 16
INPUT_PIECE = 1 << 13  # which any socket that says it is writable takes without blocking
