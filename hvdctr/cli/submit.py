"""hvdctr submit slurm and submit k8s"""

import typer

from hvdctr.cli.launch import UNPARSED

app = typer.Typer(help="Submit a job to Slurm or Kubernetes.", no_args_is_help=True, rich_markup_mode=None)


@app.command(add_help_option=False, context_settings=UNPARSED)
def slurm(context: typer.Context) -> None:
    """Write a batch script that launches the job, and submit it."""
    from hvdctr.cli import submit_slurm

    submit_slurm.submit(context.args)


def k8s(context: typer.Context) -> None:
    """Create an MPIJob or, where there is no MPI Operator, an Indexed Job."""
    from hvdctr.cli import submit_k8s

    submit_k8s.submit(context.args)


for _name in ("k8s", "mpi", "mpijob"):  # the last two are Arena's
    app.command(_name, add_help_option=False, context_settings=UNPARSED, hidden=_name != "k8s")(k8s)
