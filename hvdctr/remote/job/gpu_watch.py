"""Whether a worker's ranks, which have loaded a framework, make any use of a GPU."""

import threading
from typing import Dict, List, Optional

from ..common import facts, proc

_LOOKS = 9
_TENSORFLOW = rb"/libtensorflow_framework"
_FRAMEWORK = _TENSORFLOW + rb"|/libtorch_python|/jaxlib/"
_CONTEXT_MIB = 100  # less than any CUDA context takes


class GpuWatch:
    def __init__(self) -> None:
        self._looks_left = _LOOKS
        self._idle: List[int] = []

    def look(self, ranks: Dict[int, List[int]]) -> Optional[int]:
        """Call this every few seconds with each rank's processes. Returns a rank, once, if none uses a GPU."""
        computing = [rank for rank, pids in ranks.items() if self._looks_left and _any_maps(pids, _FRAMEWORK)]
        if computing:
            self._looks_left -= 1
            if not self._looks_left:
                self._judge(computing[0], [pid for pids in ranks.values() for pid in pids])
        return self._idle.pop() if self._idle else None

    def _judge(self, rank: int, pids: List[int]) -> None:
        if not any(map(proc.has_opened_a_gpu, pids)):
            self._idle.append(rank)
        elif _any_maps(pids, _TENSORFLOW):  # which opens the GPUs even if it then finds that it cannot use them
            threading.Thread(target=self._ask_for_memory, args=(rank,), daemon=True).start()

    def _ask_for_memory(self, rank: int) -> None:
        rows = facts.query_gpus("index,memory.used", ",nounits")[0]
        if rows and all(used.isdigit() and int(used) < _CONTEXT_MIB for _, used in rows):
            self._idle.append(rank)


def _any_maps(pids: List[int], pattern: bytes) -> bool:
    return any(proc.maps(pid, pattern) for pid in pids)
