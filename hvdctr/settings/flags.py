"""A parser for command lines in mpirun's style, which Typer misreads: it takes -Host for -H ost, and cannot repeat
an option of two values. One table of flags drives the parsing, the help and the job file."""

import difflib
import itertools
import textwrap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from hvdctr.core.errors import HvdctrError, UsageError

Value = TypeVar("Value")
ON, OFF = "true", "false"


@dataclass(frozen=True)
class Flag:
    key: str  # also its name in a job file
    spellings: str  # separated by spaces
    values: str  # the name of each value that follows, separated by spaces; none for a switch
    help: str
    section: str = ""
    negations: str = ""  # the spellings that turn a switch off
    adds_up: bool = False  # a later use adds to earlier ones, even to a file's
    rewrite: Callable[..., list[str]] | None = None  # from its values to the words that are read in its place

    @classmethod
    def standing_for(cls, values: int, rewrite: Callable[..., list[str]]) -> "Flag":
        """Another program's option, which has this many values."""
        return cls("", "", "VALUE " * values, "", rewrite=rewrite)

    @property
    def words(self) -> list[str]:
        return f"{self.spellings} {self.negations}".split()


@dataclass(frozen=True)
class SchedulerFlags:
    """The options that `submit` has beside launch's. A job file holds them under this name."""

    name: str
    flags: Sequence[Flag]
    other: Callable[[str], Flag | None] = lambda _: None
    unused: Collection[str] = ()  # launch's settings that it refuses, and so does not take from a cluster


def section(title: str, *flags: Flag) -> list[Flag]:
    return [replace(flag, section=title) for flag in flags]


@dataclass(frozen=True)
class Use:
    name: str  # as the user wrote it
    values: tuple[str, ...]
    place: str = ""  # such as a file and its line, if it is not from the command line

    def read(self, read: Callable[..., Value]) -> Value:
        """Call a function with the values. Its ValueError says what it expects; any error gets this use's place."""
        where = f"{self.place}: " if self.place else ""
        try:
            return read(*self.values)
        except ValueError as expected:
            raise UsageError(f"{where}{self.name} is {' '.join(self.values)!r}", f"give {expected}") from None
        except HvdctrError as error:
            error.fact = where + error.fact
            raise


@dataclass(frozen=True)
class Parsed:
    given: dict[str, list[Use]]
    command: tuple[str, ...] = ()

    def __contains__(self, key: str) -> bool:
        return key in self.given

    def each(self, key: str, read: Callable[..., Value]) -> list[Value]:
        return [use.read(read) for use in self.given.get(key, [])]

    def last(self, key: str, read: Callable[..., Value]) -> Value | None:
        return self.each(key, read)[-1] if key in self else None

    def text(self, key: str) -> str | None:
        return self.last(key, str)

    def switch(self, key: str) -> bool:
        return self.text(key) == ON

    def number(self, key: str, most: int, least: int = 1) -> int | None:
        return self.last(key, lambda text: whole_number(text, most, least))

    def without(self, keys: Collection[str]) -> "Parsed":
        return replace(self, given={key: uses for key, uses in self.given.items() if key not in keys})

    def origins(self) -> dict[str, list[str]]:
        """Where each setting was given."""
        places = {key: [use.place or "the command line" for use in uses] for key, uses in self.given.items()}
        return {key: list(dict.fromkeys(each)) for key, each in places.items() if key not in ("dry-run", "json")}

    def origin_lines(self) -> list[str]:
        return [f"{key}: from {'; '.join(places)}" for key, places in self.origins().items()]

    def over(self, earlier: "Parsed", table: Sequence[Flag]) -> "Parsed":
        """These settings, and those of the earlier that they do not override."""
        adding = {flag.key for flag in table if flag.adds_up} & earlier.given.keys() & self.given.keys()
        both = {key: earlier.given[key] + self.given[key] for key in adding}
        return Parsed(earlier.given | self.given | both, self.command or earlier.command)


def whole_number(text: str, most: int, least: int = 1) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 12 and least <= int(text) <= most):
        raise ValueError(f"a whole number from {least} to {most}")
    return int(text)


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(f"one of: {', '.join(choices)}")

    return read


def parse(
    table: Sequence[Flag],
    words: Sequence[str],
    other: Callable[[str], Flag | None] = lambda _: None,
    getopt: bool = False,
) -> Parsed:
    """Parse options up to the first other word, or `--`. The rest is the user's command.

    `other` may know a flag that the table does not. With `getopt`, a value may be joined to its letter, as in -N2, and
    a switch may be followed by `true` or `false`.
    """
    flags = {spelling: flag for flag in table for spelling in flag.words}
    given: dict[str, list[Use]] = {}
    rest = list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        spelling, equals, attached = word.partition("=")
        if spelling == "--":
            break
        flag = flags.get(spelling) or other(spelling + equals)
        if not flag and getopt and word[2:] and word[1] != "-":
            flag = flags.get(word[:2]) or other(word[:2])
            spelling, equals, attached = (word[:2], "=", word[2:]) if flag else (spelling, equals, attached)
        if not flag:
            near = difflib.get_close_matches(spelling, flags, 1)
            fix = f"did you mean {near[0]}?" if near else "--help lists them; your program's own go after its name"
            raise UsageError(f"there is no option {spelling}", fix)
        names = flag.values.split()
        if getopt and not names and not equals and rest[1:] and rest[0].lower() in (ON, OFF):
            equals, attached = "=", rest.pop(0)
        if equals and not names and attached.lower() not in (ON, OFF):
            raise UsageError(f"{spelling} takes no value", f"write just {spelling}")
        values = [attached] if equals and names else []
        while len(values) < len(names):
            if not rest or rest[0] in flags or rest[0] == "--":
                raise UsageError(f"{spelling} lacks a value", f"write {spelling} {' '.join(names)}")
            values.append(rest.pop(0))
        state = OFF if (spelling in flag.negations.split()) != (attached.lower() == OFF) else ON
        if not flag.rewrite:
            given.setdefault(flag.key, []).append(Use(spelling, tuple(values) if names else (state,)))
        elif names or state == ON:
            rest[:0] = flag.rewrite(*values)
    return Parsed(given, tuple(rest))


def help_text(table: Sequence[Flag]) -> str:
    lines, indent = [], " " * 36
    for section, flags in itertools.groupby(table, lambda flag: flag.section):
        lines.append(f"\n{section}:")
        for flag in flags:
            usage = f"  {', '.join(flag.words)} {flag.values}".rstrip()
            if len(usage) > len(indent) - 2:
                lines.append(usage)
                usage = ""
            lines.append(
                textwrap.fill(flag.help, 118, initial_indent=usage.ljust(len(indent)), subsequent_indent=indent)
            )
    return "\n".join(lines)


def written_out(given: Parsed, table: Sequence[Flag]) -> list[list[str]]:
    """The words of each use of the table's flags, as `parse` would read them back."""

    def words(flag: Flag, use: Use) -> list[str]:
        name = f"--{flag.key}" if f"--{flag.key}" in flag.spellings.split() else flag.spellings.split()[0]
        if not flag.values:
            return [name if use.values == (ON,) else f"{name}={OFF}"]
        return [f"{name}={use.values[0]}"] if len(use.values) == 1 else [name, *use.values]

    return [words(flag, use) for flag in table for use in given.given.get(flag.key, [])]
