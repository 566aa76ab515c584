"""hvdctr clusters"""

import itertools
from collections.abc import Sequence
from typing import Annotated

import typer

from hvdctr.cli import completion, options, unparsed
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.remote.common.files import write_file
from hvdctr.settings import flags

_USAGE = """\
Usage: hvdctr clusters add NAME SETTINGS...

  Keep settings under a name, for --cluster NAME. They are options of launch, of submit slurm and of submit k8s.

Examples:
    hvdctr clusters add lab -H 'gpu[01-04]:8' --image ngc-tf2 --mount /data:ro
    hvdctr clusters add campus --runtime apptainer --partition gpu --account vision --gpus 4"""
_Name = Annotated[str, typer.Argument(metavar="NAME", autocompletion=completion.clusters)]

app = typer.Typer(help="Name a cluster's settings once.", no_args_is_help=True, rich_markup_mode=None)


def _table() -> Sequence[flags.Flag]:
    from hvdctr.settings.submit import cluster_line

    return cluster_line.TABLE


def add(context: typer.Context) -> None:
    from hvdctr.settings import clusters
    from hvdctr.settings.submit import cluster_line

    name = context.args[0] if context.args and not context.args[0].startswith("-") else None
    if not name and context.args[:1] not in (["-h"], ["--help"]):
        raise UsageError("the cluster has no name", "put it first: hvdctr clusters add NAME SETTINGS...")
    given = cluster_line.parse(context.args[1:] if name else context.args[:1])
    if not name or "help" in given:
        print(f"{_USAGE}\n{flags.help_text(cluster_line.OWN)}")
        return
    path, text = clusters.own_file(name), cluster_line.text(given)
    path = next((each for each in (path, path.with_suffix(".yml")) if each.exists()), path)
    if "dry-run" in given:
        print(text, end="")
        return
    content = text.encode()
    if path.exists() and path.read_bytes() != content:
        if not given.switch("force"):
            raise HvdctrError(f"there is already a cluster named {name}", f"edit {path}, or replace it with --force")
        olds = (path.with_name(f"{path.name}.old-{number}") for number in itertools.count(1))
        report.note(f"its earlier settings are in {path.rename(next(each for each in olds if not each.exists()))}")
    write_file(path, content, 0o666)
    report.note(f"use it with --cluster {name}")
    print(path)


unparsed.add(app, "add", add, _table, short_help="Keep settings under a name.")


@app.command("list")
def list_clusters(as_json: options.Json = False) -> None:
    """List the clusters."""
    from hvdctr.settings import clusters

    rows = []
    for name, path in clusters.known().items():
        try:
            given = clusters.load(name)
        except HvdctrError as error:
            report.warn(error.fact, error.fix)
            given = flags.Parsed({})
        hosts = ",".join(given.each("hosts", str)) or given.text("hostfile")
        rows.append({"name": name, "hosts": hosts, **{key: given.text(key) for key in ("runtime", "image")}})
        rows[-1]["file"] = str(path)
    if not rows and not as_json:
        report.note("there are no clusters yet: name one with `hvdctr clusters add`")
        return
    cells = ([value or "-" for value in row.values()] for row in rows)
    options.print_result(
        {"clusters": rows}, options.table_lines(("NAME", "HOSTS", "RUNTIME", "IMAGE", "FILE"), cells), as_json
    )


@app.command()
def show(name: _Name, as_json: options.Json = False) -> None:
    """Print a cluster's file."""
    from hvdctr.core import yamlfiles
    from hvdctr.core.textfiles import read_text
    from hvdctr.settings import clusters

    clusters.load(name)  # which names any mistake
    path = clusters.file_of(name)
    if as_json:
        settings = yamlfiles.read(path, "cluster file", "mend it").plain()
        options.print_result({"name": name, "file": str(path), "settings": settings}, [], as_json)
    else:
        print(f"# {path}", *read_text(path, "cluster file").splitlines(), sep="\n", flush=True)


@app.command()
def remove(name: _Name, dry_run: options.DryRun = False) -> None:
    """Delete the file of a cluster of your own."""
    from hvdctr.settings import clusters

    path = clusters.file_of(name)
    if path.parent != clusters.own_file(name).parent:
        raise HvdctrError(f"{name} is not your own: its file is {path}", "delete that file, if nobody else needs it")
    if not dry_run:
        path.unlink()
    print(f"{'would remove' if dry_run else 'removed'} {name}")
