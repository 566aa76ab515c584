"""`bench allreduce`: times Horovod's allreduce by message size, checks every result, and times the links."""

import itertools
import signal
import statistics
import time
from typing import Any, Dict, Iterator, List, Optional, Tuple

from . import notes
from .rank import Rank

_GROWTH = 4
_SECONDS = 0.5  # for one size, or one link
_LEAST_TIMES, _MOST_TIMES = 3, 100
_MOST_FOR_ALL_PAIRS = 8
_LEAST_LINK_BYTES = 1 << 20


def _turns(rank: Rank, exactly: Optional[int], least: int = _LEAST_TIMES) -> Iterator[int]:
    """Count the repeats of a timing. Ranks start each together, and rank 0 decides when to stop. Turn 0 warms up."""
    started = time.perf_counter()
    for turn in itertools.count():
        started = time.perf_counter() if turn == 1 else started
        enough = turn > least and (turn > _MOST_TIMES or time.perf_counter() > started + _SECONDS)
        if rank.gather(turn > exactly if exactly else enough)[0]:
            return
        yield turn


def _timed(rank: Rank, operation: Any, given: Optional[Dict[Any, Any]] = None) -> float:
    started = time.perf_counter()
    rank.session.run(operation, given)
    return time.perf_counter() - started


class _Buffers:
    """The variables to send and receive, of any length, and the operations that fill, reduce and check them."""

    def __init__(self, rank: Rank) -> None:
        tf = rank.tf
        self.count, self.turn = (tf.placeholder(tf.int64, []) for _ in range(2))  # int32 would stay on the host
        self.sent, self.received = (tf.Variable([0.0], shape=[None]) for _ in range(2))
        # Small whole numbers, whose sum is exact in any order. Each turn has others, so a stale result is wrong.
        pattern = tf.cast((tf.range(self.count, dtype=tf.int64) + self.turn) % 7 + 1, tf.float32)
        self.fill = self.sent.assign(pattern * (rank.number % 8 + 1), read_value=False)
        self.reduce = self.received.assign(rank.hvd.allreduce(self.sent.value(), op=rank.hvd.Sum), read_value=False)
        expected = pattern * sum(number % 8 + 1 for number in range(rank.size))
        self.wrong = tf.count_nonzero(tf.not_equal(self.received, expected))


def _one_size(rank: Rank, buffers: _Buffers, size: int, iterations: Optional[int]) -> Dict[str, Any]:
    seconds, wrong = [], 0
    given = {buffers.count: size // 4, buffers.turn: 0}
    rank.session.run(buffers.fill, given)
    for turn in _turns(rank, iterations):
        seconds.append(_timed(rank, buffers.reduce))
        if rank.session.run(buffers.wrong, given):
            wrong += 1
        given[buffers.turn] = turn + 1
        rank.session.run(buffers.fill, given)
    return {"bytes": size, "seconds": statistics.median(seconds[1:]), "checked": len(seconds), "wrong": wrong}


def pairs(local_ranks: List[int]) -> List[Tuple[int, int]]:
    """The links to time: between the hosts' first ranks, or a single host's ranks. If they are many, only a ring."""
    ends = [number for number, local in enumerate(local_ranks) if local == 0]
    ends = ends if len(ends) > 1 else list(range(len(local_ranks)))
    if len(ends) <= _MOST_FOR_ALL_PAIRS:
        return [(one, other) for one in ends for other in ends if one != other]
    return [pair for at, one in enumerate(ends) for pair in ((ends[at - 1], one), (one, ends[at - 1]))]


def _links(rank: Rank, buffers: _Buffers, size: int) -> List[Dict[str, Any]]:
    """An alltoall in which only one rank sends, to one other: so it takes the path that training takes."""
    tf, count = rank.tf, size // 4
    shares = tf.placeholder(tf.int32, [rank.size])
    # The result must be used, or TensorFlow would leave the alltoall out.
    arrived = tf.nest.flatten(rank.hvd.alltoall(buffers.sent.value(), splits=shares))[0]
    send = buffers.received.assign(arrived, read_value=False)
    found = []
    for source, target in pairs(rank.gather(rank.hvd.local_rank())):
        own = [count if rank.number == source and number == target else 0 for number in range(rank.size)]
        rank.session.run(buffers.fill, {buffers.count: sum(own), buffers.turn: 0})
        seconds = [_timed(rank, send, {shares: own}) for _ in _turns(rank, None, least=1)]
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
    rank = Rank()
    max_size = max_size or max(min_size, (256 if rank.on_gpu else 16) << 20)
    sizes = list(itertools.takewhile(lambda size: size < max_size, (min_size * _GROWTH**n for n in itertools.count())))
    buffers = _Buffers(rank)
    rank.session.run(rank.tf.global_variables_initializer())
    rank.say(f"timing {len(sizes) + 1} sizes on {rank.size} ranks")
    measured = [_one_size(rank, buffers, size, iterations) for size in [*sizes, max_size]]
    can_time_links = hasattr(rank.hvd, "alltoall")  # since Horovod 0.20
    timed = _links(rank, buffers, max(max_size, _LEAST_LINK_BYTES)) if links and can_time_links else []
    notes.send(about=rank.about, sizes=measured, links=timed, links_lacking=links and not can_time_links)
    rank.gather()
