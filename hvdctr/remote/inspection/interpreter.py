"""Reading a Python process's stacks out of its memory.

The process takes no part, so it may be stopped, or stuck in native code with the interpreter's lock. Nor is it paused:
one that runs may change what we read, and is then read again.
"""

import contextlib
import os
import struct
from typing import Iterator, List, NamedTuple, Sequence

from .line_tables import line_at

_TRIES = 8
_MOST_THREADS, _MOST_FRAMES, _MOST_BYTES = 2000, 5000, 1 << 22
_MOST_VARIABLE_BYTES = 1 << 13
_TAGS = 3  # from 3.14 on, the low bits of a pointer in a frame
_CHARACTERS = {1: "B", 2: "H", 4: "I"}  # the format of a string's characters for `struct`, by their width in bytes
_INTERPRETERS_OWN = ("<interpreter trampoline>", "<shim>", "__init__")  # the files of frames that no traceback shows


class Layout(NamedTuple):
    """Offsets in bytes, as layout.py has found them."""

    version: int  # the N of Python 3.N
    module: str  # the file that holds the interpreter. From where it is mapped:
    interpreter: int
    code_type: int
    number_types: Sequence[int]
    header: int  # the size of every object's, which ends in its type
    threads: int  # in the interpreter
    next_thread: int  # in a thread
    to_frame: Sequence[int]
    code: int  # in a frame
    back: int
    globals: int
    locals: int
    instruction: int
    instructions: int  # in a code object
    file: int
    function: int
    line_table: int
    first_line: int
    local_count: int
    kind_shift: int  # in a string
    ascii_start: int
    text_start: int


class Call(NamedTuple):
    """A frame."""

    file: str
    line: int
    function: str
    state: int  # a hash of its instruction, and of the objects that its variables name


class Interpreter:
    def __init__(self, memory: int, layout: Layout, base: int) -> None:
        """`memory` is the process's /proc/PID/mem, and `base` is where the layout's module is mapped in it."""
        self._memory, self._layout, self._base = memory, layout, base

    def stacks(self, all_threads: bool) -> List[List[Call]]:
        """The main thread's, then the others' if they are wanted. The innermost frame is last."""
        for _ in range(_TRIES):
            try:
                return [self._stack(each) for each in self._threads()[: None if all_threads else 1]]
            except (OSError, OverflowError, ValueError):
                continue
        raise ValueError("its stack changes too fast to be read")

    def _read(self, address: int, size: int) -> bytes:
        data = os.pread(self._memory, size, address) if 0 <= size <= _MOST_BYTES else None
        if data is None or len(data) != size:
            raise ValueError
        return data

    def _number(self, address: int, kind: str = "Q") -> int:
        return int(struct.unpack(kind, self._read(address, struct.calcsize(kind)))[0])

    def _chain(self, address: int, link: int, most: int) -> List[int]:
        found: List[int] = []
        while address:
            if len(found) == most:
                raise ValueError
            found.append(address)
            address = self._number(address + link)
        return found

    def _threads(self) -> List[int]:
        """The oldest first."""
        layout = self._layout
        interpreter = self._number(self._base + layout.interpreter)
        newest = interpreter and self._number(interpreter + layout.threads)
        return self._chain(newest, layout.next_thread, _MOST_THREADS)[::-1]

    def _stack(self, thread: int) -> List[Call]:
        layout, innermost, calls = self._layout, thread, []
        for offset in layout.to_frame:
            innermost = self._number(innermost + offset)
        for frame in reversed(self._chain(innermost, layout.back, _MOST_FRAMES)):
            code = self._number(frame + layout.code) & ~_TAGS
            if code and self._number(code + layout.header - 8) == self._base + layout.code_type:
                calls.append(self._call(frame, code))
        return [each for each in calls if each.file not in _INTERPRETERS_OWN]

    def _call(self, frame: int, code: int) -> Call:
        layout = self._layout
        if layout.version >= 11:
            offset = self._number(frame + layout.instruction) - code - layout.instructions
        else:
            offset = self._number(frame + layout.instruction, "i") * (2 if layout.version == 10 else 1)
        table = self._bytes(self._number(code + layout.line_table))
        line = line_at(offset, table, self._number(code + layout.first_line, "i"), layout.version)
        file, function = (self._text(self._number(code + each)) for each in (layout.file, layout.function))
        if function == "<module>":
            variables = self._entries(self._number(frame + layout.globals))
        else:
            variables = self._read(frame + layout.locals, 8 * self._number(code + layout.local_count, "i"))
        return Call(file, line, function, hash((code, offset, variables, *self._numbers_among(variables))))

    def _numbers_among(self, pointers: bytes) -> Iterator[bytes]:
        """The values of those that are numbers, since a counter's new value often gets the address of its old."""
        header, kinds = self._layout.header, [self._base + each for each in self._layout.number_types]
        for (address,) in struct.iter_unpack("Q", pointers[:_MOST_VARIABLE_BYTES]):
            with contextlib.suppress(OSError, OverflowError, ValueError):  # no pointer, or none yet
                data = self._read((address & ~_TAGS) + header - 8, 20)
                if struct.unpack_from("Q", data)[0] in kinds:
                    yield data

    def _bytes(self, address: int) -> bytes:
        address += self._layout.header  # then come its size and its hash
        return self._read(address + 16, self._number(address))

    def _text(self, address: int) -> str:
        layout = self._layout
        length, _, state = struct.unpack("qqH", self._read(address + layout.header, 18))
        width, is_ascii = state >> layout.kind_shift & 7, state >> layout.kind_shift + 4 & 1
        if width not in _CHARACTERS:
            raise ValueError
        data = self._read(address + (layout.ascii_start if is_ascii else layout.text_start), length * width)
        text = "".join(map(chr, struct.unpack(f"{length}{_CHARACTERS[width]}", data)))
        return os.fsdecode(text.encode("utf-8", "surrogateescape"))  # as our own locale would have it

    def _entries(self, dictionary: int) -> bytes:
        """The pointers to a dictionary's keys and values. They follow a header, and a table of indexes."""
        keys = self._number(dictionary + self._layout.header + 16)
        if self._layout.version >= 11:
            return self._read(keys + 32 + (1 << self._number(keys + 9, "B")), 16 * self._number(keys + 24))
        size = self._number(keys + 8)
        indexes = size * (1 if size <= 0xFF else 2 if size <= 0xFFFF else 4)
        return self._read(keys + 40 + indexes, 24 * self._number(keys + 32))
