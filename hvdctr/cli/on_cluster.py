"""--cluster for the commands that Typer parses: the cluster's settings are put before the user's own words."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from hvdctr.cli import completion
from hvdctr.settings import flags
from hvdctr.settings.launch_flags import SETTINGS

Cluster = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Take the hosts and more from this cluster.", autocompletion=completion.clusters),
]


class OnCluster(TyperCommand):
    """A command that has a `Cluster` option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = {} if ctx.resilient_parsing else self.make_parser(ctx).parse_args(list(args))[0]
        return super().parse_args(ctx, [*self._from_cluster(typed), *args] if typed.get("cluster") else args)

    def _from_cluster(self, typed: dict[str, Any]) -> list[str]:
        from hvdctr.cluster import hostfiles
        from hvdctr.settings import clusters, launch_settings

        ours = {name.replace("_", "-"): [flags.Use(name, (str(value),))] for name, value in typed.items()}
        cluster = launch_settings.without_rivals(clusters.load(typed["cluster"]), flags.Parsed(ours))
        cluster = launch_settings.without_hosts_if_allocated(cluster)
        spellings = {each for parameter in self.params for each in parameter.opts}
        table = [flag for flag in SETTINGS if f"--{flag.key}" in spellings and flag.key != "hosts"]
        words = [word for each in flags.written_out(cluster, table) for word in each if not word.endswith("=false")]
        hosts = cluster.each("hosts", str)
        if path := launch_settings.path_of(cluster, "hostfile"):
            hosts = [each.label for each in hostfiles.read(path)]
        return [*words, *([f"--hosts={','.join(hosts)}"] if hosts else [])]
