"""YAML files checked against a pydantic model, with mistakes reported by line."""

import difflib
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from hvdctr.core.errors import HvdctrError
from hvdctr.core.textfiles import read_text

_MOST_VALUES = 20_000  # aliases can make a small file stand for a huge one
Place = tuple[str | int, ...]


class Section(BaseModel):
    """A mapping with fixed keys, which may be written in any letter case."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        found = {}
        for key, value in given.items():
            if key.lower() in found:
                raise _KeyMistake(key, "is given twice")
            if key.lower() not in known:
                near = difflib.get_close_matches(key.lower(), known, 1)
                hint = f"did you mean {near[0]!r}?" if near else f"the keys here are {', '.join(known)}"
                raise _KeyMistake(key, f"is not a known key; {hint}")
            found[key.lower()] = value
        return {key: value for key, value in found.items() if value != ""}


class _KeyMistake(ValueError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Document:
    path: Path
    values: Any
    lines: dict[Place, int]
    fix: str

    def where(self, place: Place) -> str:
        """The file and the line of a value, or of the nearest one around it."""
        known = (_folded(place[:length]) for length in range(len(place), -1, -1))
        return f"{self.path}, line {next(self.lines[each] for each in known if each in self.lines)}"

    def mistake(self, place: Place, problem: str) -> HvdctrError:
        return HvdctrError(f"{self.where(place)}: {problem}", self.fix)


def load(path: Path, model: type[Model], what: str, fix: str) -> Model:
    document = read(path, what, fix)
    try:
        return model.model_validate(document.values)
    except ValidationError as error:
        place, problem = _first_mistake(error)
        name = next((part for part in reversed(place) if isinstance(part, str)), f"the {what}")
        raise document.mistake(place, f"{name} {problem}") from None


def read(path: Path, what: str, fix: str) -> Document:
    """Every scalar is kept as text, so that `3.10` and `no` stay what was written."""
    lines: dict[Place, int] = {}
    visited = itertools.count(1)

    def refuse(line: int, problem: str) -> HvdctrError:
        return HvdctrError(f"{path}, line {line}: {problem}", fix)

    def text_of(node: yaml.Node) -> str:
        if re.search(r"[\ud800-\udfff]", node.value):
            raise refuse(node.start_mark.line + 1, "a \\u escape here is half a character; write the character itself")
        return str(node.value)

    def plain(node: yaml.Node, place: Place) -> Any:
        line = node.start_mark.line + 1
        lines.setdefault(_folded(place), line)
        if next(visited) > _MOST_VALUES or len(place) > 20:
            raise refuse(line, f"this {what} is too large or too deeply nested")
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, (*place, index)) for index, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            return text_of(node)
        found = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or text_of(key) in found:
                raise refuse(key.start_mark.line + 1, "this key is given twice, or is not a plain word")
            lines[_folded((*place, key.value))] = key.start_mark.line + 1
            found[key.value] = plain(value, (*place, key.value))
        return found

    text = read_text(path, what)
    try:
        root = _compose(text)
    except yaml.MarkedYAMLError as error:
        if tab := re.search(r"(?m)^ *\t", text):
            fix = f"indent with spaces alone: line {text.count(chr(10), 0, tab.end()) + 1} has a tab"
        raise refuse(error.problem_mark.line + 1 if error.problem_mark else 1, f"not YAML: {error.problem}") from None
    except (ValueError, OverflowError):  # PyYAML hands an escape's number to chr() unchecked
        raise HvdctrError(f"{path} has a \\U escape that is no character", fix) from None
    except (yaml.YAMLError, RecursionError):
        raise HvdctrError(f"{path} is not YAML text", fix) from None
    if root is None:
        raise HvdctrError(f"the {what} {path} is empty", fix)
    return Document(path, plain(root, ()), lines, fix)


def _compose(text: str) -> yaml.Node | None:
    try:
        return yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError:
        # Tabs and no-break spaces are mended only in a file that fails as it is, so a script keeps its own.
        text = text.replace("\N{NO-BREAK SPACE}", " ")
        indented = re.sub(r"(?m)^[ \t]+", lambda blank: blank[0].replace("\t", "  "), text)
        spaced = re.sub(r"(?m)(?<=[:-])\t+|(?<!\t)\t+(?=#|$)", " ", indented)
        return yaml.compose(spaced, yaml.BaseLoader)


def _folded(place: Place) -> Place:
    return tuple(part.lower() if isinstance(part, str) else part for part in place)


def _first_mistake(error: ValidationError) -> tuple[Place, str]:
    mistake = error.errors()[0]
    place = tuple(part for part in mistake["loc"] if part != "[key]")
    cause = mistake.get("ctx", {}).get("error")
    if isinstance(cause, _KeyMistake):
        return (*place, cause.key), str(cause)
    wordings = {
        "missing": "is missing",
        "string_type": "must be one piece of text; put quotes around text that holds ': ' or starts with '[' or '{'",
        "tuple_type": "must be a list",
        "dict_type": "must be a mapping of names to values",
        "model_type": "must be a mapping of keys to values",
    }
    return place, str(cause or wordings.get(mistake["type"], f"is wrong: {mistake['msg'].lower()}"))
