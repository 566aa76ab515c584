"""The options that several commands share, and the printing of results."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from hvdctr import runtimes
from hvdctr.cluster.hosts import LOCAL, Host, parse
from hvdctr.core import report
from hvdctr.settings.flags import Use
from hvdctr.settings.values import SSH_DIR_VARIABLE, CompressionName, size
from hvdctr.workloads.reports.wording import table

if TYPE_CHECKING:
    from hvdctr.images.store import Record

Hosts = Annotated[
    str | None,
    typer.Option("-H", "--hosts", metavar="HOSTS", help="Hosts, as in a,b or gpu[01-16]. Default: this one."),
]
Port = Annotated[int, typer.Option("-p", "--port", min=1, max=65535, metavar="PORT", help="The workers' ssh port.")]
if TYPE_CHECKING:
    RuntimeName = str
    ImageRuntimeName = str
else:  # Typer takes an option's choices from its type
    RuntimeName = Literal[(runtimes.AUTO, *runtimes.RUNTIMES)]
    ImageRuntimeName = Literal[(runtimes.AUTO, *filter(runtimes.starts_image, runtimes.RUNTIMES))]
Runtime = Annotated[RuntimeName, typer.Option(help="What starts containers. host: nothing. none: we are in one.")]
Compression = Annotated[CompressionName, typer.Option(help="How the squashfs is compressed.")]
SshDir = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", envvar=SSH_DIR_VARIABLE, help="Use the keys in this folder, often a shared one."),
]
SshConfig = Annotated[Path | None, typer.Option(metavar="FILE", help="Use this in place of ~/.ssh/config.")]
CacheLimit = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="For images and copies on a host. Default: 100GB, or 1/4 of its disk."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan, and change nothing.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def targets(hosts: str | None) -> list[Host]:
    return [LOCAL] if hosts is None else parse(hosts)


def cache_limit(text: str | None) -> int | None:
    return None if text is None else Use("--cache-limit", (text,)).read(size)


def print_result(document: Any, lines: Iterable[str], as_json: bool) -> None:
    for line in [json.dumps(document, indent=2)] if as_json else lines:
        print(line, flush=True)


def print_fields(fields: Mapping[str, Any], as_json: bool) -> None:
    print_result(fields, field_lines(fields), as_json)


def field_lines(fields: Mapping[str, Any]) -> Iterator[str]:
    """One line for each field that has a value, and one more for each further item of a list."""
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        for index, item in enumerate(value if isinstance(value, list | tuple) else [value]):
            if item not in (None, ""):
                yield f"{'' if index else name.replace('_', ' ') + ':':{width}}{report.printable(str(item))}"


def table_lines(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return table(header, ([report.printable(cell) for cell in row] for row in rows))


def print_record(record: "Record", as_json: bool) -> None:
    """The result of a build or an import: for scripts, its path alone is on stdout."""
    size = record.path.stat().st_size
    if not as_json:
        report.note(f"{record.name} is ready ({report.size_text(size)})")
    fields = {
        "name": record.name,
        "path": str(record.path),
        "size": size,
        "source": record.source,
        "digest": record.digest,
    }
    print_result(fields, [str(record.path)], as_json)
