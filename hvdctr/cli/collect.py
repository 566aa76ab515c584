"""hvdctr collect"""

from pathlib import Path
from typing import Annotated

import typer

from hvdctr.cli import completion, options
from hvdctr.core.errors import HostErrors


def collect(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="Default: the one job that has some.", autocompletion=completion.jobs),
    ] = None,
    paths: Annotated[
        list[str] | None, typer.Option("--path", metavar="PATH", help="Only this file, folder or pattern.")
    ] = None,
    to: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Default: the one that the job was launched from.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Fetch what a job has written on its hosts, while it runs or at any time after."""
    from hvdctr.jobs import results

    outcomes, errors = results.collect(name, paths or [], to and to.absolute())
    hosts = [
        {
            "host": each.host.host,
            "collected": sorted(each.collected),
            "renamed": each.renamed,
            "unfinished": sorted(each.unfinished),
            "failed": each.failed,
            "error": each.error and each.error.fact,
        }
        for each in outcomes
    ]
    options.print_result({"hosts": hosts}, [], as_json)
    if errors:
        raise HostErrors(errors)
