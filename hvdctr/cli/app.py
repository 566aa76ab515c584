"""The table of hvdctr's commands."""

from typing import Annotated

import typer

from hvdctr import __version__
from hvdctr.cli import (
    bench,
    build,
    clusters,
    collect,
    demo,
    doctor,
    images,
    inside,
    jobs,
    keys,
    launch,
    shell,
    submit,
    unparsed,
    workers,
)
from hvdctr.cli.on_cluster import OnCluster
from hvdctr.settings import launch_flags


def _launch(context: typer.Context) -> None:
    launch.launch(context.args)


def _rerun(context: typer.Context) -> None:
    from hvdctr.cli.rerun import rerun

    rerun(context.args)


app = typer.Typer(
    name="hvdctr",
    help="Run Horovod, PyTorch, JAX and TensorFlow jobs on ssh hosts, Slurm or Kubernetes.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command(short_help="Train a small model on two workers on this machine.")(demo.demo)
app.command(short_help="Build an image from a recipe or a Dockerfile.")(build.build)
app.command("import", short_help="Convert an image to a squashfs file.")(images.import_image)
app.add_typer(images.app, name="images")
app.add_typer(keys.app, name="keys")
app.add_typer(clusters.app, name="clusters")
app.command(cls=OnCluster, short_help="Start an sshd worker container on each host.")(workers.start_worker)
app.command(cls=OnCluster)(workers.stop_worker)
unparsed.add(app, "launch", _launch, lambda: launch_flags.FLAGS, short_help="Run a training job on your hosts.")
unparsed.add(app, "rerun", _rerun, lambda: launch_flags.FLAGS, short_help="Run a job again, with today's code.")
unparsed.add(app, "doctor", doctor.doctor, lambda: doctor.TABLE, short_help="Check this machine, or a job's hosts.")
app.add_typer(bench.app, name="bench")
app.add_typer(submit.app, name="submit")
app.command(short_help="Fetch what a job has written on its hosts.")(collect.collect)
app.command("list")(jobs.list_jobs)
for _command in (jobs.get, jobs.logs, jobs.stop, jobs.delete, jobs.tensorboard, jobs.dashboard, jobs.logviewer):
    app.command()(_command)
app.command(short_help="Show where each rank of a running job is.")(inside.stacks)
app.command(short_help="Show what each rank of a running job uses.")(inside.top)
unparsed.add(app, "shell", shell.shell, lambda: shell.TABLE, short_help="Open a shell in a job's worker, or a new one.")
app.command("exec", short_help="Run a command in a job's worker.", context_settings={"allow_interspersed_args": False})(
    inside.run_beside
)
app.command(short_help="Connect to the input of a job's rank 0.")(inside.attach)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hvdctr {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass
