"""What `docker run` would give a program in an image, beyond its variables: its entrypoint's work, and its home."""

import hashlib
import os
import posixpath
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from hvdctr.remote.host.jobfolder import DOWNLOADS
from hvdctr.remote.host.transfer import Entry
from hvdctr.remote.squashfs.reader import Image, Inode

if TYPE_CHECKING:  # a launch on running workers does without pydantic
    from hvdctr.images.config import ImageConfig

_SHELL = re.compile(r"(ba|da|z|a)?sh")
_INIT = r"(?:tini|tini-static|dumb-init|catatonit)(?: -\S*)*"
_WITH_VALUE = r"(?:-[enpr]|--(?:cwd|directory|environment|manifest-path|name|prefix|project|python|with)) [^-\s]\S*"
_IN_AN_ENVIRONMENT = rf"(?:conda|mamba|micromamba|pipenv|pixi|poetry|uv|pdm) run(?: {_WITH_VALUE}| -\S*)*"
_WRAPPER = re.compile(rf"(?:\S*/)?(?:{_INIT}|{_IN_AN_ENVIRONMENT}|env(?: \w+=\S*)*)")
_AS_ANOTHER_USER = r"(?:\S*/)?(?:(?:gosu|su-exec) \S+|setpriv(?: -\S*)*)"
# A command that ends in a script's arguments. `before` is what precedes them in it.
_WITH_ARGUMENTS = re.compile(
    r"""(?m)(?:^(?: ?[^\s(]+\))?|;|&&|\|\||\{ |\b(?:then|else|do) ) ?(?:\w+=[^\s(]* )*(?P<exec>exec )?(?:eval |-- )?"""
    r"""(?P<before>(?:(?!then |else |do )[^\s;&|(){]+ )*?)(?:"\$0" )?"?\$\{?[@*]"""
)
_PASSES_THEM_ON = re.compile(rf"|{_WRAPPER.pattern}|{_AS_ANOTHER_USER}|\S*sh -l?c")
_READS_HOME = re.compile(r"~/|\$\{?HOME\b|/root/|(?:^|sh )(?:-\w*[li]|--login)")
_SHELL_FILES = (".bash_profile", ".bashrc", ".profile")
_WRITTEN_TO = (*DOWNLOADS, ".local")  # these stay real folders, as far down as _MOST_LINKS allows
_USEFUL = (*_WRITTEN_TO, ".conda", ".condarc", ".pyenv", ".venv", ".virtualenvs")
_MOST_LINKS = 300
_SMALL_BYTES, _SMALL_FILES = 1 << 20, 100


@dataclass(frozen=True)
class Startup:
    wrapper: tuple[str, ...] = ()  # the entrypoint, if it sets things up and then runs its arguments
    takes_a_line: bool = False  # it wants them as one word, as `bash -lc` does
    skipped: tuple[str, ...] = ()  # the entrypoint, if it is a program of its own
    home: str = "/root"
    home_copies: tuple[str, ...] = ()  # the names in it that are copied to the worker's ~
    home_links: tuple[str, ...] = ()  # and those that are linked to from there
    has_closed_files: bool = False  # it needs files that only their owner can read
    downloads: str = "common"  # which of a host's folders of downloads its jobs use


def survey(image: Image, config: "ImageConfig") -> Startup:
    words = tuple(config.entrypoint)
    while (count := _wrapper_length(words)) and words[count:]:  # as in `tini -- /entrypoint.sh`
        words = words[count:]
    program = _program(image, config, words)
    is_shell = bool(words and _SHELL.fullmatch(posixpath.basename(words[0])))
    text = "\n".join([" ".join(words), *words[1:], (program and image.text(program, 1 << 20)) or ""])
    takes_a_line = is_shell and bool(re.fullmatch(r"-\w*c", words[-1]))
    wraps = takes_a_line or bool(_wrapper_length(words)) or _runs_its_arguments(image, config, text, is_shell)
    is_idle = not words or (is_shell and all(each.startswith("-") for each in words[1:]))
    home = _home(image, config)
    files = tuple(_home_files(image, home, with_shell_files=wraps and bool(_READS_HOME.search(text))))
    env = config.environment
    needed = [each for name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH") for each in env.get(name, "").split(":")]
    needed += [config.workdir, *([program] if wraps and program else []), *([home] if files else [])]
    return Startup(
        wrapper=config.entrypoint if wraps else (),
        takes_a_line=takes_a_line,
        skipped=() if wraps or is_idle else config.entrypoint,
        home=home,
        home_copies=tuple(name for name, is_small in files if is_small),
        home_links=tuple(name for name, is_small in files if not is_small),
        has_closed_files=any(_is_closed(image, each) for each in needed if each.startswith("/")),
        downloads=_downloads(image, home, [name for name, _ in files if name.partition("/")[0] in DOWNLOADS]),
    )


def _downloads(image: Image, home: str, names: list[str]) -> str:
    """An image's own files in ~/.cache and the like are put among the downloads, where no other image may meet them."""
    stamps: list[object] = []
    for name in names:
        node, small = image.find(f"{home}/{name}"), folder(image, f"{home}/{name}", _SMALL_BYTES, _SMALL_FILES)
        stamps += [home, name, node and (node.size, node.mtime), small and [entry for entry, _ in small.files]]
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16] if names else Startup.downloads


