"""Which ranks run where."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.launch.spec import JobSpec

IDLE_FIX = "raise -np, or give the first hosts fewer slots"


@dataclass(frozen=True)
class Placement:
    host: str
    slots: int
    ranks: tuple[int, ...]


def place(
    slots: Sequence[tuple[str, int]], count: int | None, map_by: str = "slot", flag: str = "-np"
) -> list[Placement]:
    """Where mpirun will put the ranks. Without a count, every slot gets one.

    They fill the hosts in order, unless the mapping is `node`, which deals them out, or `ppr:N:node`.
    """
    per_node = re.match(r"ppr:([0-9]{1,4}):node", map_by, re.IGNORECASE)
    slots = [(host, min(number, int(per_node[1]))) for host, number in slots] if per_node else slots
    total = sum(number for _, number in slots)
    count = count or total
    if count > total:
        listed = ",".join(f"{host}:{number}" for host, number in slots[:8]) + (",…" if len(slots) > 8 else "")
        raise UsageError(
            f"{flag} is {count}, but {listed} has only {total} slots", f"lower {flag}, or give more, as in a:4"
        )
    every_slot = [(slot, index) for index, (_, number) in enumerate(slots) for slot in range(number)]
    if map_by.lower().startswith("node"):
        every_slot.sort()
    ranks: list[list[int]] = [[] for _ in slots]
    for rank, (_, index) in enumerate(every_slot[:count]):
        ranks[index].append(rank)
    return [Placement(host, number, tuple(own)) for (host, number), own in zip(slots, ranks, strict=True)]


def is_foreseeable(map_by: str) -> bool:
    """Whether `place` is right for this --map-by. Others depend on the hosts' sockets, or on a file."""
    return not re.match(r"ppr:(?![0-9]+:node)|seq|rankfile|dist|.*span", map_by, re.IGNORECASE)


def idle(placements: Sequence[Placement], map_by: str) -> tuple[str, ...]:
    return tuple(each.host for each in placements if each.slots and not each.ranks and is_foreseeable(map_by))


def for_job(job: JobSpec, slots: Sequence[tuple[str, int]]) -> list[Placement]:
    """As `place`, with a warning of idle hosts. An elastic job has none, since it grows into all slots."""
    placements = place(slots, job.ranks, job.map_by)
    if not job.elastic and "idle" not in job.skipped_checks and (hosts := idle(placements, job.map_by)):
        report.warn(f"-np {job.ranks} leaves {', '.join(hosts)} idle", IDLE_FIX)
    return placements
