"""The verdict of `launch --audit`, from what the ranks' processes report."""

import math
from typing import Dict, List, Optional, Sequence, Tuple

from ..notes import Note
from .steps import NOTHING, Step, differ, judge, unsharded
from .wording import Finding, counted, finding, numbered, worded

_NO_INIT_FIX = "each rank trains a model of its own. Call hvd.init() first; then shard, average and broadcast"


def _same_batches(notes: Sequence[Note]) -> List[int]:
    """Batches that never change say nothing: the sampled values may be padding."""
    fed: Dict[Tuple[str, ...], List[int]] = {}
    for note in notes:
        fed.setdefault(tuple(note["batches"]), []).append(note["rank"])
    return [rank for batches, ranks in fed.items() if len(set(batches)) > 1 and ranks[1:] for rank in ranks]


def _advice(size: int, optimizers: Sequence[Sequence[Step]]) -> str:
    rates = []
    for steps in optimizers:
        first, last = steps[0]["rate"], steps[-1]["rate"]
        change = f" at first, {last:.4g} at step {steps[-1]['number']}" if differ([first], [last]) else ""
        rates.append("unknown" if math.isnan(first) else f"{first:.4g}{change}")
    seen = f"audit: {counted(size, 'rank')}, learning rate {' and '.join(rates)}"
    advice = f". The usual advice: one rank's rate times {size} (for Adam, times {size**0.5:.2g}), reached by a warm-up"
    return seen + advice * (size > 1)


def _never_initialises(note: Note) -> bool:
    """A script that failed for another reason may not have come so far."""
    came_far = note["optimizers"] or (
        note["ended"] and "not been initialized" in (note["raised"] or "not been initialized")
    )
    return not note["initialised"] and bool(came_far)


class Audit:
    """A rank may have several Python processes. The one that trained speaks for it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._notes: Dict[int, Note] = {}
        self._told: Dict[str, None] = {}
        self._judged = False
        self.findings: List[Finding] = []

    def hear(self, note: Note) -> str:
        """Returns what there is to say. That is the verdict, as soon as every rank has made its first steps."""

        def worth(each: Note) -> Tuple[bool, bool, bool]:
            return bool(each["optimizers"]), each["initialised"], bool(each["unseen"])

        self._notes[note["rank"]] = max(note, self._notes.get(note["rank"], note), key=worth)
        complete = len(self._notes) == self._size and all(
            each["optimizers"] or each["unseen"] for each in self._notes.values()
        )
        return self._news(succeeded=False) if complete else ""

    def conclude(self, succeeded: bool) -> str:
        earlier = len(self.findings)
        return self._news(succeeded) + f"audit: {counted(earlier, 'fault')} named above\n" * bool(earlier)

    def _news(self, succeeded: bool) -> str:
        fresh = [] if self._judged else [line for line in self._verdict(succeeded) if line not in self._told]
        self._told.update(dict.fromkeys(fresh))
        return "".join(f"{line}\n" for line in fresh)

    def _verdict(self, succeeded: bool) -> List[str]:
        notes = [self._notes[rank] for rank in sorted(self._notes)]
        # A helper that imports TensorFlow also ends without the call. Only success shows that it was the script.
        lacking = [
            each["rank"]
            for each in notes
            if _never_initialises(each) and (succeeded or each["optimizers"] or each["raised"])
        ]
        if lacking:
            where = f" on {numbered(lacking)}" if len(lacking) < len(notes) else ""
            return self._found(
                [finding("warning", "no-init", f"the script never calls hvd.init(){where}", _NO_INIT_FIX)]
            )
        unseen = self._unseen(notes)
        if unseen:
            return [f"warning: audit: it cannot see into this script: {unseen}"]
        findings: Dict[str, Finding] = {}
        untold: List[str] = []
        for steps in zip(*(note["optimizers"] for note in notes)) if self._size > 1 else ():
            found, unknown = judge(steps)
            findings = {**{each["name"]: each for each in found}, **findings}
            untold += unknown
        fed_alike = _same_batches(notes)
        if fed_alike:
            findings.setdefault("unsharded", unsharded(f"{numbered(fed_alike)} get the same batches as another rank"))
        lines = self._found(list(findings.values())) + [
            f"audit: it cannot tell {each}" for each in dict.fromkeys(untold)
        ]
        if self._size == 1:
            lines.append("audit: with one rank, there is nothing to compare")
        elif not findings and NOTHING not in untold:
            lines.append(
                f"audit: no fault found in the first {counted(notes[0]['optimizers'][0][-1]['number'], 'step')}"
            )
        return [*lines, _advice(self._size, notes[0]["optimizers"])]

    def _found(self, findings: List[Finding]) -> List[str]:
        self.findings, self._judged = findings, True
        return [worded(dict(each, fact=f"audit: {each['fact']}")) for each in findings]

    def _unseen(self, notes: Sequence[Note]) -> Optional[str]:
        reasons = [note["unseen"] for note in notes if note["unseen"]]
        idle = set(range(self._size)) - {note["rank"] for note in notes if note["optimizers"]}
        if not notes:
            return (
                "no Python with TensorFlow was seen to train or end. python -I, -E and -S and a new PYTHONPATH hide it"
            )
        if reasons or not idle:
            return str(reasons[0]) if reasons else None
        return f"no step of a TensorFlow optimizer was seen on {numbered(idle)}"
