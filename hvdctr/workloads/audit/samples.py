"""What the audit has seen in this process, and when it has seen enough."""

import contextlib
import os
import sys
import threading
from typing import Any, Dict, Iterator, List, Optional

from .. import notes

STEPS = 8  # of each optimizer
_EARLY_STEPS = 2
_PATIENCE = 10  # stop waiting for a rarely used optimizer once another has made this many times STEPS


def _listed(values: Any) -> List[float]:
    return [float(f"{each:.9g}") for each in values]  # nine digits hold all of a float32


class Samples:
    def __init__(self) -> None:
        self.active = True
        self.uses_tensorflow = self.initialised = False
        # Keras broadcasts after its first call, which may be of many steps. The audit waits for that.
        self.steps_in_a_call = 1
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._optimizers: Dict[int, Dict[str, Any]] = {}
        self._own: Dict[int, List[List[float]]] = {}  # by variable: its gradients since its last step
        self._scales: Dict[int, float] = {}  # by optimizer: what its loss is multiplied by, for float16
        self._batches: List[str] = []
        self._unseen: Optional[str] = None

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever goes wrong in the audit, the training goes on."""
        try:
            yield
        except Exception as error:
            self.give_up(f"the audit failed on it ({type(error).__name__}: {str(error).strip()[:200]})")

    def give_up(self, why: str) -> None:
        self._unseen = self._unseen or why
        self._finish(ended=False)

    def take_init(self) -> None:
        """Note a call of hvd.init(). A forked child runs no exit handlers, so it reports the call at once."""
        self.initialised = True
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._send(ended=False, optimizers=[])

    def take_scale(self, optimizer: int, scale: float) -> None:
        self._scales[optimizer] = float(scale)

    def take_batch(self, digest: str) -> None:
        if len(self._batches) < STEPS:
            self._batches.append(digest)

    def take_gradients(self, keys: List[int], values: List[Any]) -> None:
        with self._lock:
            for key, each in zip(keys, values):
                self._own[key] = [*self._own.get(key, [])[-1:], _listed(each)]

    def take_step(
        self, optimizer: int, variables: List[Dict[str, Any]], rate: float, weights: List[Any], applied: List[Any]
    ) -> None:
        with self._lock:
            seen = self._optimizers.setdefault(optimizer, {"count": 0, "steps": []})
            seen["count"] += 1
            self._pid, scale, found = os.getpid(), self._scales.get(optimizer, 1), {}
            for each, weight, gradient in zip(variables, weights, applied):
                own = self._own.pop(each["key"], [])
                found[each["label"]] = {"name": each["name"], "weights": _listed(weight), "applied": _listed(gradient)}
                found[each["label"]].update(own=[x / scale for x in own[-1]] if own else [], accumulated=len(own) > 1)
            waited = max(self.steps_in_a_call, _EARLY_STEPS)
            if len(seen["steps"]) < STEPS and not _EARLY_STEPS < seen["count"] <= waited:
                seen["steps"].append({"number": seen["count"], "rate": float(rate), "variables": found})
            complete = all(len(each["steps"]) == STEPS for each in self._optimizers.values())
            if complete or seen["count"] > waited + _PATIENCE * STEPS:
                self._finish(ended=False)

    def at_exit(self) -> None:
        if self.uses_tensorflow:
            self._finish(ended=True)

    def _finish(self, ended: bool) -> None:
        """A process whose steps cannot be seen reports again at its end, since it may yet call hvd.init()."""
        with self._lock:
            due = self.active or (ended and bool(self._unseen))
            self.active = False
            optimizers = [each["steps"] for each in self._optimizers.values()]
            self._optimizers, self._own = {}, {}
        if due and os.getpid() == self._pid:
            self._send(ended, optimizers)

    def _send(self, ended: bool, optimizers: List[Any]) -> None:
        raised = getattr(sys, "last_value", None)
        with contextlib.suppress(OSError, KeyError):  # a child that has outlived the job, or lost its variables
            notes.send(
                ended=ended,
                initialised=self.initialised,
                raised=None if raised is None else str(raised)[:200],
                unseen=self._unseen,
                optimizers=optimizers,
                batches=self._batches,
            )
