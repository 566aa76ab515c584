"""A parser for command lines in mpirun's style, which Typer misreads: it takes -Host for -H ost, and cannot repeat
an option of two values. One table of flags drives both the parsing and the help."""

import difflib
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from hvdctr.core.errors import UsageError


@dataclass(frozen=True)
class Flag:
    key: str
    spellings: str  # separated by spaces
    values: str  # the name of each value that follows, separated by spaces
    help: str


@dataclass(frozen=True)
class Parsed:
    given: dict[str, list[tuple[str, tuple[str, ...]]]]  # by key: each use, as its spelling and its values
    command: tuple[str, ...]

    def __contains__(self, key: str) -> bool:
        return key in self.given

    def all(self, key: str) -> list[str]:
        return [values[0] for _, values in self.given.get(key, [])]

    def text(self, key: str) -> str | None:
        return self.all(key)[-1] if key in self else None

    def number(self, key: str, most: int) -> int | None:
        if key not in self:
            return None
        spelling, (text,) = self.given[key][-1]
        if not (text.isascii() and text.isdigit() and len(text) < 10 and 1 <= int(text) <= most):
            raise UsageError(f"{spelling} is {text!r}", f"give a whole number from 1 to {most}")
        return int(text)


def parse(table: Sequence[Flag], words: Sequence[str]) -> Parsed:
    """Everything from the first word that is no flag, or from after `--`, is the user's command."""
    flags = {spelling: flag for flag in table for spelling in flag.spellings.split()}
    given: dict[str, list[tuple[str, tuple[str, ...]]]] = {}
    rest = list(words)
    while rest and rest[0].startswith("-"):
        spelling, equals, attached = rest.pop(0).partition("=")
        if spelling == "--":
            break
        if spelling not in flags:
            near = difflib.get_close_matches(spelling, flags, 1)
            fix = f"did you mean {near[0]}?" if near else "--help lists them; your program's own go after its name"
            raise UsageError(f"there is no option {spelling}", fix)
        names = flags[spelling].values.split()
        if equals and not names:
            raise UsageError(f"{spelling} takes no value", f"write just {spelling}")
        values = [attached] if equals else []
        while len(values) < len(names):
            if not rest or rest[0] in flags or rest[0] == "--":
                raise UsageError(f"{spelling} lacks a value", f"write {spelling} {' '.join(names)}")
            values.append(rest.pop(0))
        given.setdefault(flags[spelling].key, []).append((spelling, tuple(values)))
    return Parsed(given, tuple(rest))


def help_text(table: Sequence[Flag]) -> str:
    lines, indent = [], " " * 36
    for flag in table:
        usage = f"  {', '.join(flag.spellings.split())} {flag.values}".rstrip()
        if len(usage) > len(indent) - 2:
            lines.append(usage)
            usage = ""
        lines.append(textwrap.fill(flag.help, 118, initial_indent=usage.ljust(len(indent)), subsequent_indent=indent))
    return "\n".join(lines)
