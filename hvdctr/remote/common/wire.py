"""The frames that the controller and an agent exchange: a message in JSON, then raw bytes.

A message is None, or one of this package's named tuples. It may hold those, lists, tuples, dicts and JSON's scalars.
"""

import functools
import importlib
import json
import os
import select
import struct
import zlib
from typing import Any, Callable, Dict, NamedTuple, Optional, Tuple

Frame = Tuple[Any, bytes]

# Login scripts may print anything before the agent starts. Frames begin after this line.
GREETING = b"\nhvdctr-agent-ready\n"
BEAT_SECONDS = 1.0

_SIZES = struct.Struct(">II")
_WORTH_PACKING = 1 << 15
_PACKED = b"x"  # how zlib's output starts, and no JSON does
_PACKAGE = __name__.rsplit(".", 2)[0]  # its name differs between the two ends


class Call(NamedTuple):
    operation: str
    arguments: Tuple[Any, ...]
    keywords: Dict[str, Any]


class Reply(NamedTuple):
    value: Any


class Failure(NamedTuple):
    """An operation has raised an HvdctrError."""

    fact: str
    fix: Optional[str] = None
    detail: str = ""


class Crash(NamedTuple):
    traceback: str


class UploadRequest(NamedTuple):
    """An operation is ready for the bytes that go with its call. An empty frame ends them."""


class Beat(NamedTuple):
    """Each end sends these to show that it is there."""

    lease: Optional[float] = None  # how long the agent is to wait for the controller's next
    busy: bool = False  # the agent is computing, or waiting for a processor


def name_of(member: Any) -> str:
    """The name by which the other end finds one of this package's functions or classes."""
    return f"{member.__module__[len(_PACKAGE) :]}:{member.__name__}"


@functools.lru_cache(None)
def find(name: str) -> Any:
    module, _, member = name.partition(":")
    return getattr(importlib.import_module(_PACKAGE + module), member)


def _to_json(value: Any) -> Any:
    """Every sequence becomes a list that starts with the name of its type."""
    if isinstance(value, dict):
        return {key: _to_json(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [name_of(type(value)) if hasattr(value, "_fields") else type(value).__name__, *map(_to_json, value)]
    return value


def _from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _from_json(each) for key, each in value.items()}
    if not isinstance(value, list):
        return value
    # Only named tuples have _make, so a frame cannot have anything else called.
    make = {"list": list, "tuple": tuple}.get(value[0]) or find(value[0])._make
    return make(map(_from_json, value[1:]))


def encode(message: Any, data: bytes = b"") -> bytes:
    # Text travels as its file-system bytes, so a path or an argument survives a host whose locale is ASCII.
    text = os.fsencode(json.dumps(_to_json(message), ensure_ascii=False))
    if len(text) > _WORTH_PACKING:  # a list of a folder's files, say
        text = zlib.compress(text, 1)
    return _SIZES.pack(len(text), len(data)) + text + data


def _decode(text: bytes) -> Any:
    return _from_json(json.loads(os.fsdecode(zlib.decompress(text) if text.startswith(_PACKED) else text)))


def take(buffer: bytearray) -> Optional[Frame]:
    """Remove the first frame from a buffer, if all of it is there."""
    if len(buffer) < _SIZES.size:
        return None
    text_size, data_size = _SIZES.unpack_from(buffer)
    middle = _SIZES.size + text_size
    if len(buffer) < middle + data_size:
        return None
    frame = _decode(bytes(buffer[_SIZES.size : middle])), bytes(buffer[middle : middle + data_size])
    del buffer[: middle + data_size]
    return frame


def send(fd: int, message: Any, data: bytes = b"") -> None:
    write_all(fd, encode(message, data))


def receive(fd: int, read: Callable[[int, int], bytes] = os.read) -> Optional[Frame]:
    """The next frame, or None once the other end has gone."""

    def exactly(size: int) -> bytes:
        parts = []
        while size:
            parts.append(read(fd, min(size, 1 << 20)))
            if not parts[-1]:
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)

    try:
        text_size, data_size = _SIZES.unpack(exactly(_SIZES.size))
        return _decode(exactly(text_size)), exactly(data_size)
    except (EOFError, ConnectionResetError):
        return None


def write_all(fd: int, data: bytes) -> None:
    """Write it all, even if another user of the descriptor has made it non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])
