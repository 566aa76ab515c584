"""From an instruction to its line, in each of CPython's three formats of line table.

They are described in its Objects/lnotab_notes.txt and InternalDocs/code_objects.md.
"""

import struct
from typing import Iterator, Tuple


def line_at(offset: int, table: bytes, first_line: int, version: int) -> int:
    """The line of the instruction at this offset in bytes. `version` is the N of Python 3.N."""
    spans = _locations(table) if version >= 11 else _pairs(table, version)
    line, end = first_line, 0
    for length, step in spans:
        line, end = line + step, end + length
        if offset < end:
            break
    return line


def _pairs(table: bytes, version: int) -> Iterator[Tuple[int, int]]:
    """Each span's length in bytes, and how many lines it lies after the last."""
    pairs = list(struct.iter_unpack("Bb", table[: len(table) & ~1]))
    if version == 10:
        return ((length, 0 if step == -128 else step) for length, step in pairs)  # -128 stands for no line
    return zip([length for length, _ in pairs] + [0], [0] + [step for _, step in pairs])  # a step follows its span


def _locations(table: bytes) -> Iterator[Tuple[int, int]]:
    for at, byte in enumerate(table):
        if byte & 0x80:  # an entry's first
            form = byte >> 3 & 15
            step = _signed(table[at + 1 : at + 7]) if form in (13, 14) else form - 10 if form in (11, 12) else 0
            yield 2 * ((byte & 7) + 1), step


def _signed(data: bytes) -> int:
    value = 0
    for at, byte in enumerate(data):
        value |= (byte & 63) << 6 * at
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1
