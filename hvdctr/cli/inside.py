"""hvdctr stacks, top, exec and attach"""

import os
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hvdctr.cli import completion, options
from hvdctr.core import report

if TYPE_CHECKING:
    from hvdctr.launch.inside.client import Client

_NAME_HELP = "The job's name. Default: your only running job."
Name = Annotated[str | None, typer.Argument(metavar="[NAME]", help=_NAME_HELP, autocompletion=completion.running)]
_NEW_JOB_SECONDS = 5  # for the ranks of a job that has only just been launched
_PAUSE_SECONDS = 1.0
_CLEAR = "\x1b[H\x1b[2J"


def _reach(name: str | None) -> "Client":
    from hvdctr.jobs import inside

    return inside.reach(name)


def stacks(
    name: Name = None,
    threads: Annotated[
        bool, typer.Option("--threads", help="Also the other threads of each group's first rank.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show where each rank of a running job is. Equal stacks are grouped, and the odd group comes first."""
    from hvdctr.jobs import views
    from hvdctr.remote.monitor import groups

    with _reach(name) as client:
        client.wait_for_ranks(seconds=_NEW_JOB_SECONDS)
        found = client.look("stacks")
    lines = groups.lines(found, groups.grouped(found), all_threads=threads)
    options.print_result(views.stacks(found), lines or ["no rank has started yet"], as_json)


def top(
    name: Name = None,
    once: Annotated[bool, typer.Option("--once", help="Print one table, as without a terminal.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what each rank of a running job uses, and which one the others wait for. Ctrl-C ends it."""
    from hvdctr.jobs import views

    with _reach(name) as client:
        client.wait_for_ranks(seconds=_NEW_JOB_SECONDS)
        while True:
            document = views.top(client.look("usage"))
            if once or as_json or not sys.stdout.isatty():
                return options.print_result(document, _table(document), as_json)
            columns, rows = (each or 1000 for each in os.get_terminal_size(1))  # some report no size
            if len(document["ranks"]) > rows - 4:  # those that matter must be among those that fit
                document["ranks"].sort(key=lambda each: not each["straggler"])
            print(_CLEAR + "\n".join(each[:columns] for each in _table(document)[: rows - 1]), flush=True)
            time.sleep(_PAUSE_SECONDS)


def _table(document: dict[str, Any]) -> list[str]:
    def shown(value: float | None, text: Any) -> str:
        return "-" if value is None else str(text(value))

    percent, size = "{:.0f}%".format, report.size_text
    rows = [["RANK", "HOST", "CPU", "MEMORY", "GPU", "GPU MEMORY", "HOST IN", "HOST OUT", "WAITS", "STILL", "", "AT"]]
    for each in document["ranks"]:
        place = each["place"]
        rows.append(
            [
                *(str(each["rank"]), each["host"], percent(each["cpu_percent"]), size(each["memory_bytes"])),
                *(shown(each["gpu_percent"], percent), shown(each["gpu_memory_bytes"], size)),
                *(f"{size(each[f'host_{way}_bytes_per_second'])}/s" for way in ("received", "sent")),
                shown(each["waiting_share"], "{:.0%}".format),
                f"{each['seconds_since_progress']:.0f} s",
                "stopped" if each["state"] == "stopped" else "straggler" * each["straggler"],
                f"{os.path.basename(place['file'])}:{place['line']} {place['function']}" if place else "-",
            ]
        )
    if all(each["gpu_memory_bytes"] is None for each in document["ranks"]):
        rows = [row[:4] + row[6:] for row in rows]
    notes = [f"{host}: no answer" for host in document["silent_hosts"]] + (document["hang"] or "").splitlines()[:1]
    return [*notes, *options.table_lines(rows[0], rows[1:])]


def run_beside(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", help="The program, and its arguments.")],
    job: Annotated[str | None, typer.Option(metavar="NAME", help=_NAME_HELP, autocompletion=completion.running)] = None,
    host: Annotated[str | None, typer.Option("-H", "--host", metavar="HOST", help="Beside its first rank.")] = None,
    rank: Annotated[int | None, typer.Option(min=0, metavar="N", help="Beside this rank. Default: the first.")] = None,
) -> None:
    """Run a command in a running job's worker, with a rank's variables and folder."""
    from hvdctr.cli import terminal

    with _reach(job) as client:
        status = terminal.enter(client, *client.find_rank(rank, host), command)
    raise typer.Exit(status)


def attach(name: Name = None) -> None:
    """Connect to the input and output of rank 0, in a job that was started with --stdin. Ctrl-C leaves it running."""
    from hvdctr.remote.inspection.messages import Attach

    with _reach(name) as client:
        status = client.converse(Attach(client.find_rank(0, None)[0], with_output=True), 0)
    raise typer.Exit(status)
