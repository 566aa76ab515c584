"""The frames that the launcher and an agent exchange: a JSON message, then raw bytes."""

import json
import os
import struct
from typing import Any, Dict, Optional, Tuple

Message = Dict[str, Any]

# Login scripts may print anything before the agent starts. Frames begin after this line.
GREETING = b"\nhvdctr-agent-ready\n"
_SIZES = struct.Struct(">II")


def send(fd: int, message: Message, data: bytes = b"") -> None:
    # Text travels as its file-system bytes, so a path or an argument survives a node whose locale is ASCII.
    text = os.fsencode(json.dumps(message, ensure_ascii=False))
    write_all(fd, _SIZES.pack(len(text), len(data)) + text + data)


def receive(fd: int) -> Optional[Tuple[Message, bytes]]:
    """The next frame, or None once the other end has gone."""
    try:
        text_size, data_size = _SIZES.unpack(_read(fd, _SIZES.size))
        return json.loads(os.fsdecode(_read(fd, text_size))), _read(fd, data_size)
    except (EOFError, ConnectionResetError):
        return None


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]


def _read(fd: int, size: int) -> bytes:
    parts = []
    while size:
        part = os.read(fd, min(size, 1 << 20))
        if not part:
            raise EOFError
        parts.append(part)
        size -= len(part)
    return b"".join(parts)
