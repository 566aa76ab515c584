"""Commands whose words Typer passes on as they are, since a table of ours parses them. See hvdctr.settings.flags."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand

from hvdctr.cli import completion
from hvdctr.core.errors import UsageError
from hvdctr.settings import flags
from hvdctr.settings.flags import Flag

_NAMES = {"--image": completion.images, "--cluster": completion.clusters}
_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}


class _Offer(NamedTuple):
    """As Click's CompletionItem, which newer Typers keep private."""

    value: str
    help: str = ""
    type: str = "plain"


class Unparsed(TyperCommand):
    table: Callable[[], Sequence[Flag]]  # a function, since some are slow to load

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        """Where nothing is offered, the shell offers files."""
        table = self.table()
        if ctx.args and (names := _NAMES.get(ctx.args[-1])):
            return [_Offer(name) for name in names(incomplete)]
        try:
            if not incomplete.startswith("-") or flags.parse(table, ctx.args).command:
                return []
        except UsageError:  # as after a scheduler's own option
            pass
        return [_Offer(word, flag.help) for flag in table for word in flag.words if word.startswith(incomplete)]


def add(
    app: typer.Typer,
    name: str,
    function: Callable[[typer.Context], None],
    table: Callable[[], Sequence[Flag]],
    **more: Any,
) -> None:
    kind = type(name, (Unparsed,), {"table": staticmethod(table)})
    app.command(name, cls=kind, add_help_option=False, context_settings=_SETTINGS, **more)(function)
