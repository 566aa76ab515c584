"""Comparing the ranks' samples of an optimizer's first steps."""

import math
from typing import Any, Dict, Iterator, List, Optional, Sequence, Tuple

from .wording import Finding, finding, numbered

Step = Dict[str, Any]
Steps = Sequence[Sequence[Step]]  # of one optimizer, by rank

NOTHING = "anything of an optimizer whose variables differ between ranks or steps"
_ROUNDING = 1e-5  # by which one computation may differ between two devices
_SAME_GRADIENT = 1e-3  # a GPU sums in no fixed order
_PROPORTIONAL = 0.05  # allows for float16 compression


def _length(values: Sequence[float]) -> float:
    return math.sqrt(sum(each * each for each in values))


def _minus(one: Sequence[float], other: Sequence[float]) -> List[float]:
    return [a - b for a, b in zip(one, other)]


def differ(one: Sequence[float], other: Sequence[float], share: float = _ROUNDING) -> bool:
    """Whether two vectors differ by more than this share of the first one's length. Never true of a NaN."""
    return _length(_minus(one, other)) > share * _length(one)


def _joined(step: Step, kind: str) -> List[float]:
    """A step's `own` or `applied` gradients as one vector, of the variables that have both."""
    variables = [each for _, each in sorted(step["variables"].items())]
    return [value for each in variables if len(each["own"]) == len(each["applied"]) for value in each[kind]]


def _history(own: Sequence[Step], first: Sequence[Step], label: str) -> Optional[Tuple[str, int]]:
    """How a variable differs from rank 0's (`drifted`, `apart` or `apart and drifting`) and at which step, or None."""
    mine, theirs = ([step["variables"][label] for step in each] for each in (own, first))
    weights = [(a["weights"], b["weights"]) for a, b in zip(mine, theirs)]
    # Early in a warm-up, drift is as small as rounding. Different gradients at every step tell the two apart.
    unaveraged = all(differ(a["applied"], b["applied"], _SAME_GRADIENT) for a, b in zip(mine, theirs))
    share, (my_last, their_last) = 0 if unaveraged else _ROUNDING, weights[-1]
    # Looking at all steps allows for a rank that made an extra one, as some do to build an optimizer's state.
    if not all(differ(my_last, b, share) and differ(a, their_last, share) for a, b in weights):
        return None
    agreed = [at for at, (a, b) in enumerate(weights) if not differ(a, b, share)]
    if agreed:
        return "drifted", own[agreed[-1]]["number"]
    moves = _minus(my_last, weights[-2][0]), _minus(their_last, weights[-2][1])
    moved_apart = differ(*moves, 0.1) and differ(mine[-2]["applied"], theirs[-2]["applied"], _SAME_GRADIENT)
    return "apart and drifting" if moved_apart else "apart", own[-2]["number"]


def _drift(steps: Steps, ranks: List[int], name: str, number: int) -> Finding:
    at = [step["number"] for step in steps[0]].index(number)
    mine, theirs = steps[ranks[0]][at], steps[0][at]
    fact = f"the weights drift apart: step {number} moved {name} differently on {numbered(ranks)} than on rank 0"
    gradients = ([each["applied"] for _, each in sorted(step["variables"].items())] for step in (mine, theirs))
    if any(differ(a, b, _SAME_GRADIENT) for a, b in zip(*gradients)):
        fix = (
            "the ranks apply different gradients. Give model.compile an hvd.DistributedOptimizer; in a loop of "
            "your own, take the gradients from an hvd.DistributedGradientTape"
        )
    elif differ([mine["rate"]], [theirs["rate"]]):
        fix = f"give all ranks one learning rate; they have {mine['rate']:.4g} and {theirs['rate']:.4g}"
    else:
        fix = "their gradients are the same: broadcast the optimizer's variables too"
    return finding("warning", "drift", fact, fix)


