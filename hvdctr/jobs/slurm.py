"""Jobs on Slurm: a batch script that runs `hvdctr launch` in its allocation."""

import re
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hvdctr.cluster.srun import ask
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.jobs import logs as log_files
from hvdctr.jobs import records, supervised
from hvdctr.jobs.backends import Status
from hvdctr.jobs.records import ENDED, Record
from hvdctr.node import folders
from hvdctr.node.files import write_file

_ID = "slurm-id"  # not in the record, which the job may be writing by the time that sbatch answers
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
_ACTIVE = (*_WAITING, "RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "STAGE_OUT")
_STOP_SECONDS = 300


def script(record: Record, options: Sequence[str], launch: Sequence[Sequence[str]], home: str | None) -> str:
    """`options` are sbatch's, and `launch` has each of launch's flags with its values."""
    ours = [f"--job-name={record.name}", f"--chdir={record.workdir}", f"--output={str(record.log).replace('%', '%%')}"]
    lines = [shlex.join([sys.executable, "-m", "hvdctr", "launch", "--name", record.name])]
    lines += [*map(shlex.join, launch), shlex.join(["--", *record.command])]
    directives = "".join(f"#SBATCH {_quoted(each)}\n" for each in (*ours, "--open-mode=append", *options))
    setting = f"export {folders.HOME_VARIABLE}={shlex.quote(home)}\n" if home else ""
    return f"#!/bin/sh\n{directives}\n{setting}exec " + " \\\n    ".join(lines) + "\n"


def _quoted(option: str) -> str:
    name, equals, value = option.partition("=")
    if not value.isprintable():
        raise UsageError(f"the value of {name} has a line break or a control character", "leave that out")
    plain = not re.search(r"""[\s#"'\\]""", value)
    return name + equals + (value if plain else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"')


def submit(record: Record, text: str) -> str:
    """Returns Slurm's id of the job."""
    record = records.create(replace(record, state="pending"))
    try:
        write_file(record.folder / "job.sbatch", text.encode(errors="surrogateescape"))
        said = ask("sbatch", "--parsable", str(record.folder / "job.sbatch"))
        if not (found := re.search(r"(?m)^(\d+)(;.*)?$", said)):
            raise HvdctrError("sbatch has queued no job", "leave out --test-only; --dry-run prints the script")
    except HvdctrError as error:
        record.remove()
        error.fact = error.fact.replace("sbatch failed", "Slurm has rejected the job")
        raise
    write_file(record.folder / _ID, found[1].encode())
    return found[1]


def _queued(record: Record) -> tuple[str | None, str, str]:
    """Its id, its state and the reason for that. Slurm forgets a job minutes after its end, and reuses its id."""
    if not (record.folder / _ID).exists():
        return None, "", ""
    number = (record.folder / _ID).read_text()
    try:
        said = ask("squeue", "--noheader", "--states=all", f"--jobs={number}", "--format=%T|%r|%j")
    except HvdctrError as error:
        if "Invalid job id" not in error.detail:
            raise
        said = ""
    state, reason, name = said.strip().split("|", 2) if said.count("|") > 1 else ("", "", "")
    return (number, state, reason) if name == record.name else (number, "", "")


def describe(record: Record) -> Status:
    number, state, reason = _queued(record)
    record = records.load(record.name)
    if state in _WAITING:
        record = replace(record, state="pending", hosts=[], launcher=None)
    elif state in _ACTIVE:
        record = replace(record, state="starting") if record.state == "pending" else record
    elif state == "CANCELLED":
        record = replace(record, state="stopped", error=None)
    elif state not in ("", "COMPLETED", "FAILED"):
        record = replace(record, state="failed", error=f"Slurm has ended it: {state}")
    elif record.state == "pending" and number:
        error = f"hvdctr did not start in it: see its log, and that the nodes share {record.folder} and {sys.prefix}"
        record = replace(record, state="failed", error=error)
    elif record.state not in (*ENDED, "pending"):
        record = replace(record, state="lost", error="it has left Slurm's queue without recording its end")
    record = replace(record, tensorboard=record.tensorboard if record.state == "running" else None, scheduler_id=number)
    return Status(record, supervised.instances(record), reason if state in _WAITING else None)


def logs(record: Record, rank: int | None, tail: int | None, follow: bool) -> Iterator[bytes]:
    def goes_on() -> bool:  # while it runs, its pulse spares the controller our questions
        return follow and (supervised.has_fresh_pulse(record) or _is_active(record))

    return log_files.read(record.log, rank, tail, goes_on)


def _is_active(record: Record) -> bool:
    return _queued(record)[1] in _ACTIVE


def stop(record: Record) -> None:
    number, state, _ = _queued(record)
    if not number or state not in _ACTIVE:
        return
    ask("scancel", number)
    deadline = time.monotonic() + _STOP_SECONDS
    while _is_active(record):
        if time.monotonic() > deadline:
            raise HvdctrError(f"Slurm has not ended job {number} within {_STOP_SECONDS} s", "see squeue, and try again")
        time.sleep(0.5)
