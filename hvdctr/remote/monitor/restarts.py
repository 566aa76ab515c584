"""A job's attempts: whether a failed one is followed by another, and the record of them. Pods use this too."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from ...workloads.reports.wording import counted, message
from .. import messages
from ..common.errors import HvdctrError
from ..common.files import write_file

FORMAT = 1
EARLY_SECONDS = 60  # an error after more than this is taken for bad luck, even if it comes again
STOPPED = "it was stopped"
VARIABLE = "HVDCTR_ATTEMPT"


class Symptom(NamedTuple):
    """A rank's own error."""

    error: str  # in words that are the same for any rank
    hosts: List[str]  # those on which a rank had it


class Attempt(NamedTuple):
    """Times are in seconds since 1970."""

    number: int
    hosts: List[str]
    started: float
    ended: Optional[float] = None
    cause: Optional[str] = None  # of its end, unless it runs or has succeeded
    troubled: Optional[float] = None  # from when on it did no useful work


def variables(number: int, most_restarts: int, present: Sequence[str]) -> Dict[str, str]:
    """What a rank is told. It gets torchrun's counts if those are `present` among its variables."""
    torchruns = {"TORCHELASTIC_RESTART_COUNT": str(number - 1), "TORCHELASTIC_MAX_RESTARTS": str(most_restarts)}
    return {VARIABLE: str(number), **{name: value for name, value in torchruns.items() if name in present}}


def dump(attempts: Sequence[Attempt]) -> bytes:
    return json.dumps({"format": FORMAT, "attempts": [each._asdict() for each in attempts]}).encode()


def parse(content: bytes) -> List[Attempt]:
    """What is damaged, or is a newer hvdctr's, counts as none."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        stored = json.loads(content.decode())
        if stored["format"] <= FORMAT:
            return [Attempt(**each) for each in stored["attempts"]]
    return []


def load(file: Optional[Path]) -> List[Attempt]:
    with contextlib.suppress(FileNotFoundError):
        return parse(file.read_bytes()) if file else []
    return []


def described(attempts: Sequence[Attempt]) -> List[Dict[str, Any]]:
    """Each with the time that its end has cost: until the next one's start, or else until its own end."""
    rows = []
    for at, each in enumerate(attempts, 1):
        until = attempts[at].started if at < len(attempts) else each.ended
        row = dict(
            each._asdict(), lost_seconds=round(max(until - each.troubled, 0), 2) if until and each.troubled else 0
        )
        del row["troubled"]
        rows.append(row)
    return rows


class Restarts:
    def __init__(self, most: int, file: Optional[Path]) -> None:
        """`file` keeps the attempts. It may have some already, of a job that Slurm has requeued."""
        self._most, self._file, self.attempts = most, file, load(file)
        self._last: Optional[Symptom] = None
        self._was_early = False

    @property
    def next_number(self) -> int:
        return len(self.attempts) + 1

    def begin(self, hosts: Sequence[str]) -> None:
        if self.attempts:
            self.end("its controller was ended")
            messages.note(f"attempt {self.next_number} starts")
        self.attempts.append(Attempt(self.next_number, list(hosts), time.time()))
        self._save()

    def end(self, cause: Optional[str], troubled_at: float = float("inf")) -> None:
        """Close the attempt that is open, if one is. `troubled_at` is by the monotonic clock."""
        if self.attempts and not self.attempts[-1].ended:
            last, now = self.attempts[-1], time.time()
            troubled = max(now - max(time.monotonic() - troubled_at, 0), last.started) if cause else None
            self.attempts[-1] = last._replace(ended=now, cause=cause, troubled=troubled)
            self._save()

    def correct(self, cause: str) -> None:
        """Say more exactly why the last attempt was cut short."""
        if self.attempts and self.attempts[-1].cause == STOPPED:
            self.attempts[-1] = self.attempts[-1]._replace(cause=cause)
            self._save()

    def _save(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # a full disk is no reason to end a job
                write_file(self._file, dump(self.attempts))

    def suspect(self, symptom: Optional[Symptom]) -> Optional[str]:
        """The host that has now had the same error twice in a row, while no other had it."""
        is_alone = symptom and len(symptom.hosts) == 1 < len(self.attempts[-1].hosts)
        return symptom.hosts[0] if symptom and is_alone and symptom == self._last else None

    def allow(self, error: HvdctrError, symptom: Optional[Symptom], on_other_hosts: bool = False) -> None:
        """Announce that the attempt which has just ended is followed by another, or else raise its error."""
        last = self.attempts[-1]
        is_early = (last.troubled or last.started) < last.started + EARLY_SECONDS
        is_repeated = symptom and self._last and symptom.error == self._last.error and is_early and self._was_early
        self._last, self._was_early = symptom, is_early
        if last.number > self._most:
            if self._most:
                messages.note(f"the job is not started again, after {counted(last.number - 1, 'restart')}")
            raise error
        if is_repeated and not on_other_hosts:
            fact = f"attempts {last.number - 1} and {last.number} had the same error within {EARLY_SECONDS} s"
            messages.note(f"the job is not started again, since {fact}")
            raise error
        fact = f"attempt {last.number} of at most {self._most + 1} has failed, and the job is run again: {error}"
        messages.note(message("warning", fact, None, error.detail))
