"""hvdctr from Python. This module is the public API, and every other is private. See docs/python.md."""

import codecs
import difflib
import io
import numbers
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast, get_args

from hvdctr.cli.options import BuilderName, CompressionName
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.images import importing
from hvdctr.images.build import building as building
from hvdctr.images.sources import reference
from hvdctr.images.sources.manifests import Platform
from hvdctr.images.store import Record
from hvdctr.launch import lifecycle
from hvdctr.settings import flags, launch_settings
from hvdctr.settings.launch_flags import SETTINGS

__all__ = ["HvdctrError", "Image", "build", "import_image", "launch"]

_COMPRESSIONS = get_args(CompressionName)
_BUILDERS = get_args(BuilderName)
# A named job forks a supervisor, which is not for a library to do to its caller.
_FLAGS = {flag.key.replace("-", "_"): flag for flag in SETTINGS if flag.key not in ("name", "detach")}


@dataclass(frozen=True)
class Image:
    """A squashfs file. It can stand wherever a path can."""

    name: str
    path: Path
    source: str
    digest: str

    def __fspath__(self) -> str:
        return str(self.path)


def import_image(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    compression: str = "zstd",
    platform: str | None = None,
    plain_http: bool = False,
    force: bool = False,
) -> Image:
    """As `hvdctr import`, but without `output` the file goes into the store."""
    found, path = reference.parse(os.fspath(source)), Path(output) if output else None
    if path:
        importing.check_output(path, force)
    wanted = Platform.parse(platform) if platform else None
    return _image(importing.import_image(found, path, _chosen(compression, _COMPRESSIONS), wanted, plain_http))


def build(
    recipe: str | os.PathLike[str] = "cpu",
    output: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    base: str | os.PathLike[str] | None = None,
    parameters: Mapping[str, str] | None = None,
    builder: str = "auto",
    compression: str = "zstd",
    force: bool = False,
) -> Image:
    """As `hvdctr build`, from a recipe."""
    options = building.BuildOptions(
        name=name,
        output=Path(output) if output else None,
        base=os.fspath(base) if base else None,
        settings={name: _text(value) for name, value in (parameters or {}).items()},
        builder=_chosen(builder, _BUILDERS),
        compression=_chosen(compression, _COMPRESSIONS),
        force=force,
    )
    return _image(building.build(building.plan(os.fspath(recipe), options)))


def launch(
    command: Sequence[str | os.PathLike[str]],
    *,
    stdout: BinaryIO | TextIO | None = None,
    stderr: BinaryIO | TextIO | None = None,
    **settings: Any,
) -> None:
    """As `hvdctr launch`. Settings are named as in a job file, with `_` for `-`. A job that fails raises its cause."""
    if isinstance(command, str | bytes | os.PathLike):
        raise UsageError("the command is one string", 'give its words, as in ["python", "train.py"]')
    given = {}
    for key, value in settings.items():
        if key not in _FLAGS:
            near = difflib.get_close_matches(key, _FLAGS, 1, cutoff=0)
            raise UsageError(f"launch has no setting {key!r}", f"the nearest is {near[0]!r}")
        if uses := [flags.Use(key, values) for values in _values(_FLAGS[key], value)]:
            given[_FLAGS[key].key] = uses
    asked = launch_settings.read(launch_settings.with_files(flags.Parsed(given, tuple(map(_text, command)))))
    streams = {"stdout": _as_binary(stdout or sys.stdout), "stderr": _as_binary(stderr or sys.stderr)}
    lifecycle.launch(asked, streams=streams)


def _image(record: Record) -> Image:
    return Image(record.name, record.path, record.source, record.digest)


def _chosen(value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise UsageError(f"{value!r} is no choice", f"give one of: {', '.join(choices)}")
    return value


def _text(value: Any) -> str:
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str | numbers.Real):
        raise UsageError(f"{value!r} cannot be a value", "give text, a number or a path")
    return str(value)


def _values(flag: flags.Flag, value: Any) -> list[tuple[str, ...]]:
    """Those of each use of the flag."""
    count, items = len(flag.values.split()), value if isinstance(value, list | tuple | range) else [value]
    if value is None:
        return []
    if not count and isinstance(value, bool):
        return [(flags.ON if value else flags.OFF,)]
    if isinstance(value, Mapping) and flag.key in ("env", "mca"):
        pairs = [(_text(key), _text(each)) for key, each in value.items()]
        return [pair if flag.key == "mca" else ("=".join(pair),) for pair in pairs]
    if not count or flag.key == "mca" or (count == 2 and len(items) != 2):
        wanted = "True or False" if not count else "a mapping" if flag.key == "mca" else "two values"
        raise UsageError(f"{flag.key} is {value!r}", f"give {wanted}")
    texts = tuple(map(_text, items))
    return [texts] if count == 2 else [(each,) for each in texts] if flag.adds_up else [(",".join(texts),)]


class _Decoding(io.RawIOBase):
    def __init__(self, stream: io.TextIOBase) -> None:
        self._stream, self._decoder = stream, codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, data: Any) -> int:
        self._stream.write(self._decoder.decode(bytes(data)))
        self._stream.flush()
        return len(data)


def _as_binary(stream: Any) -> BinaryIO:
    """A notebook's streams take only text."""
    return cast(BinaryIO, _Decoding(stream) if isinstance(stream, io.TextIOBase) else getattr(stream, "buffer", stream))
