"""The frames that the launcher and an agent exchange: a JSON message, then raw bytes."""

import json
import os
import struct
from typing import Any, Callable, Dict, Optional, Tuple

Message = Dict[str, Any]
Frame = Tuple[Message, bytes]

# Login scripts may print anything before the agent starts. Frames begin after this line.
GREETING = b"\nhvdctr-agent-ready\n"
BEAT_SECONDS = 1.0  # between the frames {"beat": LEASE}, by which each end knows that the other is there
_SIZES = struct.Struct(">II")


def encode(message: Message, data: bytes = b"") -> bytes:
    # Text travels as its file-system bytes, so a path or an argument survives a node whose locale is ASCII.
    text = os.fsencode(json.dumps(message, ensure_ascii=False))
    return _SIZES.pack(len(text), len(data)) + text + data


def take(buffer: bytearray) -> Optional[Frame]:
    """Remove the first frame from a buffer, if all of it is there."""
    if len(buffer) < _SIZES.size:
        return None
    text_size, data_size = _SIZES.unpack_from(buffer)
    middle = _SIZES.size + text_size
    if len(buffer) < middle + data_size:
        return None
    frame = json.loads(os.fsdecode(bytes(buffer[_SIZES.size : middle]))), bytes(buffer[middle : middle + data_size])
    del buffer[: middle + data_size]
    return frame


def send(fd: int, message: Message, data: bytes = b"") -> None:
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
        return json.loads(os.fsdecode(exactly(text_size))), exactly(data_size)
    except (EOFError, ConnectionResetError):
        return None


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]
