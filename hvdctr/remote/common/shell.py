"""Shell text in which a user's words stay words."""

import re
import shlex
from typing import Mapping

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def exports(variables: Mapping[str, str]) -> str:
    """Lines that export these variables, but for those whose names a shell cannot hold."""
    named = ((name, value) for name, value in variables.items() if VARIABLE_NAME.fullmatch(name))
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in named)
