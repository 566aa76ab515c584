"""hvdctr from Python. This module is the public API, and every other is private. See docs/python.md."""

import codecs
import io
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast, get_args

from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.images import importing
from hvdctr.images.build import building
from hvdctr.images.sources import reference
from hvdctr.images.sources.manifests import Platform
from hvdctr.images.store import Record
from hvdctr.launch import lifecycle
from hvdctr.settings import keywords
from hvdctr.settings.values import BuilderName, CompressionName

__all__ = ["HvdctrError", "Image", "build", "import_image", "launch"]

_COMPRESSIONS = get_args(CompressionName)
_BUILDERS = get_args(BuilderName)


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
    return _image(importing.import_image(found, path, _chosen(compression, _COMPRESSIONS), wanted, plain_http, force))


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
        settings={name: keywords.text(value) for name, value in (parameters or {}).items()},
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
    job = lifecycle.located(keywords.job_spec(command, settings))
    streams = {"stdout": _as_binary(stdout or sys.stdout), "stderr": _as_binary(stderr or sys.stderr)}
    terminal = isinstance(shown := stdout or sys.stdout, io.IOBase) and shown.isatty()
    lifecycle.launch(replace(job, terminal=terminal), streams=streams)


def _image(record: Record) -> Image:
    return Image(record.name, record.path, record.source, record.digest)


def _chosen(value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise UsageError(f"{value!r} is no choice", f"give one of: {', '.join(choices)}")
    return value


class _Decoding(io.RawIOBase):
    def __init__(self, stream: io.TextIOBase) -> None:
        self._stream, self._decoder = stream, codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, data: Any) -> int:
        self._stream.write(self._decoder.decode(bytes(data)))
        self._stream.flush()
        return len(data)


def _as_binary(stream: Any) -> BinaryIO:
    """A stream that takes bytes. Those of a notebook take only text, so they are wrapped."""
    return cast(BinaryIO, _Decoding(stream) if isinstance(stream, io.TextIOBase) else getattr(stream, "buffer", stream))
