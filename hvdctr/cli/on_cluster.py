"""--cluster for the commands that Typer parses: the cluster's settings are put before the user's own words."""

import os
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from hvdctr.cli import completion
from hvdctr.core.errors import UsageError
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
        from hvdctr.settings import clusters, launch_settings, layering, rank_variables

        ours = {name.replace("_", "-"): [flags.Use(name, (str(value),))] for name, value in typed.items()}
        cluster = layering.without_rivals(clusters.load(typed["cluster"]), flags.Parsed(ours))
        hosts = cluster.each("hosts", str)
        if path := launch_settings.path_of(cluster, "hostfile"):
            hosts = [each.label for each in hostfiles.read(path)]
        if not hosts and "hosts" not in typed:  # or the command would act on this machine
            raise UsageError(f"the cluster {typed['cluster']} names no hosts", "give them with -H")
        words = [f"--hosts={','.join(hosts)}"] if hosts else []
        spellings = {each for parameter in self.params for each in parameter.opts} - {"--hosts"}
        for flag in (each for each in SETTINGS if f"--{each.key}" in spellings):
            if flag.key == "env":
                variables = cluster.each("env", lambda text: [text] if "=" in text else rank_variables.named(text))
                words += [f"--env={name}" for each in variables for name in each]
            elif flag.values:
                expand = os.path.expanduser if flag.values in ("FILE", "FOLDER") else str
                words += [f"--{flag.key}={value}" for value in cluster.each(flag.key, expand)]
            elif cluster.switch(flag.key):
                words.append(f"--{flag.key}")
        return words
