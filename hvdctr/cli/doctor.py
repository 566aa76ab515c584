"""hvdctr doctor"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import typer

from hvdctr.cli import options
from hvdctr.settings import flags
from hvdctr.settings.flags import Flag
from hvdctr.settings.launch_flags import FLAGS
from hvdctr.workloads.reports.wording import message

if TYPE_CHECKING:
    from hvdctr.doctor.report import Report

_OWN = [
    Flag("deep", "--deep", "", "Also measure the links, and run an allreduce with a known answer.", "Options"),
    Flag("json", "--json", "", "Print the result as JSON.", "Options"),
]
_SHOWN = ("hosts", "hostfile", "cluster", "port", "image", "runtime", "job-file", "skip-check", "help")
TABLE = [*_OWN, *(flag for flag in FLAGS if flag.key not in ("json", "dry-run", "version"))]
_CELLS = {"ok": "ok", "warning": "warn", "refused": "FAIL"}


def doctor(context: typer.Context) -> None:
    """Check this machine, or the hosts of a job. It takes all of launch's options; the command is not run."""
    from hvdctr.settings import mpirun_flags

    given = flags.parse(TABLE, context.args, mpirun_flags.flag)
    if "help" in given:
        shown = [*_OWN, *flags.section("Options", *(flag for flag in FLAGS if flag.key in _SHOWN))]
        print(f"Usage: hvdctr doctor [OPTIONS] [COMMAND...]\n\n  {doctor.__doc__}\n{flags.help_text(shown)}")
        return

    from hvdctr.doctor.run import DoctorRun
    from hvdctr.launch import lifecycle
    from hvdctr.settings import launch_settings, layering

    given = layering.with_files(given)
    job = launch_settings.read(replace(given, command=given.command or ("true",)))
    job = replace(lifecycle.discovered(lifecycle.located(job)), elastic=None, output_folder=None, audit=False)
    outcome = DoctorRun(job, "deep" in given).run(port_given="port" in given)
    options.print_result(outcome.as_json(), _lines(outcome), "json" in given)
    raise typer.Exit(0 if outcome.ok else 1)


def _lines(outcome: "Report") -> Iterator[str]:
    def cell(host: str, check: str) -> str:
        return _CELLS[outcome.status(host, check)] if check in outcome.notes[host] else "-"

    names = list(dict.fromkeys(name for made in sorted(outcome.notes.values(), key=len, reverse=True) for name in made))
    if len(outcome.notes) == 1:
        ((host, made),) = outcome.notes.items()
        yield from options.table_lines(("CHECK", host, ""), ((name, cell(host, name), made[name]) for name in made))
    else:
        rows = ((host, *(cell(host, name) for name in names)) for host in outcome.notes)
        yield from options.table_lines(("HOST", *names), rows)
    used = [(host, made["transport"]) for host, made in outcome.notes.items() if "transport" in made]
    if used and len(outcome.notes) > 1:
        yield from ["", *options.table_lines(("HOST", "NCCL USES"), used)]
    if outcome.links:
        rows = (
            (each.source, each.target, each.rate, f"{each.round_trip_seconds * 1e6:.0f} µs") for each in outcome.links
        )
        yield from ["", *options.table_lines(("FROM", "TO", "TCP", "ROUND TRIP"), rows)]
    for each in outcome.findings:
        yield "\n" + message("error" if each.refusal else "warning", str(each), each.fix, each.detail)