def _weights(steps: Steps) -> Iterator[Finding]:
    apart: Dict[int, str] = {}
    drifted: Dict[int, Tuple[str, int]] = {}
    for rank, own in enumerate(steps[1:], 1):
        for label, variable in own[0]["variables"].items():
            how, number = _history(own, steps[0], label) or ("", 0)
            if how.startswith("apart"):
                apart.setdefault(rank, variable["name"])
            if "drift" in how:
                drifted.setdefault(rank, (variable["name"], number))
    if apart:
        fact = f"the ranks start from different weights: {apart[min(apart)]} on {numbered(apart)} is not rank 0's, "
        fact += f"neither at first nor at step {steps[0][-1]['number']}"
        fix = "add hvd.callbacks.BroadcastGlobalVariablesCallback(0), or call hvd.broadcast_variables after step 1"
        yield finding("warning", "no-broadcast", fact, fix)
    if drifted:
        yield _drift(steps, sorted(drifted), *drifted[min(drifted)])


def _twins(steps: Steps) -> List[int]:
    """The ranks whose own gradients are another's at every step. The first is left out: a broadcast may follow it."""
    own = [[_joined(step, "own") for step in each[1:] or each] for each in steps]
    telling = [at for at in range(len(own[0])) if all(0 < _length(each[at]) < math.inf for each in own)]
    if not telling:
        return []
    order = sorted(range(len(own)), key=lambda rank: _length(own[rank][telling[0]]))  # twins are then close by
    found = set()
    for at, one in enumerate(order):
        for other in order[at + 1 : at + 9]:
            if not any(differ(own[one][step], own[other][step], _SAME_GRADIENT) for step in telling):
                found |= {one, other}
    return sorted(found)


def unsharded(what: str) -> Finding:
    fix = "give each rank its own data, as with dataset.shard(hvd.size(), hvd.rank()), before any shuffle"
    return finding("warning", "unsharded", f"the data is not sharded: {what}", fix)


def _factor(steps: Steps) -> Optional[float]:
    """The applied gradient over the mean of the ranks' own, if that is one number at all steps."""
    factors = []
    for across in zip(*steps):
        applied, owns = _joined(across[0], "applied"), [_joined(step, "own") for step in across]
        mean = [sum(each) / len(owns) for each in zip(*owns)]
        accumulated = any(each["accumulated"] for each in across[0]["variables"].values())
        if not accumulated and 0 < _length(mean) < math.inf and math.isfinite(_length(applied)):
            factors.append(sum(a * b for a, b in zip(applied, mean)) / _length(mean) ** 2)
            if differ(applied, [factors[-1] * each for each in mean], _PROPORTIONAL):
                return None
    return factors[0] if factors and not any(differ(factors[:1], [each], _PROPORTIONAL) for each in factors) else None


def judge(steps: Steps) -> Tuple[List[Finding], List[str]]:
    """The faults of one optimizer's steps, and what could not be told from them."""
    count, size = min(map(len, steps)), len(steps)
    steps = [each[:count] for each in steps]
    if len({tuple(sorted(step["variables"])) for each in steps for step in each}) > 1:
        return [], [NOTHING]
    findings = list(_weights(steps)) if count > 1 else []
    untold = [] if count > 2 else ["whether the weights stay together, from so few steps"]
    if not all(any(_joined(step, "own") for step in each) for each in steps):
        untold.append("whether gradients are the same or summed, since no GradientTape was seen to make them")
        return findings, untold
    twins, factor = _twins(steps), _factor(steps)
    if twins:
        findings.append(unsharded(f"{numbered(twins)} compute the same gradients as another rank"))
    if factor and not differ([size], [factor], _PROPORTIONAL):
        fact = f"the gradients are summed, not averaged, so each step is {size} times as large as their mean"
        fix = "leave out op=hvd.Sum or average=False, unless the loss is already divided by the global batch"
        findings.append(finding("warning", "summed", fact, fix))
    elif (not factor or differ([1], [factor], _PROPORTIONAL)) and all(each["name"] != "drift" for each in findings):
        untold.append("whether gradients are summed, since they are scaled, clipped or accumulated on their way")
    return findings, untold
