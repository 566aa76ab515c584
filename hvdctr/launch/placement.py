"""Which ranks run where."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from hvdctr.cluster.hosts import MOST_SLOTS, Host
from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.launch.spec import JobSpec

IDLE_FIX = "raise -np, or give the first hosts fewer slots"


@dataclass(frozen=True)
class Placement:
    host: str
    slots: int
    ranks: tuple[int, ...]


def _per_host(map_by: str) -> int | None:
    found = re.match(r"ppr:([0-9]{1,4}):node", map_by, re.IGNORECASE)
    return int(found[1]) if found else None


def slots_of(job: JobSpec, hosts: Sequence[Host], gpus: Sequence[int] | None = None) -> list[tuple[str, int]]:
    """Each host's label and slots, given how many GPUs each has, if that is known.

    A host that was named without slots has one for each GPU. Without GPUs, it has an even share of -np.
    """
    if per_host := _per_host(job.map_by):
        return [(host.label, _slots_for(per_host, job, host)) for host in hosts]
    counts = gpus or [0] * len(hosts)
    known = [_known_slots(job, host, count) for host, count in zip(hosts, counts, strict=True)]
    left = 0 if job.elastic and gpus else (job.ranks or 0) - sum(filter(None, known))
    shares = iter(_shares(left, known.count(None)))
    slots = [
        max(min(next(shares), MOST_SLOTS), host.slots_without_gpus) if count is None else count
        for host, count in zip(hosts, known, strict=True)
    ]
    if job.oversubscribe:
        extra = iter(_shares((job.ranks or 0) - sum(slots), sum(map(bool, slots))))
        slots = [count and min(count + next(extra), MOST_SLOTS) for count in slots]
    return [(host.label, count) for host, count in zip(hosts, slots, strict=True)]


def _known_slots(job: JobSpec, host: Host, gpus: int) -> int | None:
    if host.slots is None or (host.slots == 1 and job.torchrun and job.torchrun.per_gpu):  # that is torchrun's own
        return gpus or None
    return min(host.slots, gpus) if gpus and host.slots_are_cpus else host.slots


def _shares(total: int, count: int) -> list[int]:
    """As even as can be, with the larger ones first."""
    return [(max(total, 0) + count - 1 - index) // count for index in range(count)]


def _slots_for(per_host: int, job: JobSpec, host: Host) -> int:
    may_exceed = job.oversubscribe or (job.torchrun and host.slots == 1)  # that slot is torchrun's own
    if host.slots and host.slots < min(per_host, job.ranks or per_host) and not may_exceed:
        fact = f"{host.label} is to run {per_host} ranks, but has only {host.slots} slots"
        raise UsageError(fact, f"write {host.label}:{per_host}, or add --oversubscribe")
    return 0 if host.slots == 0 else per_host


def place(
    slots: Sequence[tuple[str, int]],
    count: int | None,
    map_by: str = "slot",
    rank_by: str | None = None,
    flag: str = "-np",
) -> list[Placement]:
    """Where mpirun will put the ranks. Without a count, every slot gets one.

    They fill the hosts in order, and are numbered so. A mapping or a ranking by `node` deals them out instead.
    """
    total = sum(number for _, number in slots)
    count = count or total
    if count > total:
        listed = ",".join(f"{host}:{number}" for host, number in slots[:8]) + (",…" if len(slots) > 8 else "")
        more = "raise -N" if _per_host(map_by) else "give more, as in a:4"
        raise UsageError(f"{flag} is {count}, but {listed} has only {total} slots", f"lower {flag}, or {more}")
    every_slot = [(slot, index) for index, (_, number) in enumerate(slots) for slot in range(number)]
    if map_by.lower().startswith("node"):
        every_slot.sort()
    is_dealt_out = (rank_by or map_by).lower().startswith("node")
    taken = sorted(every_slot[:count], key=lambda each: each if is_dealt_out else each[::-1])
    ranks: list[list[int]] = [[] for _ in slots]
    for rank, (_, index) in enumerate(taken):
        ranks[index].append(rank)
    return [Placement(host, number, tuple(own)) for (host, number), own in zip(slots, ranks, strict=True)]


def is_foreseeable(map_by: str) -> bool:
    """Whether `place` is right for this --map-by. Others depend on the hosts' sockets, or on a file."""
    return not re.match(r"ppr:(?![0-9]+:node)|seq|rankfile|dist|.*span", map_by, re.IGNORECASE)


def idle(placements: Sequence[Placement], map_by: str) -> tuple[str, ...]:
    return tuple(each.host for each in placements if each.slots and not each.ranks and is_foreseeable(map_by))


def for_job(job: JobSpec, slots: Sequence[tuple[str, int]]) -> list[Placement]:
    """As `place`, with a warning of idle hosts. An elastic job has none, since it grows into all slots."""
    placements = place(slots, job.ranks, job.map_by, job.rank_by)
    if not job.elastic and "idle" not in job.skipped_checks and (hosts := idle(placements, job.map_by)):
        report.warn(f"-np {job.ranks} leaves {', '.join(hosts)} idle", IDLE_FIX)
    return placements
