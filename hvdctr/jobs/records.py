"""Job records. Each job has a private folder, with record.json and its log."""

import dataclasses
import json
import re
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hvdctr.cluster.results import records as result_records
from hvdctr.cluster.results.records import JobResults
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.jobs import history
from hvdctr.remote.common import folders
from hvdctr.remote.common.files import remove_tree, write_file

FORMAT = 1
UNNAMED = "unnamed"
ENDED = ("succeeded", "failed", "stopped", "lost")
_KINDS: dict[str, Any] = {"backend": str, "state": str, "created": int | float}  # of the fields that `list` reads
_KINDS |= {"command": list, "hosts": list, "details": dict}
# Kubernetes wants a DNS label, and adds to it.
_NAME = re.compile(r"[a-z](?:[a-z0-9-]{0,38}[a-z0-9])?")


@dataclass(frozen=True)
class Record:
    name: str
    backend: str  # ssh, slurm or k8s
    command: list[str]
    created: float = field(default_factory=time.time)
    state: str = "starting"  # as last written: a back end knows better
    ended: float | None = None
    exit_status: int | None = None
    error: str | None = None
    image: str | None = None
    digest: str | None = None
    commit: str | None = None
    scheduler_id: str | None = None
    launcher: str | None = None  # the controller's machine
    hosts: list[dict[str, Any]] = field(default_factory=list)  # each with host, slots and ranks
    workdir: str | None = None
    logdir: str | None = None
    tensorboard: str | None = None
    details: dict[str, Any] = field(default_factory=dict)  # the back end's own
    format: int = FORMAT

    @property
    def folder(self) -> Path:
        return _home() / self.name

    @property
    def log(self) -> Path:
        return self.folder / "output.log"

    @property
    def attempts_file(self) -> Path:
        return self.folder / "attempts.json"

    def save(self, **changes: Any) -> "Record":
        changed = dataclasses.replace(self, **changes)
        write_file(self.folder / "record.json", json.dumps(dataclasses.asdict(changed), indent=1).encode())
        return changed

    def remove(self) -> None:
        remove_tree(self.folder)
        history.forget(self.name)


def _home() -> Path:
    return folders.state() / "jobs"


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        fix = "use up to 40 small letters, digits and dashes, starting with a letter"
        raise UsageError(f"{name!r} cannot name a job", fix)
    return name


def create(record: Record) -> Record:
    """Save a new job's record. Making its folder is what claims the name."""
    checked_name(record.name)
    _home().mkdir(parents=True, exist_ok=True)
    try:
        record.folder.mkdir(mode=0o700)
    except FileExistsError:
        raise HvdctrError(f"there is a job named {record.name} already", "choose another --name") from None
    record.log.touch(0o600)
    return record.save()


def exists(name: str) -> bool:
    return (_home() / checked_name(name)).is_dir()


def load(name: str) -> Record:
    """Read a job's record. A damaged one opens as a lost job, which can be deleted."""
    if not exists(name):
        if found := result_records.load_all(name):
            return _unnamed(found[-1])
        raise HvdctrError(f"there is no job named {name}", "`hvdctr list` shows those that were started from here")
    path = _home() / name / "record.json"
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise HvdctrError(f"the job {name} was started by a newer hvdctr", "upgrade hvdctr")
        if unknown := sorted(fields.keys() - {each.name for each in dataclasses.fields(Record)}):
            fact = f"the record of the job {name} has the unknown key {unknown[0]!r}"
            raise HvdctrError(fact, f"upgrade hvdctr, or take that key out of {path}")
        record = Record(**fields | {"name": name})
        if not all(isinstance(getattr(record, key), kind) for key, kind in _KINDS.items()):
            raise TypeError
        return record
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return Record(name, "ssh", [], path.parent.stat().st_mtime, "lost", error=f"{path} is missing or damaged")


def _unnamed(job: JobResults) -> Record:
    """What is known of a job that has no record, from that of its results."""
    states = {None: "lost", 0: "succeeded"} | {
        128 + each: "stopped" for each in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
    }
    return Record(
        name=job.name,
        backend="ssh",
        command=job.command,
        created=job.created,
        state="running" if job.is_running else states.get(job.exit_status, "failed"),
        ended=job.ended,
        exit_status=job.exit_status,
        image=job.image,
        launcher=job.controller,
        workdir=job.folder,
        details={UNNAMED: True},
    )


def load_all() -> list[Record]:
    """All records, and the ended jobs without one that may have left results, the newest first."""
    found = []
    for folder in _home().glob("*/"):
        try:
            found.append(load(folder.name))
        except (HvdctrError, FileNotFoundError) as error:
            report.warn(str(error), getattr(error, "fix", None))
    ended = {each.name: each for each in result_records.load_all() if not each.is_running and each.pending()}
    found += [_unnamed(each) for each in ended.values() if not exists(each.name)]
    return sorted(found, key=lambda record: -record.created)
