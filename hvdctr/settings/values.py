"""Reading the values that several commands take."""

import os
import re
from collections.abc import Iterable
from typing import Literal

from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.remote.common.shell import VARIABLE_NAME
from hvdctr.settings.flags import whole_number

DEFAULT_PORT = 12345
SSH_DIR_VARIABLE = "HVDCTR_SSH_DIR"
BuilderName = Literal["auto", "docker", "rootless", "enroot", "bwrap"]
CompressionName = Literal["zstd", "gzip", "lz4", "none"]


def variables(given: Iterable[str]) -> dict[str, str]:
    """Read entries of the form NAME=VALUE, or a bare NAME for the value that it has here."""
    found = {}
    for entry in given:
        name, equals, value = entry.partition("=")
        if not VARIABLE_NAME.fullmatch(name):
            raise UsageError(f"{name!r} cannot name a variable", "write NAME=VALUE, or NAME to pass on its value")
        if not equals and name not in os.environ:
            raise UsageError(f"{name} is not set here", f"set it, or write {name}=VALUE")
        found[name] = value if equals else os.environ[name]
    return found


def listed(text: str) -> tuple[str, ...]:
    """The items of a list that is written with commas or spaces."""
    return tuple(text.replace(",", " ").split())


def port_range(text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    try:
        first = whole_number(low, 65534, least=1024)
        return first, whole_number(high, 65535, least=first + 1)
    except ValueError:
        raise ValueError("two rising ports from 1024 up, as in 20000-20099") from None


def size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?([kmgt])(i?)b?", text.strip().lower(), re.ASCII)
    if not found:
        raise ValueError("a size with its unit, as in 50GB or 800MiB")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1))


def current_folder() -> str:
    """The current folder by the shell's name for it, since a link such as /scratch suits other hosts too."""
    try:
        named = os.environ.get("PWD", "")
        return named if os.path.isabs(named) and os.path.isdir(named) and os.path.samefile(named, ".") else os.getcwd()
    except FileNotFoundError:
        raise HvdctrError("the current folder has been removed", "cd to another") from None


def container_path(text: str | None) -> str | None:
    return text and os.path.normpath(os.path.join(current_folder(), text))
