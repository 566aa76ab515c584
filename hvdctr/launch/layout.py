"""Which ranks run where."""

from collections.abc import Sequence
from dataclasses import dataclass

from hvdctr.core import report
from hvdctr.core.errors import UsageError


@dataclass(frozen=True)
class Placement:
    host: str
    slots: int
    ranks: tuple[int, ...]


def place(slots: Sequence[tuple[str, int]], count: int | None) -> list[Placement]:
    """Ranks fill the hosts in order, as under mpirun's `-map-by slot`. Without a count, every slot gets one."""
    total = sum(number for _, number in slots)
    count = count or total
    if count > total:
        listed = ",".join(f"{host}:{number}" for host, number in slots[:8]) + (",…" if len(slots) > 8 else "")
        raise UsageError(f"-np is {count}, but {listed} has only {total} slots", "lower -np, or give more, as in a:4")
    placements, first = [], 0
    for host, number in slots:
        placements.append(Placement(host, number, tuple(range(first, min(first + number, count)))))
        first += number
    return placements


def warn_of_idle(placements: Sequence[Placement]) -> None:
    if idle := [each.host for each in placements if each.slots and not each.ranks]:
        count = sum(len(each.ranks) for each in placements)
        report.warn(f"-np {count} leaves {', '.join(idle)} idle", "raise -np, or give the first hosts fewer slots")
