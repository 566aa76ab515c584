"""Recipes: a base image and the steps that follow it. docs/recipes.md describes the file."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from hvdctr.core import yamlfiles
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.core.yamlfiles import Section
from hvdctr.images.origins import bundled_folder
from hvdctr.remote.common.shell import VARIABLE_NAME

_MOST_STEPS = 100
_COMPARISON = r"[<>]=?|[=!~]==?"
_NAMES_AND_VERSIONS = re.compile(r"\w[\w\s.,*+<>=!~\[\]-]*")
_PARAMETER = re.compile(r"\$\{(\w+)\}")


def _matching(pattern: str | re.Pattern[str], problem: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(problem.format(repr(text)))
        return text

    return AfterValidator(check)


def _words(given: Any) -> Any:
    return given.split() if isinstance(given, str) else given


def _apt_packages(given: Any) -> Any:
    """`curl git`, `curl, git` and `[curl git]` all mean `[curl, git]`."""
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, list) or not all(isinstance(each, str) for each in items):
        return given
    return " ".join(items).replace(",", " ").split()


def _requirements(given: Any) -> Any:
    """Split a text into pip's requirements, and join again what YAML has split at the comma of `numpy>=1.20,<2`."""
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, list) or not all(isinstance(each, str) for each in items):
        return given
    found: list[str] = []
    for item in items:
        if found and re.match(_COMPARISON, item):
            found[-1] += f",{item}"
        elif re.search(r";|\s@\s", item) or (item is not given and not _NAMES_AND_VERSIONS.fullmatch(item)):
            found.append(item)  # a marker, a path or a URL may hold spaces and commas
        else:
            tight = re.sub(rf"\s*({_COMPARISON})\s*|(,)\s+(?=[^\[\]]*\])", r"\1\2", item)
            found += re.findall(rf"(?:\S*/\S*[^\s,]|\[[^\]]*\]|,(?={_COMPARISON})|[^\s,])+", tight)
    return found


Text = Annotated[str, _matching(r"[^\0]*", "holds a NUL character")]
Line = Annotated[str, _matching(r"[^\0\n]*", "must be one line")]
Variables = dict[Annotated[str, _matching(VARIABLE_NAME, "cannot name a variable")], Line]
Package = Annotated[str, _matching(r"[a-zA-Z0-9][^\s\0]*", "holds {}, which is not a package's name")]


class Pip(Section):
    packages: Annotated[tuple[Line, ...], BeforeValidator(_requirements), Field(min_length=1)]
    options: Annotated[tuple[Line, ...], BeforeValidator(_words)] = ()
    env: Variables = Field(default_factory=dict)  # for this step alone


class Copy(Section):
    source: Line = Field(alias="from")
    target: Annotated[str, _matching(r"/[^\0\n]*", "must be an absolute path in the image, not {}")] = Field(alias="to")


class Step(Section):
    apt: Annotated[tuple[Package, ...], BeforeValidator(_apt_packages)] = ()
    pip: Pip | None = None
    run: Text = ""
    files: Copy | None = Field(None, alias="copy")
    env: Variables = Field(default_factory=dict)
    takes: Annotated[int, Field(ge=0, le=86400)] = 0  # seconds, usually

    @field_validator("pip", mode="before")
    @classmethod
    def _short_pip(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else {"packages": given}

    @model_validator(mode="after")
    def _one_action(self) -> "Step":
        if sum(map(bool, (self.apt, self.pip, self.run.strip(), self.files, self.env))) != 1:
            raise ValueError("must each have one of apt, pip, run, copy and env, with a value; start each with '- '")
        return self


class RecipeFile(Section):
    version: Annotated[
        str, _matching(yamlfiles.VERSION_1, "is {}, but this hvdctr reads version 1; upgrade hvdctr")
    ] = "1"
    description: Line = ""
    parameters: Variables = Field(default_factory=dict)
    base: Line = ""
    bootstrap: Annotated[str, _matching(r"[a-z]*", "must be a Debian release, such as bookworm, not {}")] = ""
    steps: Annotated[tuple[Step, ...], Field(max_length=_MOST_STEPS)] = ()


@dataclass(frozen=True)
class Recipe:
    name: str
    path: Path
    file: RecipeFile

    def base(self, settings: Mapping[str, str]) -> str:
        """The base image, with the parameters filled in."""
        known = self.file.parameters
        if unknown := [name for name in settings if name not in known]:
            listed = ", ".join(known) or "none"
            raise UsageError(f"the recipe {self.name} has no parameter {unknown[0]!r}", f"its parameters are: {listed}")
        if undeclared := [name for name in _PARAMETER.findall(self.file.base) if name not in known]:
            name = undeclared[0]
            raise HvdctrError(f"{self.path}: base uses ${{{name}}}", f"list {name} under `parameters`, with a default")
        return _PARAMETER.sub(lambda found: settings.get(found[1], known[found[1]]), self.file.base)


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled_folder().glob("*.yaml"))}


def plain_name(text: str) -> str:
    """A name that both the store and Docker accept."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:100].strip("-") or "image"


def load(name_or_path: str) -> Recipe:
    path = bundled().get(name_or_path, Path(os.path.expanduser(name_or_path)))
    if not path.is_file():
        names = ", ".join(bundled())
        raise HvdctrError(f"there is no recipe {name_or_path!r}", f"name a YAML file, or one of: {names}")
    fix = "mend the recipe; docs/recipes.md describes the format"
    return Recipe(plain_name(path.stem), path.absolute(), yamlfiles.load(path, RecipeFile, "recipe", fix))
