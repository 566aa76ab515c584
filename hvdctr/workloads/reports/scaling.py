"""What the number of ranks has made of a job's batch and learning rate. These are facts, and no advice."""

import math
import re
from typing import List, Optional, Sequence

from ..notes import Note
from .steps import Step, differ
from .wording import counted

_FOLLOWS_THE_GRADIENT = re.compile(r"SGD|GradientDescent|(Keras)?Momentum")  # Adam and its like cancel a scale


def _batch(notes: Sequence[Note], is_sharded: bool) -> str:
    sizes = [each["batch_size"] for each in notes]
    if not all(sizes):
        return "the batch size could not be read"
    each = f"{min(sizes)} to {max(sizes)}" if len(set(sizes)) > 1 else sizes[0]
    repeats = "" if is_sharded else ", in which examples repeat"
    return (
        f"a batch of {each} on each, so a global batch of {sum(sizes)}{repeats}" if sizes[1:] else f"a batch of {each}"
    )


def _rate(steps: Sequence[Step], factor: Optional[float]) -> str:
    first, last, name = steps[0]["rate"], steps[-1]["rate"], steps[0]["optimizer"]
    if math.isnan(first):
        return f"the learning rate{name and ' of ' + name} could not be read"
    change = f" at first, {last:.4g} at step {steps[-1]['number']}" if differ([first], [last]) else ""
    given = f"{name and name + ' with '}learning rate {first:.4g}{change}"
    if factor == 1:
        return f"{given}, on the mean gradient"
    if factor and _FOLLOWS_THE_GRADIENT.fullmatch(name):
        return f"{given}, which is in effect {last * factor:.4g} on the mean gradient"
    return f"{given}, on {factor:g} times the mean gradient" if factor else given


def facts(notes: Sequence[Note], factors: Sequence[Optional[float]], is_sharded: bool) -> str:
    """`factors` has each optimizer's applied gradient over the mean of the ranks' own."""
    rates: List[str] = [_rate(steps, factor) for steps, factor in zip(notes[0]["optimizers"], factors)]
    return f"{counted(len(notes), 'rank')}; {_batch(notes, is_sharded)}; {'; '.join(rates)}"
