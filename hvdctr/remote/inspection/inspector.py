"""A worker's part in looking inside its job: it answers the controller, and tells it when the ranks are still.

All reading of processes is done in threads, since a hung file system can block it, and output must still flow.
"""

import contextlib
import math
import socket
import threading
import time
from pathlib import Path
from typing import Any, Callable, Dict, List, Mapping, Optional, Set

from ..common import proc, reaper, wire
from . import ras, stacks, usage
from .commands import Command
from .messages import Attach, Enter, Input, Left, Look, RankView, Routed, Still, Taken, View
from .progress import RankProgress
from .pythons import Pythons
from .stdin import RankInput

_SHORTEST_LOOK_SECONDS = 0.5


class Inspector:
    def __init__(
        self,
        folder: Path,
        handover: socket.socket,
        rank_input: Optional[RankInput],
        shells: Callable[[], Mapping[int, int]],
        wrote_at: Mapping[int, float],
        send: Callable[[Any, bytes], None],
    ) -> None:
        """`shells` gives the process that waits for each rank, and `wrote_at` the time of each one's last output."""
        self._folder, self._shells, self._wrote_at, self._send = folder, shells, wrote_at, send
        self._pythons = Pythons(handover)
        self._rank_input = rank_input
        self._ranks: Dict[int, RankProgress] = {}
        self._commands: Dict[int, Command] = {}
        self._attached: Set[int] = set()
        self._sources = stacks.Sources()
        self._looking, self._looked_at = threading.Lock(), 0.0

    def review(self) -> None:
        """Call this every few seconds."""
        if not self._looking.locked():
            with contextlib.suppress(RuntimeError):  # the job has used up the limit on threads
                threading.Thread(target=self._report_stillness, daemon=True).start()

    def take(self, routed: Routed, data: bytes) -> None:
        """What cannot be done is the client's failure, and never the job's."""
        client, message = routed

        def answer(reply: Any, more: bytes = b"") -> None:
            self._send(Routed(client, reply), more)

        try:
            self._obey(client, message, data, answer)
        except (OSError, RuntimeError) as error:
            if not isinstance(message, Look):  # for which the host counts as silent
                answer(
                    wire.Failure(f"the worker cannot do that: {error}", "see to its disk, and its limit on processes")
                )

    def _obey(self, client: int, message: Any, data: bytes, answer: Callable[..., None]) -> None:
        if isinstance(message, Look):
            threading.Thread(target=lambda: answer(self._view(message.what)), daemon=True).start()
        elif isinstance(message, Enter):
            shell, pids = self._shells().get(message.rank), self._running().get(message.rank)
            if shell and pids:
                self._commands[client] = Command(message, shell, pids[0], self._folder, f"command-{client}", answer)
            else:
                answer(wire.Failure(f"rank {message.rank} has ended", "choose another with --rank"))
        elif isinstance(message, Attach) and self._rank_input:
            self._attached.add(client)
        elif isinstance(message, Attach):
            answer(wire.Failure("the job takes no input", "start it with --stdin"))
        elif client in self._commands:
            self._commands[client].take(message, data)
            if isinstance(message, Left):
                del self._commands[client]
        elif isinstance(message, Input) and self._rank_input and client in self._attached:
            self._rank_input.put(data, lambda: answer(Taken()))

    def _running(self) -> Dict[int, List[int]]:
        """The processes of each rank that has started its command, and has not ended."""
        family = reaper.children_by_parent()
        found = {rank: (shell, reaper.descendants(shell, family)) for rank, shell in self._shells().items()}
        return {
            rank: pids
            for rank, (shell, pids) in found.items()
            if pids and proc.read(pids[0], "cmdline") != proc.read(shell, "cmdline")
        }

    def _look(self, running: Mapping[int, List[int]]) -> None:
        with self._looking:
            if time.monotonic() > self._looked_at + _SHORTEST_LOOK_SECONDS:
                self._ranks = {rank: self._ranks.get(rank) or RankProgress(self._pythons) for rank in running}
                for rank, pids in running.items():
                    self._ranks[rank].look(pids)
                self._looked_at = time.monotonic()

    def _still_seconds(self, rank: int) -> float:
        """Up to the last look."""
        known = self._ranks.get(rank)
        return max(self._looked_at - max(known.moved_at, self._wrote_at.get(rank, 0)), 0) if known else 0

    def _report_stillness(self) -> None:
        self._look(self._running())
        ranks = dict(self._ranks)
        seconds = min(map(self._still_seconds, ranks), default=math.inf)
        self._send(Still(seconds, any(each.has_python for each in ranks.values())), b"")

    def _view(self, what: str) -> View:
        running, reader = self._running(), stacks.Reader(self._pythons, self._sources)
        if what == "ranks":
            return View([RankView(rank, 0) for rank in running])
        if what == "usage":
            self._look(running)
            used, network = usage.measure(running, reader)
            self._look(running)
            return View([each._replace(usage=used[each.rank]) for each in self._views(running, reader)], network)
        everyone = [pid for pids in running.values() for pid in pids]
        return View(self._views(running, reader), nccl=ras.status(everyone) if 0 in running else "")

    def _views(self, running: Mapping[int, List[int]], reader: stacks.Reader) -> List[RankView]:
        return [RankView(rank, self._still_seconds(rank), reader.processes(pids)) for rank, pids in running.items()]
