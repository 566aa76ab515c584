"""Submitting, describing and stopping a job on Slurm."""

import contextlib
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

from hvdctr.cluster.transport.srun import Unanswered, ask
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.jobs import logs as log_files
from hvdctr.jobs import records
from hvdctr.jobs.records import ENDED, Record
from hvdctr.jobs.schedulers import supervised
from hvdctr.jobs.schedulers.base import Status
from hvdctr.jobs.schedulers.slurm.batch import SCRIPT, Request, script
from hvdctr.remote.common.files import write_file

_ANSWER_SECONDS = 120  # within which sbatch has given an id, if it ever will
_ID = "slurm-id"  # not in the record, which the job may be writing by the time that sbatch answers
_IMAGE, _PACKAGES = "image.sqsh", "packages.sqsh"  # as they were at the submission; kept until the job has ended
_WAITING = (
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
    "EXPEDITING",
)
_ACTIVE = (*_WAITING, "RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "STAGE_OUT")
_OWN_STOP_SECONDS = 60
_STOP_SECONDS = 300


class Slurm(supervised.Supervised[Request]):
    def submit(self, request: Request) -> None:
        from hvdctr.cluster.packages import cache
        from hvdctr.images import store
        from hvdctr.images.resolve import resolve

        # These are fixed now: the nodes may have no network, and the files may be edited while the job waits.
        record, image = request.record, resolve(request.record.image) if request.record.image else None
        packages = image and request.packages and cache.resolve(request.packages[0], image, request.packages[1])
        pinned = {"image": str(image.path)} if image else {}
        pinned |= {"pip": str(record.folder / _PACKAGES)} if packages else {}
        pinned |= {"sync-branch": request.source.pinned().ref} if request.source else {}
        pinned |= {key: str(record.folder / f"{key}.yaml") for key in request.files}
        files = {f"{key}.yaml": path.read_bytes() for key, path in request.files.items()}
        script(request, pinned)  # so that what it refuses leaves no record
        record = records.create(replace(record, state="pending"))
        if packages:
            shutil.copyfile(packages.image.path, record.folder / _PACKAGES)
        if image and image.path.parent == store.folder():  # where the next build replaces it
            with contextlib.suppress(OSError):
                os.link(image.path, record.folder / _IMAGE)
                pinned["image"] = str(record.folder / _IMAGE)
        for name, content in (files | {SCRIPT: os.fsencode(script(request, pinned))}).items():
            write_file(record.folder / name, content)
        try:
            # The options are given again, since SBATCH_ variables would beat the script's.
            said = ask("sbatch", "--parsable", *request.all_options, str(record.folder / SCRIPT))
            if not (found := re.search(r"(?m)^(\d+)(;.*)?$", said)):
                raise HvdctrError("sbatch has queued no job", "see its words above", detail=said.strip())
        except Unanswered as error:
            error.fix = f"it may be queued even so: see `hvdctr get {record.name}`"
            raise
        except HvdctrError as error:
            record.remove()
            error.fact = error.fact.replace("sbatch failed", "Slurm has rejected the job")
            raise
        write_file(record.folder / _ID, found[1].encode())
        report.note(f"Slurm has queued it as job {found[1]}; `hvdctr logs -f {record.name}` follows it")

    def describe(self, record: Record) -> Status:
        if record.details.get("settled"):
            return Status(record, supervised.instances(record))
        number, state, reason = _queued(record)
        record = replace(records.load(record.name), scheduler_id=number)
        if state in _WAITING:
            record = replace(record, state="pending", hosts=[], launcher=None)
        elif state in _ACTIVE:
            record = replace(record, state="starting") if record.state == "pending" else record
        elif number or time.time() > record.created + _ANSWER_SECONDS:  # Slurm forgets it within minutes
            record = _ended(record, state).save(tensorboard=None, details=record.details | {"settled": True})
            for name in (_IMAGE, _PACKAGES):
                (record.folder / name).unlink(missing_ok=True)
        record = replace(record, tensorboard=record.tensorboard if record.state == "running" else None)
        return Status(record, supervised.instances(record), reason if state in _WAITING else None)

    def logs(self, record: Record, rank: int | None, tail: int | None, follow: bool) -> Iterator[bytes]:
        def goes_on() -> bool:  # while it runs, its pulse spares slurmctld our questions
            return follow and (supervised.has_fresh_pulse(record) or _is_active(record))

        return log_files.read(record.log, rank, tail, goes_on)

    def stop(self, record: Record) -> None:
        number, state, _ = _queued(record)
        if not number or state not in _ACTIVE:
            return
        if state == "RUNNING" and supervised.has_fresh_pulse(record):
            # scancel would end the job's steps at once, and with them the way by which its results are collected.
            supervised.ask_to_stop(record, _OWN_STOP_SECONDS)
        if _is_active(record):
            ask("scancel", number)
        deadline = time.monotonic() + _STOP_SECONDS
        while _is_active(record):
            if time.monotonic() > deadline:
                raise HvdctrError(
                    f"Slurm has not ended job {number} within {_STOP_SECONDS} s", "see squeue, and try again"
                )
            time.sleep(0.5)


def _queued(record: Record) -> tuple[str | None, str, str]:
    """The job's id, state and reason in squeue. It is found by its script: ids are reused, and we may lack it."""
    number = (record.folder / _ID).read_text() if (record.folder / _ID).exists() else None
    everywhere = ("--all", "--states=all")  # in hidden partitions too
    said = ask("squeue", "--noheader", *everywhere, "--me", f"--name={record.name}", "--format=%i|%T|%r|%o")
    for found, state, reason, command in (line.split("|", 3) for line in said.splitlines() if line.count("|") > 2):
        if command == str(record.folder / SCRIPT) and (found == number or (not number and state in _ACTIVE)):
            return found, state, reason
    return number, "", ""


def _ended(record: Record, state: str) -> Record:
    if not state and record.scheduler_id and record.state not in ("succeeded", "failed"):
        with contextlib.suppress(HvdctrError):  # many sites keep no accounts
            said = ask("sacct", "--noheader", "--allocations", "--parsable2", "-oState", f"-j{record.scheduler_id}")
            state = "".join(said.split()[:1])
    if state == "CANCELLED":
        return replace(record, state="stopped", error=None)
    if state not in ("", "COMPLETED", "FAILED"):
        return replace(record, state="failed", error=f"Slurm has ended it: {state}")
    if record.state == "pending" and state:
        error = f"hvdctr did not start in it: see its log, and that the nodes share {record.folder} and {sys.prefix}"
        return replace(record, state="failed", error=error)
    lost = replace(record, state="lost", error="it has left Slurm's queue without recording its end")
    return record if record.state in ENDED else lost


def _is_active(record: Record) -> bool:
    return _queued(record)[1] in _ACTIVE
