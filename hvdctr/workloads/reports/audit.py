"""The verdict of `launch --audit`, from what the ranks' processes report."""

import math
from typing import Dict, List, Optional, Sequence, Set, Tuple

from ..notes import Note
from .steps import NOTHING, Step, differ, judge, unsharded
from .wording import Finding, counted, finding, numbered, worded

_NO_INIT_FIX = "each rank trains a model of its own. Call hvd.init() first; then shard, average and broadcast"
_NOT_SEEN = "no Python with TensorFlow was seen to train or end. python -I, -E and -S and a new PYTHONPATH hide it"


def _same_batches(notes: Sequence[Note]) -> List[int]:
    """The ranks that get the same batches as another. Batches that never change do not count: they may be padding."""
    fed: Dict[Tuple[str, ...], List[int]] = {}
    for note in notes:
        fed.setdefault(tuple(note["batches"]), []).append(note["rank"])
    return [rank for batches, ranks in fed.items() if len(set(batches)) > 1 and len(ranks) > 1 for rank in ranks]


def _advice(size: int, optimizers: Sequence[Sequence[Step]]) -> str:
    rates = []
    for steps in optimizers:
        first, last = steps[0]["rate"], steps[-1]["rate"]
        change = f" at first, {last:.4g} at step {steps[-1]['number']}" if differ([first], [last]) else ""
        rates.append("unknown" if math.isnan(first) else f"{first:.4g}{change}")
    seen = f"audit: {counted(size, 'rank')}, learning rate {' and '.join(rates)}"
    advice = f". The usual advice: one rank's rate times {size} (for Adam, times {size**0.5:.2g}), reached by a warm-up"
    return seen + advice if size > 1 else seen


def _never_initialises(note: Note) -> bool:
    """Whether a process did without hvd.init(). One that failed for another reason may not have reached the call."""
    raised = note["raised"]
    ended_without = note["ended"] and (not raised or "not been initialized" in raised)
    return not note["initialised"] and bool(note["optimizers"] or ended_without)


class Audit:
    """Collects the ranks' notes and judges them. Of a rank's several Python processes, the one that trained counts."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._notes: Dict[int, Note] = {}
        self._told: Set[str] = set()
        self._judged = False
        self.findings: List[Finding] = []

    def hear(self, note: Note) -> str:
        """Take a note, and return the verdict to print if every rank has made its first steps."""

        def worth(each: Note) -> Tuple[bool, bool, bool]:
            return bool(each["optimizers"]), each["initialised"], bool(each["unseen"])

        self._notes[note["rank"]] = max(note, self._notes.get(note["rank"], note), key=worth)
        finished = [each for each in self._notes.values() if each["optimizers"] or each["unseen"]]
        return self._news(succeeded=False) if len(finished) == len(self._notes) == self._size else ""

    def conclude(self, succeeded: bool) -> str:
        earlier = len(self.findings)
        reminder = f"audit: {counted(earlier, 'fault')} named above\n" if earlier else ""
        return self._news(succeeded) + reminder

    def _news(self, succeeded: bool) -> str:
        fresh = [] if self._judged else [line for line in self._verdict(succeeded) if line not in self._told]
        self._told.update(fresh)
        return "".join(f"{line}\n" for line in fresh)

    def _verdict(self, succeeded: bool) -> List[str]:
        notes = [self._notes[rank] for rank in sorted(self._notes)]
        # A helper that imports TensorFlow also ends without the call. Only success shows that it was the script.
        scripts = [each for each in notes if succeeded or each["optimizers"] or each["raised"]]
        lacking = [each["rank"] for each in scripts if _never_initialises(each)]
        if lacking:
            where = f" on {numbered(lacking)}" if len(lacking) < len(notes) else ""
            fact = f"the script never calls hvd.init(){where}"
            return self._found([finding("warning", "no-init", fact, _NO_INIT_FIX)])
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
        lines = self._found(list(findings.values()))
        lines += [f"audit: it cannot tell {each}" for each in dict.fromkeys(untold)]
        if self._size == 1:
            lines.append("audit: with one rank, there is nothing to compare")
        elif not findings and NOTHING not in untold:
            last_step = notes[0]["optimizers"][0][-1]["number"]
            lines.append(f"audit: no fault found in the first {counted(last_step, 'step')}")
        return [*lines, _advice(self._size, notes[0]["optimizers"])]

    def _found(self, findings: List[Finding]) -> List[str]:
        self.findings, self._judged = findings, True
        return [worded(dict(each, fact=f"audit: {each['fact']}")) for each in findings]

    def _unseen(self, notes: Sequence[Note]) -> Optional[str]:
        reasons = [note["unseen"] for note in notes if note["unseen"]]
        idle = set(range(self._size)) - {note["rank"] for note in notes if note["optimizers"]}
        if not notes:
            return _NOT_SEEN
        if reasons:
            return str(reasons[0])
        return f"no step of a TensorFlow optimizer was seen on {numbered(idle)}" if idle else None
