"""What the ranks use of their host, measured over a second."""

import contextlib
import glob
import time
from pathlib import Path
from typing import Dict, List, Mapping, Optional, Sequence, Tuple

from ..common import facts, proc
from . import places
from .messages import Usage
from .stacks import Reader

_SAMPLES, _SECONDS = 12, 1.0
_GPU_SECONDS = 3


def measure(ranks: Mapping[int, Sequence[int]], reader: Reader) -> Tuple[Dict[int, Usage], Tuple[float, float]]:
    """Each rank's usage, given its processes; and the host's bytes a second, received and sent."""
    started, traffic = time.monotonic(), _traffic()
    cpu = {pid: proc.status(pid).cpu_seconds for pids in ranks.values() for pid in pids}
    waits: Dict[int, List[bool]] = {rank: [] for rank in ranks}
    for sample in range(1, _SAMPLES + 1):
        for rank, pids in ranks.items():
            stack = next(
                (each.threads[0] for each in (reader.process(pid, False) for pid in pids) if each.threads), None
            )
            waits[rank] += [places.is_in_collective(stack)] if stack else []
        time.sleep(max(started + sample * _SECONDS / _SAMPLES - time.monotonic(), 0))
    cpu = {pid: max(proc.status(pid).cpu_seconds - before, 0) for pid, before in cpu.items()}
    seconds, now = time.monotonic() - started, _traffic()
    found = {
        rank: Usage(
            round(100 * sum(map(cpu.__getitem__, pids)) / seconds, 1),
            sum(map(_memory, pids)),
            round(sum(waits[rank]) / len(waits[rank]), 2) if waits[rank] else None,
        )
        for rank, pids in ranks.items()
    }
    for rank, (percent, size) in _gpus(ranks).items():
        found[rank] = found[rank]._replace(gpu_percent=percent, gpu_memory_bytes=size)
    return found, (max(now[0] - traffic[0], 0) / seconds, max(now[1] - traffic[1], 0) / seconds)


def _memory(pid: int) -> int:
    """Its share of what it has in common with others, such as a data loader's workers with their parent."""
    return proc.counts(pid, "smaps_rollup").get("Pss", 0) * 1024 or proc.status(pid).memory_bytes


def _traffic() -> Tuple[int, int]:
    """Bytes received and sent. A bond, a VLAN or a bridge would count its cards' bytes again."""
    received = sent = 0
    for line in Path("/proc/net/dev").read_text().splitlines()[2:]:
        name, _, numbers = line.strip().rpartition(":")
        if name != "lo" and not glob.glob(f"/sys/class/net/{glob.escape(name)}/lower_*"):
            received, sent = received + int(numbers.split()[0]), sent + int(numbers.split()[8])
    for folder in glob.glob("/sys/class/infiniband/*/ports/*/counters"):
        with contextlib.suppress(OSError, ValueError):  # in words of four bytes
            received += 4 * int(Path(folder, "port_rcv_data").read_text())
            sent += 4 * int(Path(folder, "port_xmit_data").read_text())
    return received, sent


def _gpus(ranks: Mapping[int, Sequence[int]]) -> Dict[int, Tuple[Optional[float], Optional[int]]]:
    """The mean use of each rank's GPUs, and their used memory. Local ranks are taken to share them out in order."""
    rows = facts.query_gpus("index,uuid,utilization.gpu,memory.used", ",nounits", _GPU_SECONDS)[0]
    by_uuid, found = {row[1]: row for row in rows}, {}
    variables = {rank: proc.environment(pids[0]).get("CUDA_VISIBLE_DEVICES") for rank, pids in sorted(ranks.items())}
    for rank, listed in variables.items():
        seen = list(by_uuid) if listed is None else facts.visible(listed, {row[0]: row[1] for row in rows})
        sharing = [other for other, theirs in variables.items() if theirs == listed]
        at = sharing.index(rank) % max(len(seen), 1)
        own = [by_uuid[each] for each in (seen if len(sharing) == 1 else seen[at : at + 1]) if each in by_uuid]
        uses, sizes = ([int(row[column]) for row in own if row[column].isdigit()] for column in (2, 3))
        found[rank] = (sum(uses) / len(uses) if uses else None), (sum(sizes) << 20 if sizes else None)
    return found
