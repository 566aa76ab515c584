"""Where a job's results are, and which have arrived. This is kept for any job, named or not, until all have.

STATE/results/ID/job.json         written by the job's controller
                 host-*.json      one for each host, written by whoever holds the lock
"""

import contextlib
import json
import secrets
import socket
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hvdctr.cluster.hosts import Host, parse_item
from hvdctr.core import pulse, report
from hvdctr.remote.common import folders
from hvdctr.remote.common.files import locked, remove_tree, write_file

FORMAT = 1


@dataclass
class Local:
    """A file or link on this machine, as hvdctr has left it."""

    path: str
    stamp: list[int]


@dataclass
class Arrival:
    """A file or link of the job's that is on this machine."""

    digest: str
    there: list[int]  # its stamp on the host
    here: Local
    written: bool  # False if an equal file was here already
    earlier: Local | None = None  # the version that it replaced, kept because this one may be torn
    cleared: bool = False  # from the host, so that this is the only copy

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Arrival":
        fields.update({key: Local(**fields[key]) for key in ("here", "earlier") if fields[key]})
        return cls(**fields)


@dataclass
class Waiting:
    files: int
    bytes: int
    names: list[str]  # of the largest
    folders: list[str]  # on the host


@dataclass
class HostResults:
    host: str
    machine: str  # the host's own name for itself
    path: str  # the job's own folder there
    port: int | None = None  # of its sshd, if a hostfile gave one
    watched: bool = False  # the job runs in a folder of the host's, and not in a copy
    shares: bool = False  # its ranks write straight into the user's folder
    visible: bool = False  # the controller sees `path` too, as in a shared home
    has_left: bool = False  # the job has been started again without it
    added: float = field(default_factory=time.time)
    waiting: Waiting | None = None  # None until the host has been asked, after the job's end
    arrivals: dict[str, dict[str, Arrival]] = field(default_factory=dict)  # by the folder here, then by the name there
    staging: list[str] = field(default_factory=list)  # folders here, with files that are not whole

    @property
    def login(self) -> Host:
        return replace(parse_item(self.host)[0], port=self.port)

    @property
    def is_done(self) -> bool:
        return self.waiting is not None and not self.waiting.files


@dataclass
class JobResults:
    name: str
    command: list[str]
    folder: str  # where the job was launched, and where its results go
    image: str | None = None
    collect: list[str] = field(default_factory=list)
    code: str = ""  # where in the folder the clone of --sync-source is
    ssh_config: str | None = None
    allocation: str | None = None  # the Slurm job in which it runs
    controller: str = field(default_factory=socket.gethostname)
    created: float = field(default_factory=time.time)
    ended: float | None = None
    exit_status: int | None = None
    token: str = field(default_factory=lambda: secrets.token_hex(4))  # a requeued job has several records
    format: int = FORMAT

    @property
    def home(self) -> Path:
        return _parent() / f"{self.name}.{self.token}"

    @property
    def lock(self) -> Path:
        return self.home / "lock"

    @property
    def pulse(self) -> Path:
        return self.home / "pulse"

    @property
    def is_running(self) -> bool:
        return self.ended is None and pulse.is_live(self.pulse)

    def save(self) -> None:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write(self.home / "job.json", self)

    def save_host(self, host: HostResults) -> None:
        _write(self.home / f"host-{host.path.rpartition('.')[2]}.json", host)  # which ends in random digits

    def hosts(self) -> list[HostResults]:
        """In the order in which they joined the job."""
        found = []
        for path in self.home.glob("host-*.json"):
            with contextlib.suppress(FileNotFoundError):
                fields = json.loads(path.read_bytes())
                for arrivals in fields["arrivals"].values():
                    arrivals.update({name: Arrival.from_json(each) for name, each in arrivals.items()})
                found.append(HostResults(**fields | {"waiting": fields["waiting"] and Waiting(**fields["waiting"])}))
        return sorted(found, key=lambda each: each.added)

    def pending(self) -> list[HostResults]:
        """The hosts that have results, or may have."""
        return [each for each in self.hosts() if not each.is_done]

    def rename(self, name: str) -> None:
        """Only for a job that has ended."""
        with locked(self.lock):
            before, self.name = self.home, name
            before.rename(self.home)
            self.save()

    def remove(self) -> None:
        remove_tree(self.home)


def _parent() -> Path:
    return folders.state() / "results"


def _write(path: Path, record: Any) -> None:
    content = json.dumps(record, default=vars).encode()
    if not path.exists() or path.read_bytes() != content:
        write_file(path, content, durable=True)


def load_all(name: str | None = None) -> list[JobResults]:
    """The records of all jobs, or of those with this name, the oldest first."""
    found = []
    for path in _parent().glob("*/job.json"):
        if name in (None, path.parent.name.rpartition(".")[0]):
            try:
                fields = json.loads(path.read_bytes())
                if fields["format"] > FORMAT:
                    report.warn(f"{path.parent} is of a newer hvdctr", "upgrade hvdctr")
                else:
                    job = JobResults(**fields)
                    job.hosts()  # which raises if a host's file is damaged
                    found.append(job)
            except FileNotFoundError:
                continue
            except (ValueError, KeyError, TypeError):
                fix = "`hvdctr images prune -H HOSTS` shows where on the hosts its results are"
                report.warn(f"the record in {path.parent} is damaged", fix)
    return sorted(found, key=lambda each: each.created)
