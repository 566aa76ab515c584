"""Prints where this Python keeps what a stack is made of, as JSON. See interpreter.Layout.

It is run as a script by the executable of the process that is to be read. It parks a thread in known functions, and
searches its own memory for their addresses, so it needs no table of versions and builds.
"""

import ctypes
import json
import os
import struct
import sys
import threading
from typing import Any, Dict, Iterator, List, Tuple

_WORD = 8
_TAGS = 3  # from 3.14 on, the low bits of a pointer in a frame
_FIRST_LINE = 4321
# The padding gives each frame a count of instructions that nothing else in it equals.
_PADDING = "".join(f"    v{number} = mark\n" for number in range(37))
_PARKED = "\n" * (_FIRST_LINE - 1) + (
    f"def inner(mark, parked, lock):\n{_PADDING}    parked.append(getframe())\n    lock.acquire()\n"
    f"def outer(mark, parked, lock):\n{_PADDING * 2}    inner(mark, parked, lock)\n"
)


class _Search:
    def __init__(self) -> None:
        self._memory = os.open("/proc/self/mem", os.O_RDONLY)

    def numbers(self, address: int, count: int, kind: str = "Q") -> List[int]:
        """Fewer than `count`, if the memory ends."""
        size = struct.calcsize(kind)
        try:
            data = os.pread(self._memory, count * size, address)
        except (OSError, OverflowError):
            return []
        return list(struct.unpack_from(f"{len(data) // size}{kind}", data))

    def pointers(self, address: int, count: int) -> List[int]:
        return [each & ~_TAGS for each in self.numbers(address, count)]

    def offset(self, address: int, wanted: int, count: int = 40) -> int:
        return self.pointers(address, count).index(wanted) * _WORD

    def follow(self, address: int, offset: int) -> int:
        return (self.pointers(address + offset, 1) or [0])[0]

    def _within_two_steps(self, thread: int) -> Iterator[Tuple[List[int], int]]:
        near = list(enumerate(self.pointers(thread, 16)))
        yield from (([at * _WORD], address) for at, address in near)
        for at, address in near:
            yield from (([at * _WORD, far * _WORD], each) for far, each in enumerate(self.pointers(address, 3)))

    def frames(self, thread: int, inner: Any, outer: Any) -> Dict[str, Any]:
        """The way from a thread to its innermost frame, and from a frame to its code and to its caller's frame."""
        for path, frame in self._within_two_steps(thread):
            words = self.pointers(frame, 8)
            code = words.index(id(inner.f_code)) * _WORD if id(inner.f_code) in words else None
            for back, caller in enumerate(words):
                if code is not None and self.follow(caller, code) == id(outer.f_code):
                    found = {"to_frame": path, "code": code, "back": back * _WORD}
                    found["globals"] = self.offset(frame, id(inner.f_globals))
                    found["locals"] = self.offset(frame, id(_PARKED), 80)
                    return {**found, **self._instruction([(frame, inner), (caller, outer)])}
        raise LookupError("no frame")

    def _instruction(self, frames: List[Tuple[int, Any]]) -> Dict[str, int]:
        """A frame has its instruction's address from 3.11 on, its index in 3.10, and its offset before."""
        is_address, unit = sys.version_info >= (3, 11), 2 if sys.version_info[:2] == (3, 10) else 1
        start = type(frames[0][1].f_code).__basicsize__ if is_address else 0
        places = []
        for address, frame in frames:
            wanted = id(frame.f_code) + start + frame.f_lasti if is_address else frame.f_lasti // unit
            numbers = self.numbers(address, 40, "Q" if is_address else "i")
            places.append({at * (_WORD if is_address else 4) for at, each in enumerate(numbers) if each == wanted})
        return {"instruction": min(places[0] & places[1]), "instructions": start}

    def code(self, code: Any) -> Dict[str, int]:
        table = code.co_linetable if sys.version_info >= (3, 10) else code.co_lnotab
        fields = {"file": code.co_filename, "function": code.co_name, "line_table": table}
        numbers = self.numbers(id(code), 40, "i")
        counts = {"first_line": numbers.index(_FIRST_LINE) * 4, "local_count": numbers.index(code.co_nlocals) * 4}
        return {**counts, **{name: self.offset(id(code), id(value)) for name, value in fields.items()}}

    def text(self) -> Dict[str, int]:
        """A string's flags have three bits for its characters' width, then one for being compact and one for ASCII."""
        narrow, wide = (chr(number) * 2 for number in (0xE9, 0x20AC))
        states = [self.numbers(id(each) + object.__basicsize__ + 2 * _WORD, 1, "H")[0] for each in (narrow, wide)]
        return {
            "kind_shift": next(at for at in range(12) if [each >> at & 15 for each in states] == [8 | 1, 8 | 2]),
            "ascii_start": sys.getsizeof("") - 1,
            "text_start": sys.getsizeof(narrow) - 3,
        }


def _module_of(address: int) -> Tuple[str, int]:
    """The executable or the library that holds this address, and where that is mapped."""
    with open("/proc/self/maps", errors="surrogateescape") as stream:
        rows = [line.rstrip("\n").split(None, 5) for line in stream]
    spans = [(row[-1], [int(each, 16) for each in row[0].split("-")]) for row in rows]
    path = next(path for path, (start, end) in spans if start <= address < end)
    return path, next(start for other, (start, _) in spans if other == path)


def _call(name: str, *pointers: int) -> int:
    function = getattr(ctypes.pythonapi, name)
    function.restype = ctypes.c_void_p
    return int(function(*map(ctypes.c_void_p, pointers)))


def find() -> Dict[str, Any]:
    search, lock = _Search(), threading.Lock()
    space: Dict[str, Any] = {"getframe": sys._getframe}
    parked: List[Any] = []
    exec(compile(_PARKED, "<parked>", "exec"), space)
    lock.acquire()
    threading.Thread(target=space["outer"], args=(_PARKED, parked, lock), daemon=True).start()
    while not parked or parked[0].f_lineno != _FIRST_LINE + _PADDING.count("\n") + 2:
        lock.acquire(timeout=0.002)
    interpreter = _call("PyInterpreterState_Head")
    thread = _call("PyInterpreterState_ThreadHead", interpreter)
    module, base = _module_of(id(None))
    has_runtime = sys.version_info >= (3, 7)
    statics = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime")) if has_runtime else id(None)
    return {
        "version": sys.version_info[1],
        "module": module,
        "interpreter": statics + search.offset(statics, interpreter, 1 << 16) - base,
        "code_type": id(type(parked[0].f_code)) - base,
        "number_types": [id(int) - base, id(float) - base],
        "header": object.__basicsize__,
        "threads": search.offset(interpreter, thread, 1 << 15),
        "next_thread": search.offset(thread, _call("PyThreadState_Get")),
        **search.frames(thread, parked[0], parked[0].f_back),
        **search.code(parked[0].f_code),
        **search.text(),
    }


if __name__ == "__main__":
    print(json.dumps(find()), flush=True)
    os._exit(0)
