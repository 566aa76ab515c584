"""The verdict of `launch --audit`, from what the ranks' processes report."""

from typing import Dict, List, Optional, Sequence, Set, Tuple

from ..notes import Note
from . import scaling
from .findings import FIXES, fault
from .steps import Verdict, judge, unsharded
from .wording import Finding, counted, numbered, worded

_NOT_SEEN = (
    "no Python with TensorFlow or PyTorch was seen to train or end. python -I, -E and -S and a new PYTHONPATH hide it"
)


def _api(note: Note) -> str:
    return str(note["optimizers"][0][0]["api"]) if note["optimizers"] else "horovod"


def _data(notes: Sequence[Note], verdicts: Sequence[Verdict]) -> Verdict:
    """Batches that never change do not count, since they may be padding."""
    verdict, what = Verdict(), notes[0]["compared"]
    fed: Dict[Tuple[str, ...], List[int]] = {}
    for note in notes:
        fed.setdefault(tuple(note["batches"][what == "losses" :]), []).append(note["rank"])  # a broadcast may come late
    alike = [rank for batches, ranks in fed.items() if len(set(batches)) > 1 and len(ranks) > 1 for rank in ranks]
    if alike:
        verdict.findings.append(unsharded(_api(notes[0]), f"{numbered(alike)} get the same {what} as another rank"))
    elif len(fed) == len(notes) and all(fed):
        verdict.checked.append(f"the ranks get different {what}")
    elif any(each.gradients_differ for each in verdicts):
        verdict.checked.append("the ranks compute different gradients")
    elif all(found["name"] != "unsharded" for each in verdicts for found in each.findings):
        verdict.untold.append("whether the data is sharded, since neither the batches nor the gradients show it")
    return verdict


def _never_initialises(note: Note) -> bool:
    """Whether a process trained alone. One that failed for another reason may not have reached hvd.init()."""
    raised = note["raised"]
    ended_without = note["ended"] and note["has_horovod"] and (not raised or "not been initialized" in raised)
    return not note["initialised"] and bool(note["optimizers"] or ended_without)


