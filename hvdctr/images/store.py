"""The images that the user has built or imported, by name.

Each has a record, DATA/images/NAME.json. Its file lies beside the record, or wherever the user asked for it.
"""

import json
import re
import time
import urllib.parse
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.images import etcfiles
from hvdctr.images.config import ImageInfo
from hvdctr.images.origins import Origin
from hvdctr.remote.common import folders
from hvdctr.remote.common.files import write_file
from hvdctr.remote.squashfs.reader import Image

FORMAT = 1


@dataclass(frozen=True)
class LocalImage:
    """A squashfs file on this machine, ready to be staged."""

    name: str
    path: Path
    info: ImageInfo
    docker_id: str | None = None  # the Docker image that it was made from, which a daemon that has it can start

    @classmethod
    def at(cls, path: Path, name: str | None = None) -> "LocalImage":
        with Image(str(path)) as image:
            return cls(name or path.name, path.absolute(), etcfiles.recover(image))


class Record(BaseModel, frozen=True):
    format: int = FORMAT
    name: str
    file: str  # absolute, or relative to the store
    created: int
    source: str
    digest: str
    compression: str
    docker_id: str | None = None
    origin: Origin | None = None  # of an image that was built here

    @property
    def path(self) -> Path:
        return folder() / self.file

    @property
    def in_store(self) -> bool:
        return not Path(self.file).is_absolute()

    @property
    def is_gone(self) -> bool:
        """Whether its file was deleted. If the folder is missing too, its disk may just not be mounted here."""
        return self.path.parent.is_dir() and not self.path.exists()

    def open(self) -> LocalImage:
        if not self.path.exists():
            raise HvdctrError(
                f"the image {self.name} was at {self.path}, which is gone",
                f"name the file where it is now, or make it again from {self.source}",
            )
        image = LocalImage.at(self.path, self.name)
        # The file may have been replaced since, and then the Docker image no longer has the same content.
        return replace(image, docker_id=self.docker_id) if image.info.digest == self.digest else image


def folder() -> Path:
    return folders.data() / "images"


def check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+:/@-]{0,127}", name, re.ASCII) or name.endswith(".sqsh"):
        raise UsageError(f"{name!r} cannot name an image", "use up to 128 letters, digits and . _ - + : /")
    return name


def _stem(name: str) -> str:
    return urllib.parse.quote(name, safe="+")[-240:]


def _record_path(name: str) -> Path:
    return folder() / f"{_stem(name)}.json"


def file_for(name: str) -> Path:
    """The path of an image's file when the user names no output."""
    return folder() / f"{_stem(name)}.sqsh"


def add(name: str, path: Path, info: ImageInfo, compression: str, docker_id: str | None = None) -> Record:
    path = path.absolute()
    record = Record(
        name=name,
        file=path.name if path == file_for(name) else str(path),
        created=int(time.time()),
        source=info.source,
        digest=info.digest,
        compression=compression,
        docker_id=docker_id,
    )
    return _save(record)


def with_origin(record: Record, origin: Origin) -> Record:
    return _save(record.model_copy(update={"origin": origin}))


def _save(record: Record) -> Record:
    write_file(_record_path(record.name), json.dumps(record.model_dump(), indent=1).encode(), 0o666)
    return record


def _read(path: Path) -> Record:
    try:
        document = json.loads(path.read_bytes())
        if document["format"] > FORMAT:
            raise HvdctrError(f"the record {path} was written by a newer hvdctr", "upgrade hvdctr")
        return Record.model_validate(document)
    except (ValueError, KeyError, TypeError):
        raise HvdctrError(f"the record {path} is damaged", "remove that file; the image itself is unharmed") from None


def find(name: str) -> Record | None:
    path = _record_path(name)
    return _read(path) if path.is_file() else None


def named(name: str) -> Record:
    """The record of this name, or of the file at this path."""
    record = find(name) or next((each for each in records() if each.path == Path(name).absolute()), None)
    if record is None:
        known = ", ".join(each.name for each in records())
        raise HvdctrError(f"there is no stored image {name!r}", f"the store has: {known or 'nothing yet'}")
    return record


def records() -> list[Record]:
    found = []
    for path in sorted(folder().glob("*.json")):
        try:
            found.append(_read(path))
        except HvdctrError as error:
            report.warn(error.fact, error.fix)
    return found


def remove(record: Record) -> None:
    """Forget an image. A file outside the store is the user's, and stays."""
    if record.in_store:
        record.path.unlink(missing_ok=True)
    _record_path(record.name).unlink(missing_ok=True)
