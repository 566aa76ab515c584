"""`bench allreduce`: times the allreduce by message size, checks every result, and times the links."""

import itertools
import signal
import statistics
import time
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

from . import frameworks, notes

_GROWTH = 4
_SECONDS = 0.5  # for one size, or one link
_LEAST_TIMES, _MOST_TIMES = 3, 100
_MOST_FOR_ALL_PAIRS = 8
_LEAST_LINK_BYTES = 1 << 20


def _turns(rank: Any, exactly: Optional[int], least: int = _LEAST_TIMES) -> Iterator[int]:
    """Count the repeats of a timing. Ranks start each together, and rank 0 decides when to stop. Turn 0 warms up."""
    started = time.perf_counter()
    for turn in itertools.count():
        started = time.perf_counter() if turn == 1 else started
        enough = turn > least and (turn > _MOST_TIMES or time.perf_counter() > started + _SECONDS)
        if rank.gather(turn > exactly if exactly else enough)[0]:
            return
        yield turn


def _timed(operation: Callable[[], Any]) -> float:
    started = time.perf_counter()
    operation()
    return time.perf_counter() - started


def _one_size(rank: Any, buffers: Any, size: int, iterations: Optional[int]) -> Dict[str, Any]:
    seconds, wrong = [], 0
    buffers.fill(size // 4, 0)
    for turn in _turns(rank, iterations):
        seconds.append(_timed(buffers.reduce))
        wrong += buffers.is_wrong()
        buffers.fill(size // 4, turn + 1)
    return {"bytes": size, "seconds": statistics.median(seconds[1:]), "checked": len(seconds), "wrong": wrong}


def pairs(local_ranks: List[int]) -> List[Tuple[int, int]]:
    """The links to time: between the hosts' first ranks, or a single host's ranks. If they are many, only a ring."""
    ends = [number for number, local in enumerate(local_ranks) if local == 0]
    ends = ends if len(ends) > 1 else list(range(len(local_ranks)))
    if len(ends) <= _MOST_FOR_ALL_PAIRS:
        return [(one, other) for one in ends for other in ends if one != other]
    return [pair for at, one in enumerate(ends) for pair in ((ends[at - 1], one), (one, ends[at - 1]))]


def _links(rank: Any, buffers: Any, size: int) -> List[Dict[str, Any]]:
    found = []
    for source, target in pairs(rank.gather(rank.local_number)):
        send = buffers.link(source, target, size // 4)
        seconds = [_timed(send) for _ in _turns(rank, None, least=1)]
        if rank.number == target:
            found.append({"source": source, "bytes": size, "seconds": statistics.median(seconds[1:])})
    return found


def run(
    min_size: int = 4,
    max_size: Optional[int] = None,
    iterations: Optional[int] = None,
    links: bool = True,
    seconds: int = 0,
) -> None:
    signal.alarm(seconds)  # a hang inside NCCL or MPI is one that Horovod does not report
    framework = frameworks.load()
    rank = framework.Rank()
    max_size = max_size or max(min_size, (256 if rank.on_gpu else 16) << 20)
    sizes = list(itertools.takewhile(lambda size: size < max_size, (min_size * _GROWTH**n for n in itertools.count())))
    buffers = framework.Buffers(rank)
    frameworks.say(rank, f"timing {len(sizes) + 1} sizes on {rank.size} ranks")
    measured = [_one_size(rank, buffers, size, iterations) for size in [*sizes, max_size]]
    timed = _links(rank, buffers, max(max_size, _LEAST_LINK_BYTES)) if links and buffers.can_send else []
    notes.send(about=rank.about, sizes=measured, links=timed, links_lacking=links and not buffers.can_send)
    rank.finish()
