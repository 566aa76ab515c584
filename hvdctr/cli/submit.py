"""hvdctr submit slurm and submit k8s"""

import importlib

import typer

from hvdctr.cli import unparsed

_ABOUT = {
    "slurm": "Write a batch script that launches the job, and submit it.",
    "k8s": "Create an MPIJob or, where there is no MPI Operator, an Indexed Job.",
}

app = typer.Typer(help="Submit a job to Slurm or Kubernetes.", no_args_is_help=True, rich_markup_mode=None)


def _add(name: str, scheduler: str) -> None:
    module = f"hvdctr.settings.{scheduler}_settings"

    def submit(context: typer.Context) -> None:
        importlib.import_module(module).submit(context.args)

    about, hidden = _ABOUT[scheduler], name != scheduler
    unparsed.add(app, name, submit, lambda: importlib.import_module(module).TABLE, short_help=about, hidden=hidden)


for _name, _scheduler in {"slurm": "slurm", "k8s": "k8s", "mpi": "k8s", "mpijob": "k8s"}.items():  # two are Arena's
    _add(_name, _scheduler)
