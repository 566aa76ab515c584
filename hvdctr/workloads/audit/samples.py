"""What the audit has seen in this process, and when it has seen enough."""

import contextlib
import hashlib
import math
import os
import random
import sys
import threading
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, TypeVar

from .. import notes

STEPS = 8  # of each optimizer
VALUES = 24  # of each variable
BATCH_VALUES = 1024  # of each tensor of a batch
_VARIABLES = 12  # of each optimizer
_EARLY_STEPS = 2
_PATIENCE = 10  # stop waiting for a rarely used optimizer once another has made this many times STEPS

Item = TypeVar("Item")


class Update(NamedTuple):
    """How an optimizer makes a step."""

    api: str  # a key of hvdctr.workloads.reports.findings.FIXES
    optimizer: str = ""
    rate: float = math.nan
    # These two are for an adapter that cannot read the gradients which are applied. None: it cannot tell.
    reduced: Optional[bool] = None  # over the ranks
    factor: Optional[float] = None  # of that gradient to the mean of the ranks' own
    replicas: int = 0  # over which it is reduced, if those are not the ranks
    blind: str = ""  # why it reads no gradients


def evenly(items: Sequence[Item]) -> List[Item]:
    count = min(len(items), _VARIABLES)
    return [items[at * (len(items) - 1) // max(count - 1, 1)] for at in range(count)]


def places(size: int, count: int = VALUES) -> List[int]:
    """Random indexes, the same on every rank. Evenly spaced ones might all fall in one dead unit."""
    return random.Random(size).sample(range(size), min(size, count))


def stride(size: Any) -> Any:
    """For reading a batch. It is odd, so that it does not keep to one column."""
    return size // BATCH_VALUES * 2 + 1


def _listed(values: Any) -> List[float]:
    return [float(f"{each:.9g}") for each in values]  # nine digits hold all of a float32


def _are_own(variables: List[Dict[str, Any]]) -> bool:
    """Whether the gradients that the optimizer gets, as far as they were read, are those of the tape."""
    pairs = [pair for each in variables for pair in zip(each["own"], each["applied"])]
    return all(math.isclose(*pair, rel_tol=1e-3) for pair in pairs)


class Samples:
    def __init__(self) -> None:
        self.active = True
        self.has_framework = self.initialised = False
        # Keras broadcasts after its first call, which may be of many steps. The audit waits for that.
        self.steps_in_a_call = 1
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._optimizers: Dict[Any, Dict[str, Any]] = {}
        self._own: Dict[Any, List[List[float]]] = {}  # by variable: its gradients since its last step
        self._scales: Dict[Any, float] = {}  # by optimizer: what its loss is multiplied by, for float16
        self._batches: List[str] = []
        self._compared = "batches"
        self._sizes: List[int] = []
        self._unseen: Optional[str] = None

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever goes wrong in the audit, the training goes on."""
        try:
            yield
        except Exception as error:
            self.give_up(f"the audit failed on it ({type(error).__name__}: {str(error).strip()[:200]})")

    def give_up(self, why: str) -> None:
        self._unseen = self._unseen or (why if self.active else None)
        self._finish(ended=False)

    def take_init(self) -> None:
        """Note that the process has joined the others. A forked child runs no exit handlers, so it reports at once."""
        self.initialised = True
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._send(ended=False, optimizers=[])

    def take_scale(self, optimizer: Any, scale: float) -> None:
        self._scales[optimizer] = float(scale)

    def take_batch(self, parts: Sequence[Sequence[float]], what: str = "batches") -> None:
        """Some values of each tensor of a batch; or of the `losses`, where the batches cannot be read."""
        if len(self._batches) < STEPS:
            self._batches.append(hashlib.sha256(repr(list(map(_listed, parts))).encode()).hexdigest()[:16])
            self._compared = what

    def take_batch_size(self, size: int) -> None:
        """How many examples go into a step on this rank."""
        if len(self._sizes) < STEPS:
            self._sizes.append(int(size))

    def take_gradients(self, keys: Sequence[Any], values: Sequence[Any]) -> None:
        with self._lock:
            for key, each in zip(keys, values):
                self._own[key] = [*self._own.get(key, [])[-1:], _listed(each)]

    def take_step(
        self,
        optimizer: Any,
        update: Update,
        variables: Sequence[Dict[str, Any]],
        weights: Sequence[Any],
        applied: Sequence[Any] = (),
    ) -> None:
        """Each variable has a `key` in this process, a `label` that is the same on all ranks, and a `name`."""
        with self._lock:
            if not self.active:
                return
            seen = self._optimizers.setdefault(optimizer, {"count": 0, "steps": []})
            seen["count"] += 1
            self._pid, scale, found = os.getpid(), self._scales.get(optimizer, 1), {}
            for each, weight, gradient in zip(variables, weights, applied or [()] * len(weights)):
                own = self._own.pop(each["key"], [])
                found[each["label"]] = {
                    "name": each["name"],
                    "outside": each.get("outside", False),
                    "weights": _listed(weight),
                    "applied": _listed(gradient),
                    "own": [x / scale for x in own[-1]] if own else [],
                    "accumulated": len(own) > 1,
                }
            if update.reduced:  # then what was read is yet to be reduced, and only shows whether it was changed
                update = update._replace(factor=update.factor if _are_own(list(found.values())) else None)
                found = {label: dict(each, applied=[]) for label, each in found.items()}
            waited = max(self.steps_in_a_call, _EARLY_STEPS)
            if len(seen["steps"]) < STEPS and not _EARLY_STEPS < seen["count"] <= waited:
                seen["steps"].append(dict(update._asdict(), number=seen["count"], variables=found))
            complete = all(len(each["steps"]) == STEPS for each in self._optimizers.values())
            if complete or seen["count"] > waited + _PATIENCE * STEPS:
                self._finish(ended=False)

    def at_exit(self) -> None:
        if self.has_framework:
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
        tell(
            ended=ended,
            initialised=self.initialised,
            has_horovod="horovod" in sys.modules,
            raised=None if raised is None else str(raised)[:200],
            unseen=self._unseen,
            optimizers=optimizers,
            batches=self._batches,
            compared=self._compared,
            batch_size=max(self._sizes, key=self._sizes.count, default=None),  # an epoch's last may be smaller
        )


def tell(**fields: Any) -> None:
    with contextlib.suppress(OSError, KeyError):  # a child that has outlived the job, or lost its variables
        notes.send(**fields)
