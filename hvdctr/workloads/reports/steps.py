"""Comparing the ranks' samples of an optimizer's first steps."""

import math
from typing import Any, Dict, List, Optional, Sequence, Tuple

from .findings import FIXES, fault
from .wording import Finding, finding, numbered

Step = Dict[str, Any]
Steps = Sequence[Sequence[Step]]  # of one optimizer, by rank

START, TOGETHER = "the ranks start from the same weights", "the weights stay together"
AVERAGED = "the gradients are averaged"
_ROUNDING = 1e-5  # by which one computation may differ between two devices
_SAME_GRADIENT = 1e-3  # a GPU sums in no fixed order
_PROPORTIONAL = 0.05  # allows for float16 compression


class Verdict:
    def __init__(self) -> None:
        self.findings: List[Finding] = []
        self.checked: List[str] = []
        self.untold: List[str] = []  # each completes "it cannot tell"
        self.factor: Optional[float] = None  # of the applied gradient to the mean of the ranks' own
        self.gradients_differ = False  # between all ranks, before they are reduced


def _length(values: Sequence[float]) -> float:
    return math.sqrt(sum(each * each for each in values))


def _minus(one: Sequence[float], other: Sequence[float]) -> List[float]:
    return [a - b for a, b in zip(one, other)]


def differ(one: Sequence[float], other: Sequence[float], share: float = _ROUNDING) -> bool:
    """Whether two vectors differ by more than this share of the first one's length. Never true of a NaN."""
    return _length(_minus(one, other)) > share * _length(one)


def _joined(step: Step, kind: str) -> List[float]:
    """A step's `own` or `applied` gradients as one vector, of the variables whose two can be compared."""
    variables = [each for _, each in sorted(step["variables"].items()) if not each["outside"]]
    has_applied = any(each["applied"] for each in variables)
    return [x for each in variables if len(each["own"]) == len(each["applied"]) or not has_applied for x in each[kind]]


def _all_weights(step: Step) -> List[float]:
    return [value for _, each in sorted(step["variables"].items()) for value in each["weights"]]


def _is_unreduced(mine: Step, theirs: Step, label: str) -> bool:
    """Whether two ranks apply different gradients to a variable."""
    one, other = (step["variables"][label]["applied"] for step in (mine, theirs))
    return differ(one, other, _SAME_GRADIENT) if one else mine["reduced"] is False


def _history(own: Sequence[Step], first: Sequence[Step], label: str) -> Optional[Tuple[str, int]]:
    """How a variable differs from rank 0's (`drifted`, `apart` or `apart and drifting`) and at which step, or None."""
    weights = [(a["variables"][label]["weights"], b["variables"][label]["weights"]) for a, b in zip(own, first)]
    unreduced = [_is_unreduced(a, b, label) for a, b in zip(own, first)]
    if len(weights) == 1:  # TensorFlow's programs may broadcast after their first step
        is_apart = differ(*weights[0]) and own[0]["api"] in ("ddp", "horovod-pytorch")
        how = " and ".join(["apart"] * is_apart + ["drifting"] * unreduced[0])
        return (how, own[0]["number"]) if how else None
    # Early in a warm-up, drift is as small as rounding. Different gradients at every step tell the two apart.
    share, (my_last, their_last) = 0 if all(unreduced) else _ROUNDING, weights[-1]
    # Looking back allows for a rank that made an extra step or two, as some do to build an optimizer's state.
    if not all(differ(my_last, b, share) and differ(a, their_last, share) for a, b in weights[-3:]):
        return None
    agreed = [at for at, (a, b) in enumerate(weights) if not differ(a, b, share)]
    if agreed:
        return "drifted", own[agreed[-1]]["number"]
    moves = _minus(my_last, weights[-2][0]), _minus(their_last, weights[-2][1])
    return "apart and drifting" if differ(*moves, 0.1) and unreduced[-2] else "apart", own[-2]["number"]


def _one_rate(mine: Step, theirs: Step) -> str:
    return f"give all ranks one learning rate; they have {mine['rate']:.4g} and {theirs['rate']:.4g}"


def _drift(steps: Steps, ranks: List[int], name: str, number: int) -> Finding:
    at = [step["number"] for step in steps[0]].index(number)
    mine, theirs = steps[ranks[0]][at], steps[0][at]
    fact = f"the weights drift apart: step {number} moved {name} differently on {numbered(ranks)} than on rank 0"
    if any(_is_unreduced(mine, theirs, label) for label in mine["variables"]):
        fix = f"the ranks apply different gradients. {FIXES[mine['api']]['drift']}"
    elif differ([mine["rate"]], [theirs["rate"]]):
        fix = _one_rate(mine, theirs)
    elif mine["reduced"] or any(each["applied"] for each in mine["variables"].values()):
        fix = "their gradients are the same: broadcast the optimizer's variables too"
    else:
        fix = f"the ranks may apply different gradients. {FIXES[mine['api']]['drift']}"
    return finding("warning", "drift", fact, fix)


