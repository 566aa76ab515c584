"""Putting our functions around a framework's."""

import functools
from typing import Any, Callable, Dict

Patches = Dict[str, Callable[[Any], None]]  # what to do to each module whose name matches, once it has loaded
# How the names of these frameworks' modules start, in all their versions.
KERAS = r"(.*\.)?(tf_)?keras\.(src\.)?"
TENSORFLOW = r"tensorflow(_core)?\.python\."


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace a function of a class or a module with a call of `around(original, *arguments)`, if it has that."""
    original = vars(owner).get(name)
    if not callable(original):
        return

    @functools.wraps(original)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        return around(original, *arguments, **named)

    wrapper.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph is to leave it as it is
    setattr(owner, name, wrapper)


def methods(**arounds: Callable[..., Any]) -> Callable[[Any], None]:
    """A patch that wraps the methods of these names, in all classes that a module defines."""

    def patch(module: Any) -> None:
        for each in {each for each in vars(module).values() if isinstance(each, type)}:
            for name, around in arounds.items() if each.__module__ == module.__name__ else ():
                wrap(each, name, around)

    return patch
