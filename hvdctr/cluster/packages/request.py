"""What --pip and --requirements ask for, and the local files on which that depends."""

import hashlib
import os
import re
import shlex
import urllib.parse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdctr.cluster.copies import Copy
from hvdctr.core.errors import UsageError
from hvdctr.core.textfiles import read_text
from hvdctr.remote.host import transfer
from hvdctr.remote.host.images import digest_of
from hvdctr.workloads.install_packages import canonical

_OPTION = re.compile(r"-(?P<short>[rcef])|--(?P<long>requirement|constraint|editable|find-links)(=|$)")
_PATH = re.compile(r"([\w.\[\], -]+@\s*(?=file:))?(?P<path>.*?)(\[[\w ,.-]*\])?( ?;.*| --hash.*)?")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_BY_NAME = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*(\[[\w ,.-]*\])?\s*([<>=!~][^;]*)?")
_ARCHIVES = (".whl", ".zip", ".tar.gz", ".tgz", ".tar.bz2")
_NO_SOURCE = re.compile(r"build|(.*/)?(__pycache__|[^/]+\.egg-info|\.git|\.venv)")
_LOGIN = re.compile(r"https?://[^/\s@]+@|://[^/\s@]*:[^/\s@]+@", re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    specs: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # requirements files, by absolute path
    folder: str = "/"  # where relative paths start

    def __post_init__(self) -> None:
        for spec in self.specs:
            if _LOGIN.search(spec):
                fix = "put that line in a file for --requirements, where ${NAME} stands for a variable's value"
                raise UsageError("a --pip address has a login in it, which others could see in `ps`", fix)
            if not spec.strip() or spec.lstrip().startswith("-"):
                raise UsageError(f"--pip {spec!r} names no package", "put pip's options in a file for --requirements")

    @property
    def named(self) -> list[str]:
        """The packages that --pip itself names. Only that may replace the image's framework."""
        texts = (os.path.basename(each) if each.endswith(".whl") else each.strip() for each in self.specs)
        names = (re.match(r"[\w.]+(?:-[a-zA-Z][\w.]*)*", each) for each in texts)
        return [name[0] for name in names if name]

    def inputs(self) -> "Inputs":
        texts: dict[str, str] = {}
        pending, current = [Path(each) for each in self.files], Path(self.folder)
        local = [_local_requirement(each, current) for each in self.specs]
        for path in pending:
            if os.path.realpath(path) in texts:
                continue
            texts[os.path.realpath(path)] = text = read_text(path, "requirements file")
            try:
                for option, value in _places(text):
                    if option in ("r", "c"):
                        pending += [path.parent / name for name in [_as_path(value)] if name]
                    elif option == "f":
                        local.append(_existing(value, path.parent) or _existing(value, current))
                    else:
                        local.append(_local_requirement(value, current, is_path=option == "e"))
            except ValueError as error:
                raise UsageError(f"{path} has a line that pip cannot read: {error}", "mend that line") from None
        paths = list(dict.fromkeys(filter(None, local)))
        used = (name for text in texts.values() for name in _VARIABLE.findall(text))
        variables = {name: os.environ[name] for name in used if name in os.environ}
        states = [_state(each, each == current) for each in paths]
        state = ascii((self.specs, [list(lines(text)) for text in texts.values()], states, variables))
        return Inputs(hashlib.sha256(state.encode()).hexdigest(), [*pending, *paths], variables)


@dataclass(frozen=True)
class Inputs:
    digest: str
    paths: list[Path]  # what pip must see
    variables: dict[str, str]  # those that requirements files use


def lines(text: str) -> Iterator[str]:
    """The lines of a requirements file as pip takes them: joined, and without comments."""
    uncommented = (re.sub(r"(^|\s)#.*", "", line) for line in text.splitlines())
    return filter(None, map(str.strip, "\n".join(uncommented).replace("\\\n", "").split("\n")))


def latest(specs: Sequence[str]) -> tuple[str, ...]:
    """The specs, less those that a later one for the same package overrides."""

    def key(spec: str) -> str:
        found = None if spec.endswith(_ARCHIVES) else _BY_NAME.fullmatch(spec)
        return canonical(found[1]) + (found[2] or "") if found else spec

    return tuple({key(each): each for each in specs}.values())


def _places(text: str) -> Iterator[tuple[str, str]]:
    """Each requirement of a file, and the value of each option that may name a path, after that option's letter."""
    for written in lines(text):
        line = _VARIABLE.sub(lambda found: os.environ.get(found[1]) or found[0], written)
        if "\0" in line:
            raise ValueError("it has a NUL character")
        words = iter(shlex.split(line) if line.startswith("-") else [])
        for word in words:
            if found := _OPTION.match(word):
                yield (found["short"] or found["long"])[0], word[found.end() :] or next(words, "")
        if not line.startswith("-"):
            yield "", line


def _as_path(text: str) -> str:
    """Empty for the address of another machine."""
    if text.startswith("file:"):
        return urllib.parse.unquote(re.sub(r"^file:(//[^/]*)?|[?#].*", "", text))
    return "" if "://" in text else text


def _existing(text: str, folder: Path) -> Path | None:
    path = os.path.abspath(folder / _as_path(text))
    return Path(path) if _as_path(text) and os.path.exists(path) else None


def _local_requirement(line: str, folder: Path, is_path: bool = False) -> Path | None:
    found = _PATH.fullmatch(line)
    text = found["path"].strip("'\"") if found else ""
    is_path = is_path or text.startswith(".") or "/" in text or text.endswith(_ARCHIVES)
    return _existing(text, folder) if is_path else None


def _state(path: Path, is_current: bool) -> object:
    """In the job's own folder, what git ignores is left out: it is mostly data, and the results of earlier runs."""
    if path.is_file():
        return digest_of(str(path))
    if is_current:
        unignored = (entry for _, entry in Copy(path).files().values())
        archives = transfer.scan(path, lambda name: name.endswith(_ARCHIVES))
        entries = [each for each in (*unignored, *archives) if all(map(_is_source, [each.name, *_above(each.name)]))]
    else:
        entries = list(transfer.scan(path, _is_source))
    return str(path), [(entry.name, entry.size, entry.mtime) for entry in entries if not entry.is_folder]


def _above(name: str) -> Iterator[str]:
    return map(str, Path(name).parents)


def _is_source(name: str) -> bool:
    return not _NO_SOURCE.fullmatch(name)
