"""Reading YAML files, with mistakes reported by line: into a tree of `Value`s, or into a pydantic model."""

import difflib
import itertools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from hvdctr.core.errors import HvdctrError
from hvdctr.core.textfiles import read_text

VERSION_1 = r"(?i)v?1(\.0)*"
_MOST_VALUES = 20_000  # aliases can make a small file stand for a huge one
_DEEPEST = 20
_WORDINGS = {
    "missing": "is missing",
    "string_type": "must be one piece of text; put quotes around text that holds ': ' or starts with '[' or '{'",
    "tuple_type": "must be a list",
    "dict_type": "must be a mapping of names to values",
    "model_type": "must be a mapping of keys to values",
}
Model = TypeVar("Model", bound=BaseModel)


def plain_key(written: str) -> str:
    return written.lower().replace("_", "-")


class _KeyMistake(ValueError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def _checked_keys(keys: Iterable[str], known: Collection[str], hint: str = "") -> dict[str, str]:
    """Each key as written, by its plain spelling. `hint` is for an unknown key that resembles no known one."""
    found = {}
    for written in keys:
        key = plain_key(written)
        if key in found:
            raise _KeyMistake(written, "is given twice")
        if key not in known:
            near = difflib.get_close_matches(key, known, 1)
            raise _KeyMistake(written, "is not a known key" + (f"; did you mean {near[0]!r}?" if near else hint))
        found[key] = written
    return found


@dataclass(frozen=True)
class Value:
    """A value in a YAML file. Every scalar is kept as text, so that `3.10` and `no` stay what was written."""

    content: "str | list[Value] | dict[str, Value]"
    name: str  # its key as written; for an item, that of its list
    where: str  # the file and the line
    fix: str

    def mistake(self, problem: str) -> HvdctrError:
        return HvdctrError(f"{self.where}: {problem}", self.fix)

    def items(self) -> list["Value"]:
        """The items of a list. Any other value stands for a list of one."""
        return self.content if isinstance(self.content, list) else [self]

    def text(self) -> str:
        if not isinstance(self.content, str) or "\0" in self.content:
            raise self.mistake("this must be plain text; put quotes around text that holds ': '")
        return self.content

    def entries(self, known: Collection[str]) -> dict[str, "Value"]:
        """The values of a mapping with fixed keys, by plain key. A key without a value counts as absent."""
        if not isinstance(self.content, dict):
            raise self.mistake("this must be a mapping of keys to values")
        try:
            found = {key: self.content[written] for key, written in _checked_keys(self.content, known).items()}
        except _KeyMistake as error:
            raise self.content[error.key].mistake(f"{error.key} {error}") from None
        return {key: value for key, value in found.items() if value.content not in ("", "null", "~", [], {})}

    def plain(self) -> Any:
        """As ordinary strings, lists and dictionaries."""
        if isinstance(self.content, dict):
            return {key: value.plain() for key, value in self.content.items()}
        return [item.plain() for item in self.content] if isinstance(self.content, list) else self.content


class Section(BaseModel):
    """The model of a mapping with fixed keys. They are checked as in `Value.entries`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        keys = _checked_keys(given, known, f"; the keys here are {', '.join(known)}")
        return {key: given[written] for key, written in keys.items() if given[written] != ""}


def load(path: Path, model: type[Model], what: str, fix: str) -> Model:
    value = read(path, what, fix)
    try:
        return model.model_validate(value.plain())
    except ValidationError as error:
        mistake = error.errors()[0]
    place = [part for part in mistake["loc"] if part != "[key]"]
    cause = mistake.get("ctx", {}).get("error")
    if isinstance(cause, _KeyMistake):
        place.append(cause.key)
    name = next((part for part in reversed(place) if isinstance(part, str)), f"the {what}")
    problem = cause or _WORDINGS.get(mistake["type"], f"is wrong: {mistake['msg'].lower()}")
    raise _nearest(value, place).mistake(f"{name} {problem}")


def _nearest(value: Value, place: list[str | int]) -> Value:
    """The value at one of pydantic's locations or, if the file has none there, the nearest one around it."""
    for part in place:
        if isinstance(value.content, dict):
            by_key = {key.lower(): inner for key, inner in value.content.items()} | value.content
            value = by_key.get(str(part), value)
        elif isinstance(value.content, list) and isinstance(part, int):
            value = value.content[part]
    return value


def read(path: Path, what: str, fix: str) -> Value:
    """`what` names the kind of file in errors, and `fix` is their advice."""
    visited = itertools.count(1)

    def refuse(line: int, problem: str) -> HvdctrError:
        return HvdctrError(f"{path}, line {line}: {problem}", fix)

    def text_of(node: yaml.Node) -> str:
        if re.search(r"[\ud800-\udfff]", node.value):
            raise refuse(_line(node), "a \\u escape here is half a character; write the character itself")
        return str(node.value)

    def value_of(node: yaml.Node, name: str, line: int, depth: int) -> Value:
        if next(visited) > _MOST_VALUES or depth > _DEEPEST:
            raise refuse(_line(node), f"this {what} is too large or too deeply nested")
        if node.tag.startswith("!"):
            raise refuse(_line(node), f"YAML takes {node.tag!r} for a tag; put quotes around the value that holds it")
        where = f"{path}, line {line}"
        if isinstance(node, yaml.SequenceNode):
            return Value([value_of(item, name, _line(item), depth + 1) for item in node.value], name, where, fix)
        if not isinstance(node, yaml.MappingNode):
            return Value(text_of(node), name, where, fix)
        found: dict[str, Value] = {}
        for key, inner in node.value:
            if not isinstance(key, yaml.ScalarNode) or text_of(key) in found:
                raise refuse(_line(key), "this key is given twice, or is not a plain word")
            found[key.value] = value_of(inner, key.value, _line(key), depth + 1)
        return Value(found, name, where, fix)

    text = read_text(path, what)
    try:
        root = _compose(text)
    except yaml.MarkedYAMLError as error:
        if tab := re.search(r"(?m)^ *\t", text):
            fix = f"indent with spaces alone: line {text.count(chr(10), 0, tab.end()) + 1} has a tab"
        raise refuse(error.problem_mark.line + 1 if error.problem_mark else 1, f"not YAML: {error.problem}") from None
    except _TooLarge:
        raise HvdctrError(f"the {what} {path} is too large: it has over {_MOST_VALUES:,} values", fix) from None
    except (ValueError, OverflowError):  # PyYAML hands an escape's number to chr() unchecked
        raise HvdctrError(f"{path} has a \\U escape that is no character", fix) from None
    except (yaml.YAMLError, RecursionError):
        raise HvdctrError(f"{path} is not YAML text", fix) from None
    if root is None:
        raise HvdctrError(f"the {what} {path} is empty", fix)
    return value_of(root, "", _line(root), 0)


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


class _TooLarge(Exception):
    pass


class _Loader(yaml.BaseLoader):
    """Gives up at the limit, since reading all of a long list would take many seconds."""

    _count = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._count += 1
        if self._count > _MOST_VALUES:
            raise _TooLarge
        return super().compose_node(parent, index)


def _compose(text: str) -> yaml.Node | None:
    try:
        return yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError:
        # Tabs and no-break spaces are mended only in a file that fails as it is, so a script keeps its own.
        text = text.replace("\N{NO-BREAK SPACE}", " ")
        indented = re.sub(r"(?m)^[ \t]+", lambda blank: blank[0].replace("\t", "  "), text)
        spaced = re.sub(r"(?m)(?<=[:-])\t+|(?<!\t)\t+(?=#|$)", " ", indented)
        return yaml.compose(spaced, _Loader)
