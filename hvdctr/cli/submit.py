"""hvdctr submit slurm and submit k8s"""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import typer

from hvdctr.cli import launch, unparsed
from hvdctr.core import report
from hvdctr.settings.flags import Flag, Parsed

app = typer.Typer(help="Submit a job to Slurm or Kubernetes.", no_args_is_help=True, rich_markup_mode=None)


def slurm(context: typer.Context) -> None:
    """Write a batch script that launches the job, and submit it."""
    _slurm(_parsed("slurm", context.args))


def k8s(context: typer.Context) -> None:
    """Create an MPIJob or, where there is no MPI Operator, an Indexed Job."""
    _k8s(_parsed("k8s", context.args))


def _parsed(verb: str, words: Sequence[str]) -> Parsed:
    from hvdctr.settings.layering import with_usual_job_file

    return with_usual_job_file(_settings(verb).parse(words))


def changed_line(verb: str, earlier: Parsed, words: Sequence[str]) -> Parsed:
    """The line of a job that was submitted before, with these words as further settings."""
    from hvdctr.settings import bench_flags, layering

    settings = _settings(verb)
    if "bench" in earlier:
        new = bench_flags.parse_rerun(earlier, words, settings.TABLE, settings.parse, settings.schedulers_flag)
    else:
        new = settings.parse(words)
    return layering.overriding(new, earlier, settings.TABLE)


def carry_out(verb: str, given: Parsed) -> None:
    {"slurm": _slurm, "k8s": _k8s}[verb](given)


def _slurm(given: Parsed) -> None:
    from hvdctr.jobs import reuse
    from hvdctr.jobs.schedulers.slurm import batch, scheduler
    from hvdctr.settings.submit import slurm as slurm_settings

    if "help" in given:
        print(slurm_settings.help_text())
        return
    request = slurm_settings.request(given)
    if "dry-run" in given:
        print(batch.script(request, {}), end="")
        return
    with reuse.name_freed(request.record.name):
        scheduler.Slurm().submit(request)
    launch.remember("slurm", given, request.record.name)
    print(request.record.name)


def _k8s(typed: Parsed) -> None:
    from hvdctr.jobs import reuse
    from hvdctr.jobs.schedulers.k8s import manifests
    from hvdctr.settings.submit import k8s as k8s_settings

    given = typed if "help" in typed else k8s_settings.unwrapped(typed)
    if "help" in given:
        print(k8s_settings.help_text())
        return
    request = k8s_settings.request(given)
    if "dry-run" in given:
        if request.kind == "auto":
            report.note("no cluster is asked, so this is the form without the MPI Operator; see also --kind mpijob")
        print(manifests.as_yaml(request), end="")
        return
    from hvdctr.jobs.schedulers.k8s.scheduler import Kubernetes

    with reuse.name_freed(request.name):
        Kubernetes().submit(request)
    launch.remember("k8s", typed, request.name)
    print(request.name)


def _settings(verb: str) -> ModuleType:
    return importlib.import_module(f"hvdctr.settings.submit.{verb}")


def _table(command: Callable[[typer.Context], None]) -> Sequence[Flag]:
    return list(_settings(command.__name__).TABLE)


for _name, _command in {"slurm": slurm, "k8s": k8s, "mpi": k8s, "mpijob": k8s}.items():  # the last two are Arena's
    _is_alias = _name != _command.__name__
    unparsed.add(app, _name, _command, partial(_table, _command), short_help=_command.__doc__, hidden=_is_alias)