def _wrapper_length(words: tuple[str, ...]) -> int:
    """How many of the first words are a well-known program that runs the rest."""
    return next((count for count in range(len(words), 0, -1) if _WRAPPER.fullmatch(" ".join(words[:count]))), 0)


def _program(image: Image, config: "ImageConfig", words: tuple[str, ...]) -> str | None:
    """The path of the file that an entrypoint runs, which may be a shell's script."""
    if words and _SHELL.fullmatch(posixpath.basename(words[0])):
        words = tuple(each for each in words[1:] if not each.startswith("-"))
    if not words:
        return None
    folders = [config.workdir or "/", *([] if "/" in words[0] else config.environment["PATH"].split(":"))]
    return next((path for each in folders if image.find(path := posixpath.join(each, words[0]))), None)


def _runs_its_arguments(image: Image, config: "ImageConfig", text: str, is_shell: bool, depth: int = 3) -> bool:
    """Whether a shell script has `exec "$@"` or the like, as opposed to `exec python app.py "$@"`."""
    if not depth or not (is_shell or re.search(r"(?m)^#!.*sh\b", text)):
        return False
    text = re.sub(r"[ \t]+", " ", re.sub(r"(?m)(^|\s)#.*", "", text).replace("\\\n", " "))
    has_functions = re.search(r"\w ?\(\)|(?<!\S)function ", text)  # in which "$@" are the function's own
    for found in (each for each in _WITH_ARGUMENTS.finditer(text) if each["exec"] or not has_functions):
        before = found["before"].strip()
        if _PASSES_THEM_ON.fullmatch(before):
            return True
        other = None if " " in before else _program(image, config, (before,))  # as images that extend NGC's do
        if other and _runs_its_arguments(image, config, image.text(other, 1 << 20) or "", False, depth - 1):
            return True
    return False


def _home(image: Image, config: "ImageConfig") -> str:
    user = config.user.partition(":")[0] or "root"
    rows = (line.split(":") for line in (image.text("/etc/passwd") or "").splitlines())
    listed = next((row[5] for row in rows if len(row) > 5 and user in (row[0], row[2])), "/")
    return posixpath.normpath(config.env.get("HOME") or listed)


def _home_files(image: Image, home: str, with_shell_files: bool) -> Iterator[tuple[str, bool]]:
    """Names in the image's home, each with whether it is small enough to copy.

    A large folder that programs write to is listed by its contents instead.
    """
    wanted = (*_USEFUL, *(_SHELL_FILES if with_shell_files else ()))
    top = image.names_in(home) if home.startswith("/") and home not in ("/", "/tmp") else []
    pending = [name for name in top if name in wanted or not name.startswith(".")][:_MOST_LINKS]
    for name in pending:
        node = image.find(f"{home}/{name}")
        if name == ".cache/pip" or not node:
            continue
        is_folder = stat.S_ISDIR(node.mode)
        inside = [f"{name}/{each}" for each in image.names_in(f"{home}/{name}")]
        is_small = (
            folder(image, f"{home}/{name}", _SMALL_BYTES, _SMALL_FILES) if is_folder else node.size <= _SMALL_BYTES
        )
        is_written_to = is_folder and name.partition("/")[0] in _WRITTEN_TO
        if name == ".cache" or (not is_small and is_written_to and len(pending) + len(inside) <= _MOST_LINKS):
            pending += inside[:_MOST_LINKS]
        else:
            yield name, bool(is_small)


def _is_closed(image: Image, path: str) -> bool:
    parts = path.split("/")
    nodes = [image.find("/".join(parts[: count + 1])) for count in range(1, len(parts))]
    return all(nodes) and any(node and not node.mode & stat.S_IROTH for node in nodes)


class Folder(NamedTuple):
    """What a folder of an image holds, each folder before its contents."""

    files: list[tuple[Entry, Inode]]
    size: int


def folder(image: Image, path: str, most_bytes: int, most_files: int) -> Folder | None:
    """None if it holds more than so many bytes or files."""
    top, found, size = image.find(path), [], 0
    pending = [("", top)] if top and stat.S_ISDIR(top.mode) else []
    for prefix, parent in pending:
        for raw, reference in image.listing(parent).items():
            node = image.inode(reference)
            entry = Entry(prefix + os.fsdecode(raw), mode=node.mode & 0o777 | 0o600, mtime=node.mtime * 10**9)
            if stat.S_ISDIR(node.mode):
                pending.append((f"{entry.name}/", node))
                found.append((entry, node))
            elif stat.S_ISLNK(node.mode):
                found.append((entry._replace(target=os.fsdecode(node.target)), node))
            elif stat.S_ISREG(node.mode):
                found.append((entry._replace(size=node.size), node))
                size += node.size
            if size > most_bytes or len(found) > most_files:
                return None
    return Folder(found, size)
