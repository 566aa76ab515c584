"""hvdctr bench"""

from functools import partial

import typer

from hvdctr.cli import launch, unparsed
from hvdctr.settings import bench_flags, flags
from hvdctr.settings.launch_flags import FLAGS

_SHOWN = ("np", "hosts", "hostfile", "cluster", "port", "image", "mount", "sync-source", "job-file", "dry-run", "help")
_MORE = "launch's other options apply too. To queue it: hvdctr submit slurm|k8s [OPTIONS] bench {} [OPTIONS]"

app = typer.Typer(help="Measure a cluster's speed, or check its sums.", no_args_is_help=True, rich_markup_mode=None)


def _bench(context: typer.Context) -> None:
    name = context.info_name or ""
    given = bench_flags.parse(name, context.args, FLAGS)
    if "help" in given:
        where = flags.section("Where it runs", *(flag for flag in FLAGS if flag.key in _SHOWN))
        print(f"Usage: hvdctr bench {name} [OPTIONS]\n\n  {bench_flags.ABOUT[name]}")
        print(f"{flags.help_text([*bench_flags.own(name), *where])}\n\n{_MORE.format(name)}")
    else:
        launch.carry_out(given)


for _name, _about in bench_flags.ABOUT.items():
    unparsed.add(app, _name, _bench, partial(bench_flags.beside, _name, FLAGS), short_help=_about)
