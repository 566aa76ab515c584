"""What --pip and --requirements ask for, and the local files on which that depends."""

import hashlib
import os
import re
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hvdctr.cluster.copies import Copy
from hvdctr.core.errors import UsageError
from hvdctr.core.textfiles import read_text
from hvdctr.remote.host.images import digest_of

_INCLUDE = re.compile(r"(?:-[rc]\s*|--(?:requirement|constraint)[\s=]+)(.+)")
_BEFORE_A_PATH = r"-[ef]\s*|--(?:editable|find-links)[\s=]+|[\w.\[\], -]+@\s*(?=file:)"
_PATH = re.compile(rf"(?:{_BEFORE_A_PATH})?(?P<path>.*?)(\[[\w ,.-]*\])?( ?;.*| --hash.*)?")
_ARCHIVES = (".whl", ".zip", ".tar.gz", ".tgz", ".tar.bz2")
_BUILD_PRODUCTS = re.compile(r"(^|/)(build|__pycache__|[^/]+\.egg-info)(/|$)")
_PASSWORD = re.compile(r"://[^/\s@$]*:[^/\s@$]+@")


@dataclass(frozen=True)
class Request:
    specs: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # requirements files, by absolute path
    folder: str = "/"  # where relative paths start

    def __post_init__(self) -> None:
        for spec in self.specs:
            if _PASSWORD.search(spec):
                fix = "put that line in a file for --requirements, where ${NAME} stands for a variable's value"
                raise UsageError("a --pip address has a password in it, which others could see in `ps`", fix)
            if not spec.strip() or spec.lstrip().startswith("-"):
                raise UsageError(f"--pip {spec!r} names no package", "put pip's options in a file for --requirements")

    @property
    def named(self) -> list[str]:
        """The packages that --pip itself names. Only that may replace the image's framework."""
        texts = (os.path.basename(each) if each.endswith(".whl") else each.strip() for each in self.specs)
        names = (re.match(r"[\w.]+(?:-[a-zA-Z][\w.]*)*", each) for each in texts)
        return [name[0] for name in names if name]

    def inputs(self) -> "Inputs":
        texts: dict[Path, str] = {}
        pending = [Path(each) for each in self.files]
        for path in pending:
            if path.resolve() not in texts:
                texts[path.resolve()] = text = read_text(path, "requirements file")
                included = (found[1].strip("'\"") for line in lines(text) if (found := _INCLUDE.fullmatch(line)))
                pending += [path.parent / each for each in included if "://" not in each]
        local = [_local_path(each, Path(self.folder)) for each in self.specs]
        for path, text in texts.items():
            for line in lines(text):
                is_links = line.startswith(("-f", "--find-links"))
                local.append((is_links and _local_path(line, path.parent)) or _local_path(line, Path(self.folder)))
        paths = list(dict.fromkeys(filter(None, local)))
        used = (name for text in texts.values() for name in re.findall(r"\$\{([A-Z_][A-Z0-9_]*)\}", text))
        variables = {name: os.environ[name] for name in used if name in os.environ}
        state = ascii((self.specs, [list(lines(text)) for text in texts.values()], [*map(_state, paths)], variables))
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


def _local_path(line: str, folder: Path) -> Path | None:
    found = _PATH.fullmatch(line)
    text = found["path"].strip("'\"") if found else ""
    if text.startswith("file:"):
        text = urllib.parse.unquote(urllib.parse.urlsplit(text).path)
    is_path = text.startswith(".") or "/" in text or text.endswith(_ARCHIVES) or line.startswith("-")
    path = Path(os.path.abspath(folder / text))
    return path if text and is_path and os.path.exists(path) else None


def _state(path: Path) -> object:
    if path.is_file():
        return digest_of(str(path))
    entries = (entry for name, (_, entry) in Copy(path).files().items() if not _BUILD_PRODUCTS.search(name))
    return str(path), [(entry.name, entry.size, entry.mtime) for entry in entries if not entry.is_folder]
