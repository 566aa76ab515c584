"""What a stored image was built from, so that a launch can tell whether that has changed."""

import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel


class Origin(BaseModel, frozen=True):
    kind: Literal["recipe", "bundled", "dockerfile"]
    file: str  # by absolute path; a bundled recipe by its name
    copied: tuple[str, ...] = ()
    state: str
    name: str | None = None  # the rest as `hvdctr build` was given them
    base: str | None = None
    settings: dict[str, str] = {}
    builder: str = "auto"


def bundled_folder() -> Path:
    """Where the recipes that come with hvdctr are."""
    package = Path(__file__).parents[1]
    return package / "containers" if (package / "containers").is_dir() else package.parent / "containers"


def state_of(file: Path, copied: tuple[str, ...]) -> str:
    """A digest of a recipe's text, and of the sizes and times of what it copies."""
    stamps = [stamp for each in copied for stamp in _stamps(each)]
    return hashlib.sha256(file.read_bytes() + ascii(stamps).encode()).hexdigest()


def _stamps(top: str) -> Iterator[tuple[object, ...]]:
    inside = (os.path.join(parent, name) for parent, folders, files in os.walk(top) for name in (*folders, *files))
    for path in [top, *sorted(inside)]:
        try:
            found = os.stat(path, follow_symlinks=path == top)
        except FileNotFoundError:
            continue
        is_folder = stat.S_ISDIR(found.st_mode)  # whose times also change with a file that comes and goes
        yield (path, found.st_mode) if is_folder else (path, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
