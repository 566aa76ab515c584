"""Reading the text files that people write, however their editor saved them."""

import codecs
from pathlib import Path

from hvdctr.core.errors import HvdctrError

LARGEST_FILE = 1 << 20


def read_text(path: Path, what: str) -> str:
    """A file's text with plain newlines. `what` names the kind of file in errors."""
    try:
        with path.open("rb") as stream:
            raw = stream.read(LARGEST_FILE + 1)
    except OSError as error:
        raise HvdctrError(f"cannot read the {what} {path}: {error.strerror}", "check the path") from None
    if len(raw) > LARGEST_FILE:
        raise HvdctrError(f"{path} is larger than 1 MiB, the limit for a {what}", "check that this is the right file")
    try:  # Windows writes UTF-16, with a byte order mark
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise HvdctrError(f"{path}, line {line}: this is not UTF-8 text", "save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
