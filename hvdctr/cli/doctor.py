"""hvdctr doctor"""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, get_args

import typer

from hvdctr.cli import options
from hvdctr.core import report
from hvdctr.settings import flags
from hvdctr.settings.flags import Flag, one_of
from hvdctr.settings.launch_flags import FLAGS

if TYPE_CHECKING:
    from hvdctr.doctor.report import Report

_OWN = [
    Flag("deep", "--deep", "", "Also measure the links, and run an allreduce with a known answer.", "Options"),
    Flag("json", "--json", "", "Print the result as JSON.", "Options"),
]
_SHOWN = ("hosts", "hostfile", "port", "image", "runtime", "job-file", "skip-check", "help")
TABLE = [*_OWN, *(flag for flag in FLAGS if flag.key not in ("json", "dry-run", "version"))]
_CELLS = {"ok": "ok", "warning": "warn", "refused": "FAIL"}


def doctor(context: typer.Context) -> None:
    """Check this machine, or the hosts of a job. It takes all of launch's options; the command is not run."""
    given = flags.parse(TABLE, context.args)
    if "help" in given:
        shown = [*_OWN, *flags.section("Options", *(flag for flag in FLAGS if flag.key in _SHOWN))]
        return print(f"Usage: hvdctr doctor [OPTIONS] [COMMAND...]\n\n  {doctor.__doc__}\n{flags.help_text(shown)}")

    from hvdctr.doctor.run import DoctorRun
    from hvdctr.launch import lifecycle
    from hvdctr.settings import launch_settings

    given = launch_settings.with_files(given)
    asked = lifecycle.with_hosts(launch_settings.read(replace(given, command=given.command or ("true",))))
    asked = replace(asked, job=replace(asked.job, elastic=None, output_folder=None, audit=False))
    visit = DoctorRun(asked, given.last("runtime", one_of(*get_args(options.RuntimeName))) or "auto", "deep" in given)
    if asked.own_workers:
        visit.of_own_workers()
    elif "port" in given or asked.in_place or not all(host.is_local for host in asked.hosts):
        visit.of_running_workers(optional="port" not in given)
    else:
        visit.of_hosts()
    chart = visit.result.without(asked.job.skipped_checks)
    (_print_json if "json" in given else _print_text)(chart)
    raise typer.Exit(any(each.refusal for each in chart.findings))


def _print_json(chart: "Report") -> None:
    from hvdctr.launch.findings import grouped

    hosts = [
        {
            "host": host,
            "checks": {name: {"status": chart.status(host, name), "note": note} for name, note in made.items()},
        }
        for host, made in chart.notes.items()
    ]
    findings = [asdict(each) for each in grouped(chart.findings)]
    fields = {"hosts": hosts, "findings": findings, "links": [asdict(each) for each in chart.links]}
    options.print_json({"ok": not any(each.refusal for each in chart.findings), **fields})


def _print_text(chart: "Report") -> None:
    from hvdctr.doctor.deep import rate_text
    from hvdctr.launch.findings import grouped

    def cell(host: str, check: str) -> str:
        return _CELLS[chart.status(host, check)] if check in chart.notes[host] else "-"

    names = list(dict.fromkeys(name for made in sorted(chart.notes.values(), key=len, reverse=True) for name in made))
    if len(chart.notes) == 1:
        ((host, made),) = chart.notes.items()
        options.print_table(("CHECK", host, ""), ((name, cell(host, name), note) for name, note in made.items()))
    else:
        options.print_table(("HOST", *names), ((host, *(cell(host, name) for name in names)) for host in chart.notes))
    if chart.links:
        print()
        rows = (
            (each.source, each.target, rate_text(each.bits_a_second), f"{each.round_trip_seconds * 1e6:.0f} µs")
            for each in chart.links
        )
        options.print_table(("FROM", "TO", "TCP", "ROUND TRIP"), rows)
    for each in grouped(chart.findings):
        print("\n" + report.worded("error" if each.refusal else "warning", str(each), each.detail, each.fix))
