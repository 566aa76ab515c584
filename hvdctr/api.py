"""hvdctr from Python. This module is the public API, and every other is private. See docs/python.md."""

import io
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from hvdctr.cli import flags, launch_settings
from hvdctr.cli.launch_flags import SETTINGS
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.images import build as building
from hvdctr.images import importing, reference
from hvdctr.images.manifests import Platform
from hvdctr.images.store import Record
from hvdctr.launch import lifecycle

__all__ = ["HvdctrError", "Image", "build", "import_image", "launch"]

_COMPRESSIONS = ("zstd", "gzip", "lz4", "none")
_BUILDERS = ("auto", "docker", "rootless", "enroot", "bwrap")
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
        settings=parameters or {},
        builder=_chosen(builder, _BUILDERS),
        compression=_chosen(compression, _COMPRESSIONS),
        force=force,
    )
    return _image(building.build(building.plan(os.fspath(recipe), options)))


def launch(
    command: Sequence[str | os.PathLike[str]],
    *,
    stdout: BinaryIO | None = None,
    stderr: BinaryIO | None = None,
    **settings: Any,
) -> None:
    """As `hvdctr launch`. The settings are a job file's keys, with `_` for `-`. A job that fails raises its cause."""
    if isinstance(command, str):
        raise UsageError("the command is one string", 'give its words, as in ["python", "train.py"]')
    given = {}
    for key, value in settings.items():
        if key not in _FLAGS:
            raise UsageError(f"launch has no setting {key!r}", "the keys of a job file are its settings")
        if uses := [flags.Use(key, values) for values in _values(_FLAGS[key], value)]:
            given[_FLAGS[key].key] = uses
    asked = launch_settings.read(launch_settings.with_files(flags.Parsed(given, tuple(map(_text, command)))))
    streams = {"stdout": stdout or _as_binary(sys.stdout), "stderr": stderr or _as_binary(sys.stderr)}
    lifecycle.launch(asked, streams=streams)


def _image(record: Record) -> Image:
    return Image(record.name, record.path, record.source, record.digest)


def _chosen(value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise UsageError(f"{value!r} is no choice", f"give one of: {', '.join(choices)}")
    return value


def _text(value: Any) -> str:
    return str(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _values(flag: flags.Flag, value: Any) -> list[tuple[str, ...]]:
    """Those of each use of the flag."""
    if value is None:
        return []
    if not flag.values:
        return [(flags.ON if value else flags.OFF,)]
    count, items = len(flag.values.split()), value if isinstance(value, list | tuple) else [value]
    if isinstance(value, Mapping):
        return [(key, _text(each)) if count == 2 else (f"{key}={_text(each)}",) for key, each in value.items()]
    if count == 2 and (flag.adds_up or len(items) != 2):
        raise UsageError(f"{flag.key} is {value!r}", "give a mapping" if flag.adds_up else "give two values")
    texts = tuple(map(_text, items))
    return [texts] if count == 2 else [(each,) for each in texts] if flag.adds_up else [(",".join(texts),)]


class _Decoding(io.RawIOBase):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, data: Any) -> int:
        self._stream.write(bytes(data).decode(errors="replace"))
        return len(data)


def _as_binary(stream: TextIO) -> BinaryIO:
    """A notebook's streams take only text."""
    stream.flush()
    return cast(BinaryIO, getattr(stream, "buffer", None) or _Decoding(stream))
