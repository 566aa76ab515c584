"""hvdctr shell"""

import contextlib
import os
import signal
import threading
from dataclasses import replace
from typing import TYPE_CHECKING

import typer

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.core.names import new_name
from hvdctr.settings import flags, launch_flags
from hvdctr.settings.flags import Flag, Parsed

if TYPE_CHECKING:
    from hvdctr.launch.execute import Running

_OF_A_JOB = flags.section(
    "Options",
    Flag("hosts", "-H --host", "HOST", "Beside that host's first rank. With --image: on that host, and not here."),
    Flag("rank", "--rank", "N", "Beside this rank. Default: the first."),
    Flag("help", "-h --help", "", "Show this message and exit."),
)
_LAUNCHS = (*(flag.key for flag in launch_flags.OWN_WORKERS), "runtime", "cluster", "workdir", "env", "ssh-config")
TABLE = [*_OF_A_JOB, *flags.section("For a new worker", *(each for each in launch_flags.FLAGS if each.key in _LAUNCHS))]
_USAGE = """\
Usage: hvdctr shell [NAME] [--host HOST] [--rank N]
       hvdctr shell --image IMAGE [-H HOST] [OPTIONS]

  Open a shell in a running job's worker, with a rank's variables and folder; or in a new worker, which goes with it.
  NAME may be left out while you have one running job."""


def shell(context: typer.Context) -> None:
    given = flags.parse(TABLE, context.args)
    name = given.command[0] if given.command else None
    given = flags.parse(TABLE, given.command[1:]).over(replace(given, command=()), TABLE)
    is_new = given.given.keys() & {"image", "cluster", "runtime"} and not name
    if "help" in given:
        print(f"{_USAGE}\n{flags.help_text(TABLE)}")
    elif given.command or (name and "image" in given):
        fix = "run a command with `hvdctr exec`, or in a new worker with `hvdctr launch --image`"
        raise UsageError("a shell takes no command, and with --image no job's name", fix)
    else:
        raise typer.Exit(_in_new_worker(given) if is_new else _in_job(name, given))


def _in_job(name: str | None, given: Parsed) -> int:
    from hvdctr.cli import terminal
    from hvdctr.jobs import inside

    if unused := [uses[0].name for key, uses in given.given.items() if key in _LAUNCHS]:
        raise UsageError(f"{unused[0]} is for a new worker", "name its image with --image")
    rank = given.number("rank", 1_000_000, least=0)
    with inside.reach(name) as client:
        host, rank = client.find_rank(rank, given.text("hosts"))
        if os.isatty(0):
            report.note(f"beside rank {rank} on {host}; leaving the shell does not end the job")
        return terminal.enter(client, host, rank, ())


def _in_new_worker(given: Parsed) -> int:
    """The worker is that of a job whose only rank waits for the end of its input, so what is written there is kept."""
    from hvdctr.cli import terminal
    from hvdctr.launch import lifecycle
    from hvdctr.launch.inside.client import Client
    from hvdctr.remote.inspection.messages import Attach
    from hvdctr.settings import launch_settings, layering

    without_mpi = {"launcher": [flags.Use("--launcher", ("torch",))]}
    settings = layering.with_files(Parsed(given.given | without_mpi, ("cat",)))
    if not launch_settings.starts_workers(settings):
        raise UsageError("a new worker needs an image", "name one with --image")
    of_a_job = [key for key in settings.given if key not in (*_LAUNCHS, "hosts", "hostfile", "launcher")]
    job = lifecycle.located(launch_settings.read(settings.without(of_a_job)))
    if "rank" in given or ("hosts" in given and job.hosts[1:]):
        raise UsageError("a new worker is on one host, and has one rank", "name one host, and leave out --rank")
    job = replace(job, hosts=job.hosts[:1], ranks=1, stdin=True, name=new_name("shell"))
    outcome: list[int | HvdctrError | OSError] = []

    def visit(running: "Running") -> None:
        host = None
        try:
            with Client(running.connect()) as client:
                host, rank = client.find_rank(0, None)
                outcome.append(terminal.enter(client, host, rank, (), as_rank=False))
        except (HvdctrError, OSError) as error:
            outcome.append(error)
            if isinstance(error, UsageError):  # the rank has not started
                report.show(error)
                os.kill(os.getpid(), signal.SIGINT)
        if host:
            with Client(running.connect()) as ending, contextlib.suppress(HvdctrError):
                ending.converse(Attach(host, with_output=False), None)

    with terminal.restored():
        lifecycle.launch(job, lambda running: threading.Thread(target=visit, args=(running,), daemon=True).start())
    first = outcome[0] if outcome else HvdctrError("the worker has ended", "see who or what stopped it")
    if not isinstance(first, int):
        raise first
    return first