def _weights(steps: Steps, verdict: Verdict) -> None:
    api, apart, drifted, outside = steps[0][0]["api"], {}, {}, []
    for rank, own in enumerate(steps[1:], 1):
        for label, variable in own[0]["variables"].items():
            how, number = _history(own, steps[0], label) or ("", 0)
            if how and variable["outside"]:
                outside.append(variable["name"])
                continue
            if how.startswith("apart") and rank not in apart:
                apart[rank] = variable["name"]
            if "drift" in how and rank not in drifted:
                drifted[rank] = variable["name"], number
    rates = [{step["rate"] for step in own} for own in steps]  # as sets, for a rank that is a step ahead
    unlike = [rank for rank, own in enumerate(rates) if all(differ([a], [b]) for a in own for b in rates[0])]
    if outside:
        fact = f"a parameter is outside DistributedDataParallel, and differs between the ranks: {outside[0]}"
        verdict.findings.append(fault(api, "outside-ddp", fact))
    if apart:
        last = steps[0][-1]["number"]
        fact = f"the ranks start from different weights: {apart[min(apart)]} on {numbered(apart)} is not rank 0's"
        verdict.findings.append(
            fault(api, "no-broadcast", fact + f", neither at first nor at step {last}" * (last > 1))
        )
    if drifted:
        verdict.findings.append(_drift(steps, sorted(drifted), *drifted[min(drifted)]))
    elif unlike:  # early in a warm-up, the weights do not show it yet
        fact = f"the weights drift apart: the learning rate on {numbered(unlike)} is not rank 0's"
        verdict.findings.append(finding("warning", "drift", fact, _one_rate(steps[unlike[0]][-1], steps[0][-1])))
    if not (apart or outside):
        _vouch_for_weights(steps, verdict, bool(drifted or unlike))


def _vouch_for_weights(steps: Steps, verdict: Verdict, has_drifted: bool) -> None:
    """That no difference was found proves something only of weights that have moved."""
    values = [[_all_weights(step) for step in own] for own in steps]
    if len(values[0]) > 1 or not any(differ(values[0][0], own[0]) for own in values):
        verdict.checked.append(START)
    if has_drifted:
        return
    if len(values[0]) < 3:
        verdict.untold.append(f"whether {TOGETHER}, from so few steps")
    elif any(own[1] == own[-1] for own in values):
        verdict.untold.append(f"whether {TOGETHER}, since they have not moved")
    else:
        verdict.checked.append(TOGETHER)


def _twins(steps: Steps) -> Optional[List[int]]:
    """The ranks whose own gradients are another's at every step. The first is left out: a broadcast may follow it."""
    own = [[_joined(step, "own") for step in each[1:] or each] for each in steps]
    telling = [at for at in range(len(own[0])) if all(0 < _length(each[at]) < math.inf for each in own)]
    if not telling:
        return None
    order = sorted(range(len(own)), key=lambda rank: _length(own[rank][telling[0]]))  # twins are then close by
    found = set()
    for at, one in enumerate(order):
        for other in order[at + 1 : at + 9]:
            if not any(differ(own[one][step], own[other][step], _SAME_GRADIENT) for step in telling):
                found |= {one, other}
    return sorted(found)


def unsharded(api: str, what: str) -> Finding:
    return fault(api, "unsharded", f"the data is not sharded: {what}")


def _measured_factor(steps: Steps) -> Optional[float]:
    """The applied gradient over the mean of the ranks' own, if that is one number at all steps."""
    factors = []
    for across in zip(*steps):
        applied, owns = _joined(across[0], "applied"), [_joined(step, "own") for step in across]
        mean = [sum(each) / len(owns) for each in zip(*owns)]
        accumulated = any(each["accumulated"] for each in across[0]["variables"].values())
        if applied and not accumulated and 0 < _length(mean) < math.inf and math.isfinite(_length(applied)):
            factors.append(sum(a * b for a, b in zip(applied, mean)) / _length(mean) ** 2)
            if differ(applied, [factors[-1] * each for each in mean], _PROPORTIONAL):
                return None
    return factors[0] if factors and not any(differ(factors[:1], [each], _PROPORTIONAL) for each in factors) else None


def _reduction(steps: Steps, verdict: Verdict) -> None:
    first, size = steps[0][0], steps[0][0]["replicas"] or len(steps)
    # Under a strategy, what is applied says nothing by itself: the loss is meant to be divided beforehand.
    factor = first["factor"] or (None if first["api"] == "distribute" else _measured_factor(steps))
    if factor and not differ([size], [factor], _PROPORTIONAL):
        fact = f"the gradients are summed, not averaged, so each step is {size} times as large as their mean"
        verdict.findings.append(fault(first["api"], "summed", fact))
        verdict.factor = size
    elif factor and not differ([1], [factor], _PROPORTIONAL):
        verdict.checked.append(AVERAGED)
        verdict.factor = 1
    elif all(each["name"] != "drift" for each in verdict.findings):
        if first["api"] == "distribute" or not _joined(first, "applied"):
            why = first["blind"] or "they could not be read"
        elif not any(any(_joined(step, "own")) for step in steps[0]):
            why = "they are zero"
        else:
            why = "they are scaled, clipped or accumulated on their way"
        verdict.untold.append(f"whether gradients are summed, since {why}")


def judge(steps: Steps) -> Verdict:
    """The faults of one optimizer's steps, what is right about them, and what could not be told."""
    verdict, count = Verdict(), min(map(len, steps))
    finite = [all(math.isfinite(_length(_all_weights(step))) for step in across) for across in zip(*steps)]
    if not all(finite):
        count = finite.index(False)
        number = steps[0][count]["number"]
        verdict.untold.append(f"anything from step {number} on, since some weights are then infinite or not a number")
    steps = [each[:count] for each in steps]
    if not count:
        return verdict
    if len({tuple(sorted(step["variables"])) for each in steps for step in each}) > 1:
        verdict.untold.append("anything of an optimizer whose variables differ between ranks or steps")
        return verdict
    _weights(steps, verdict)
    twins = _twins(steps)
    verdict.gradients_differ = twins == []
    if twins:
        what = f"{numbered(twins)} compute the same gradients as another rank"
        verdict.findings.append(unsharded(steps[0][0]["api"], what))
    _reduction(steps, verdict)
    return verdict
