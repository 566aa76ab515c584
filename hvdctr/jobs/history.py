"""The command lines of jobs, for `hvdctr rerun`: that of each named job, and the last one from each folder."""

import contextlib
import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common import folders
from hvdctr.remote.common.files import write_file

FORMAT = 1


@dataclass(frozen=True)
class Line:
    verb: str  # launch, slurm or k8s
    folder: str
    settings: dict[str, list[list[str]]]  # as typed: for each use, its spelling and then its values
    command: list[str]
    name: str | None
    format: int = FORMAT


def _last_from(folder: str) -> Path:
    return folders.state() / "lines" / f"{hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()}.json"


def _of_job(name: str) -> Path:
    return folders.state() / "lines" / "named" / f"{name}.json"


def save(line: Line) -> None:
    with contextlib.suppress(OSError):  # a job needs no history
        for path in (_last_from(line.folder), *([_of_job(line.name)] if line.name else [])):
            write_file(path, json.dumps(asdict(line)).encode())


def forget(name: str) -> None:
    _of_job(name).unlink(missing_ok=True)


def rename(old: str, new: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        _of_job(old).rename(_of_job(new))


def load(name: str | None, folder: str) -> Line | None:
    """The line of the job of this name, or without one the last from this folder."""
    path = _of_job(name) if name else _last_from(folder)
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise HvdctrError("that job was started by a newer hvdctr", "upgrade hvdctr")
        return Line(**fields)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise HvdctrError(f"{path} is damaged", "start the job again with its whole command line") from None
