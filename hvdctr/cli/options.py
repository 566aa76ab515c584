"""The options that several commands share, and the reading of their values."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.remote.common.shell import VARIABLE_NAME
from hvdctr.settings.flags import whole_number
from hvdctr.workloads.reports.wording import table

if TYPE_CHECKING:
    from hvdctr.images.store import Record

DEFAULT_PORT = 12345
SSH_DIR_VARIABLE = "HVDCTR_SSH_DIR"

Hosts = Annotated[
    str | None,
    typer.Option("-H", "--hosts", metavar="HOSTS", help="Hosts, as in a,b or gpu[01-16]. Default: this one."),
]
Port = Annotated[int, typer.Option("-p", "--port", min=1, max=65535, metavar="PORT", help="The workers' ssh port.")]
RuntimeName = Literal["auto", "docker", "enroot", "bwrap", "none"]
Runtime = Annotated[RuntimeName, typer.Option(help="What starts the containers. none: we are inside one already.")]
BuilderName = Literal["auto", "docker", "rootless", "enroot", "bwrap"]
CompressionName = Literal["zstd", "gzip", "lz4", "none"]
Compression = Annotated[CompressionName, typer.Option(help="How the squashfs is compressed.")]
SshDir = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", envvar=SSH_DIR_VARIABLE, help="Use the keys in this folder, often a shared one."),
]
SshConfig = Annotated[Path | None, typer.Option(metavar="FILE", help="Use this in place of ~/.ssh/config.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan, and change nothing.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def variables(given: Iterable[str]) -> dict[str, str]:
    """NAME=VALUE, or a bare NAME for the value that it has here."""
    found = {}
    for entry in given:
        name, equals, value = entry.partition("=")
        if not VARIABLE_NAME.fullmatch(name):
            raise UsageError(f"{name!r} cannot name a variable", "write NAME=VALUE, or NAME to pass on its value")
        if not equals and name not in os.environ:
            raise UsageError(f"{name} is not set here", f"set it, or write {name}=VALUE")
        found[name] = value if equals else os.environ[name]
    return found


def port_range(text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    try:
        first = whole_number(low, 65534, least=1024)
        return first, whole_number(high, 65535, least=first + 1)
    except ValueError:
        raise ValueError("two rising ports from 1024 up, as in 20000-20099") from None


def current_folder() -> str:
    """By the name that the shell has for it: a link such as /scratch is more often the same on other hosts."""
    try:
        named = os.environ.get("PWD", "")
        return named if os.path.isabs(named) and os.path.isdir(named) and os.path.samefile(named, ".") else os.getcwd()
    except FileNotFoundError:
        raise HvdctrError("the current folder has been removed", "cd to another") from None


def container_path(text: str | None) -> str | None:
    return text and os.path.normpath(os.path.join(current_folder(), text))


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def print_fields(fields: Mapping[str, Any], as_json: bool) -> None:
    """A plan or a result: one line a field, and one more for each further item of a list."""
    if as_json:
        return print_json(fields)
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        for index, item in enumerate(value if isinstance(value, list | tuple) else [value]):
            if item not in (None, ""):
                print(f"{'' if index else name.replace('_', ' ') + ':':{width}}{_printable(str(item))}")
    return None


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print("\n".join(table(header, ([_printable(cell) for cell in row] for row in rows))))


def _printable(text: str) -> str:
    """Text from an image must not steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def print_record(record: "Record", as_json: bool) -> None:
    """The result of a build or an import: for scripts, its path alone is on stdout."""
    size = record.path.stat().st_size
    if as_json:
        fields = {"name": record.name, "path": str(record.path), "size": size}
        print_json(fields | {"source": record.source, "digest": record.digest})
    else:
        report.note(f"{record.name} is ready ({report.size_text(size)})")
        print(record.path)
