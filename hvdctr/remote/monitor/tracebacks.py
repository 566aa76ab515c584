"""Reading a Python traceback out of a rank's last words."""

import re
from typing import NamedTuple, Optional

HEADER = b"Traceback (most recent call last):"
# A syntax error in the main script has no header.
_SYNTAX = rb'  File "[^"\n]*", line \d+\r?\n'
START = re.compile(re.escape(HEADER) + b"|" + _SYNTAX)
_LIBRARY = re.compile(r'  File "(?:[^"]*/(?:(?:site|dist)-packages|lib/python[\d.]+)/|<frozen|[^"]*__autograph_)')
_PYTORCHS_TAG = re.compile(rb"(?m)^\[rank\d+\]: ?")
_MOST_FRAMES = 6
_MOST_MESSAGE_LINES = 6
_WIDTH = 300


class Traceback(NamedTuple):
    exception: str  # its type, and the first line of its message
    short: str  # without the frames of libraries


def untagged(words: bytes) -> bytes:
    """Without the rank's number, which PyTorch puts before each line of a traceback."""
    return _PYTORCHS_TAG.sub(b"", words)


def last(words: bytes) -> Optional[Traceback]:
    """The last complete traceback in a rank's output."""
    words = untagged(words)
    starts = [found.end() for found in re.finditer(rb"(?<![ \t])" + re.escape(HEADER), words)]
    starts = starts or [found.start() for found in re.finditer(_SYNTAX, words)]
    if not starts:
        return None
    lines = [line[:_WIDTH] for line in words[starts[-1] :].decode(errors="replace").splitlines() if line.strip()]
    end = next((at for at, line in enumerate(lines) if not line.startswith(" ")), None)
    if end is None:
        return None
    frames = [each for each in re.split(r"\n(?=  File )", "\n".join(lines[:end])) if each]
    own = [each for each in frames if not _LIBRARY.match(each)] or frames[-2:]
    exception, *more = lines[end:]
    if len(more) > _MOST_MESSAGE_LINES:  # TensorFlow puts the point last
        more = ["...", *more[-_MOST_MESSAGE_LINES:]]
    short = "\n".join([HEADER.decode(), *own[-_MOST_FRAMES:], exception, *more])
    return Traceback(re.sub(r"^(?:\w+\.)+(?=\w+(:|$))", "", exception).rstrip(": "), short)