class Audit:
    """Collects the ranks' notes and judges them. Of a rank's several Python processes, the one that trained counts."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._notes: Dict[int, Note] = {}
        self._told: Set[str] = set()
        self._judged = False
        # Checkpoints and epochs come at any time.
        self._writers: Dict[str, Dict[int, str]] = {}  # by file: the path under which each rank has saved it
        self._contested: Optional[str] = None  # the first file that a second rank has saved
        self._repeats: Set[Optional[bool]] = set()  # whether an epoch had the order of the one before; None for a first
        self.findings: List[Finding] = []

    def hear(self, note: Note) -> str:
        """Take a note, and return the verdict to print if every rank has made its first steps."""

        def worth(each: Note) -> Tuple[bool, bool, bool]:
            return bool(each["optimizers"]), each["initialised"], bool(each["unseen"])

        if "event" in note:
            self._take_event(note)
        else:
            self._notes[note["rank"]] = max(note, self._notes.get(note["rank"], note), key=worth)
        finished = [each for each in self._notes.values() if each["optimizers"] or each["unseen"]]
        return self._news(succeeded=False) if len(finished) == len(self._notes) == self._size else ""

    def _take_event(self, note: Note) -> None:
        if note["event"] == "saved":
            paths = self._writers.setdefault(note["file"], {})
            paths[note["rank"]] = note["path"]
            if len(paths) > 1 and self._contested is None:
                self._contested = note["file"]
        else:
            self._repeats.add(note["repeats"])

    def conclude(self, succeeded: bool) -> str:
        earlier = len(self.findings)
        reminder = f"audit: {counted(earlier, 'fault')} named above\n" if earlier else ""
        return self._news(succeeded) + "".join(f"audit: {each}\n" for each in self._whole_job()) + reminder

    def _news(self, succeeded: bool) -> str:
        lines = ([] if self._judged else self._verdict(succeeded)) + self._found(self._later_faults())
        fresh = [line for line in lines if line not in self._told]
        self._told.update(fresh)
        return "".join(f"{line}\n" for line in fresh)

    def _verdict(self, succeeded: bool) -> List[str]:
        notes = [self._notes[rank] for rank in sorted(self._notes)]
        # A helper that imports TensorFlow also ends without the call. Only success shows that it was the script.
        scripts = [each for each in notes if succeeded or each["optimizers"] or each["raised"]]
        lacking = [each for each in scripts if _never_initialises(each) and (self._size > 1 or each["has_horovod"])]
        if lacking:
            self._judged, api = True, _api(lacking[0])
            where = f" on {numbered([each['rank'] for each in lacking])}" if len(lacking) < len(notes) else ""
            return self._found([fault(api, "no-init", f"the script never calls {FIXES[api]['joining']}{where}")])
        unseen = self._unseen(notes)
        if unseen:
            return [f"warning: audit: it cannot see into this script: {unseen}"]
        self._judged = True
        if self._size == 1:
            facts = scaling.facts(notes, [None] * len(notes[0]["optimizers"]), True)
            return ["audit: with one rank, there is nothing to compare", f"audit: {facts}"]
        return self._compared(notes)

    def _compared(self, notes: Sequence[Note]) -> List[str]:
        of_steps = [judge(steps) for steps in zip(*(note["optimizers"] for note in notes))]
        verdicts = [*of_steps, _data(notes, of_steps)]
        lines = self._found([found for each in verdicts for found in each.findings])
        untold = [line for each in verdicts for line in each.untold]
        if len({len(note["optimizers"]) for note in notes}) > 1:
            untold.append("anything of an optimizer that only some ranks have")
        checked = [line for line in of_steps[0].checked if all(line in each.checked for each in of_steps)]
        is_sharded = all(each["name"] != "unsharded" for each in self.findings)
        checked += verdicts[-1].checked if is_sharded else []
        if (
            checked
            and not lines
            and not any(each.startswith("anything") for each in untold)
            and not self._later_faults()
        ):
            last_step = notes[0]["optimizers"][0][-1]["number"]
            lines.append(f"audit: no fault found in the first {counted(last_step, 'step')}")
        lines += [f"audit: checked: {'; '.join(checked)}"] if checked else []
        lines += [f"audit: it cannot tell {each}" for each in dict.fromkeys(untold)]
        return [*lines, f"audit: {scaling.facts(notes, [each.factor for each in of_steps], is_sharded)}"]

    def _later_faults(self) -> List[Finding]:
        api, found = next(map(_api, self._notes.values()), "horovod"), []
        if True in self._repeats:
            fact = "the DistributedSampler's epoch is never set, so every epoch has the same order and shards"
            found.append(fault(api, "same-order", fact))
        if self._contested is not None:
            paths = self._writers[self._contested]
            fact = f"several ranks write one checkpoint: {numbered(paths)} saved {paths[min(paths)]!r}"
            found.append(fault(api, "one-checkpoint", fact))
        return found

    def _whole_job(self) -> List[str]:
        """What is known only at the end."""
        if self._size == 1 or not self._judged:
            return []
        named, lines = [each["name"] for each in self.findings], []
        if not self._writers:
            lines.append("it saw no checkpoint being written")
        elif "one-checkpoint" not in named:
            lines.append("checked: no two ranks wrote one checkpoint")
        if False in self._repeats and True not in self._repeats:
            lines.append("checked: the sampler shuffles anew in each epoch")
        elif self._repeats == {None}:
            lines.append("it cannot tell whether the sampler's epoch is set, from one epoch")
        return lines

    def _found(self, findings: Sequence[Finding]) -> List[str]:
        """The lines for those faults that have not been named yet."""
        lines = []
        for each in findings:
            if all(each["name"] != other["name"] for other in self.findings):
                self.findings.append(each)
                lines.append(worded(dict(each, fact=f"audit: {each['fact']}")))
        return lines

    def _unseen(self, notes: Sequence[Note]) -> Optional[str]:
        reasons = [note["unseen"] for note in notes if note["unseen"]]
        idle = set(range(self._size)) - {note["rank"] for note in notes if note["optimizers"]}
        if not notes:
            return _NOT_SEEN
        if reasons:
            return str(reasons[0])
        return f"no step of a TensorFlow or PyTorch optimizer was seen on {numbered(idle)}" if idle else None
