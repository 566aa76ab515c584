"""The files in /.singularity.d through which Apptainer knows an image's settings: writing them, and reading back.

Its variables are shell scripts. Those that only assign are read here. From the first that does more, they become the
image's entrypoint, and so run as a worker starts.
"""

import json
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from hvdctr.images.config import ImageConfig, ImageInfo
from hvdctr.remote.common.shell import VARIABLE_NAME, exports
from hvdctr.remote.squashfs.reader import Image

_ENV = "/.singularity.d/env"
_FROM_DOCKER = "10-docker2singularity.sh"
_APPTAINERS_OWN = ("01-base.sh", "94-appsbase.sh", "95-apps.sh", "99-base.sh", "99-runtimevars.sh")
_NAME = VARIABLE_NAME.pattern
_BETWEEN = re.compile(r"(?:\s|;|\\\n|#.*)*")
_ASSIGNMENT = re.compile(rf"(export[ \t]+)?({_NAME})(?:=|(?=[ \t]*(?:\n|;|\Z)))")
_END = re.compile(r"[ \t]*(?:\n|;|\Z)|[ \t]+#")
_REFERENCE = re.compile(rf"\$({_NAME})|\$\{{({_NAME})(\}}|:-|:\+)")
_OF_THE_RUN = re.compile(r"HOME|USER|LOGNAME|PWD|HOSTNAME|TMPDIR|(APPTAINER|SINGULARITY)_\w+")
_DEEPEST = 10
_MOST_VALUE_BYTES = 128 << 10  # Linux's limit


class _NotStatic(Exception):
    """Only a shell can tell what a script does."""


class Scripts(NamedTuple):
    env: dict[str, str]  # with what those that only assign have set
    read: list[str]  # their paths
    to_run: list[str]  # those of the others


def render(info: ImageInfo) -> dict[str, str]:
    config = info.config
    return {
        f"{_ENV}/{_FROM_DOCKER}"[1:]: f"#!/bin/sh\n{exports(config.environment)}",
        ".singularity.d/runscript": f"#!/bin/sh\n{config.exec_lines}\n",
        ".singularity.d/labels.json": json.dumps(config.labels),
    }


def scripts(image: Image, env: Mapping[str, str]) -> Scripts:
    paths = [f"{_ENV}/{name}" for name in image.names_in(_ENV) if name.endswith(".sh") and name not in _APPTAINERS_OWN]
    for at, path in enumerate(paths):
        after = assigned(image.text(path, 1 << 20) or "", env)
        if after is None:
            return Scripts(dict(env), paths[:at], paths[at:])
        env = after
    return Scripts(dict(env), paths, [])


def with_variables(image: Image, config: ImageConfig) -> ImageConfig:
    """The settings, with what the image's scripts add."""
    found = scripts(image, config.environment)
    if found.env != config.environment:
        config = config.model_copy(update={"env": found.env})
    line = "".join(f". {shlex.quote(path)}; " for path in found.to_run) + 'exec "$@"'
    if not found.to_run or line in config.entrypoint:
        return config
    shell = "/bin/bash" if image.find("/bin/bash") else "/bin/sh"  # Apptainer's own shell has bash's features
    return config.model_copy(update={"entrypoint": (shell, "-c", line, "sh", *config.entrypoint)})


def assigned(script: str, env: Mapping[str, str]) -> dict[str, str] | None:
    """The variables after a script that does nothing but set some. None for any other script."""
    known, exported, at = dict(env), set(env), 0
    try:
        while (between := _BETWEEN.match(script, at)) and (at := between.end()) < len(script):
            found = _ASSIGNMENT.match(script, at)
            if not found or not (found[1] or found[0].endswith("=")):
                return None
            at = found.end()
            if found[0].endswith("="):
                known[found[2]], at = _word(script, at, known, " \t\n;")
            exported |= {found[2]} if found[1] else set()
            if not _END.match(script, at):
                return None
    except _NotStatic:
        return None
    return {name: value for name, value in known.items() if name in exported}


def _word(
    script: str, at: int, known: Mapping[str, str], ends: str, quoted: bool = False, depth: int = 0
) -> tuple[str, int]:
    """Expand the text up to one of `ends`. Returns its value, and where it ended."""
    value = ""
    while at < len(script) and script[at] not in ends:
        mark, following = script[at], script[at + 1 : at + 2]
        if depth > _DEEPEST or len(value) > _MOST_VALUE_BYTES or mark in "`\0" or (mark in "&|<>()~" and not quoted):
            raise _NotStatic
        if mark == "\\" and (not quoted or following in f'$`"\\\n{ends}'):
            part, at = following.strip("\n"), min(at + 2, len(script))
        elif mark == "'" and not quoted:
            if (end := script.find("'", at + 1)) < 0:
                raise _NotStatic
            part, at = script[at + 1 : end], end + 1
        elif mark == '"':
            part, at = _enclosed(script, at + 1, known, '"', True, depth)
        elif mark == "$":
            part, at = _reference(script, at, known, quoted, depth)
        else:
            part, at = mark, at + 1
        value += part
    return value, at


def _enclosed(script: str, at: int, known: Mapping[str, str], end: str, quoted: bool, depth: int) -> tuple[str, int]:
    value, at = _word(script, at, known, end, quoted, depth + 1)
    if at >= len(script):
        raise _NotStatic
    return value, at + 1


def _reference(script: str, at: int, known: Mapping[str, str], quoted: bool, depth: int) -> tuple[str, int]:
    """$NAME, ${NAME}, ${NAME:-WORD} or ${NAME:+WORD}."""
    if not (found := _REFERENCE.match(script, at)):
        raise _NotStatic
    name = found[1] or found[2]
    value = known.get(name, "")
    # Apptainer writes each of a Docker image's variables as NAME="${NAME:-VALUE}".
    if _OF_THE_RUN.fullmatch(name) and not script.endswith(f'{name}="', 0, at):
        raise _NotStatic
    if found[3] in (None, "}"):
        return value, found.end()
    other, at = _enclosed(script, found.end(), known, "}", quoted, depth)
    return (value or other) if found[3] == ":-" else (value and other), at
