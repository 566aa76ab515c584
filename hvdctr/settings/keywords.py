"""From the arguments of `api.launch` to a JobSpec. They are checked as the flags of the same names are."""

import difflib
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

from hvdctr.core.errors import UsageError
from hvdctr.launch.spec import JobSpec
from hvdctr.settings import flags, launch_settings, layering
from hvdctr.settings.launch_flags import SETTINGS

# A named job forks a supervisor, which is not for a library to do to its caller.
KEYWORDS = {flag.key.replace("-", "_"): flag for flag in SETTINGS if flag.key not in ("name", "detach")}


def job_spec(command: Sequence[str | os.PathLike[str]], settings: Mapping[str, Any]) -> JobSpec:
    if isinstance(command, str | bytes | os.PathLike):
        raise UsageError("the command is one string", 'give its words, as in ["python", "train.py"]')
    given = {}
    for key, value in settings.items():
        if key not in KEYWORDS:
            near = difflib.get_close_matches(key, KEYWORDS, 1, cutoff=0)
            raise UsageError(f"launch has no setting {key!r}", f"the nearest is {near[0]!r}")
        if uses := [flags.Use(key, values) for values in _values(KEYWORDS[key], value)]:
            given[KEYWORDS[key].key] = uses
    return launch_settings.read(layering.with_files(flags.Parsed(given, tuple(map(text, command)))))


def text(value: Any) -> str:
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str | numbers.Real):
        raise UsageError(f"{value!r} cannot be a value", "give text, a number or a path")
    return str(value)


def _values(flag: flags.Flag, value: Any) -> list[tuple[str, ...]]:
    """The values of each use of a flag that a keyword's value stands for."""
    count, items = len(flag.values.split()), value if isinstance(value, list | tuple | range) else [value]
    if value is None:
        return []
    if not count and isinstance(value, bool):
        return [(flags.ON if value else flags.OFF,)]
    if isinstance(value, Mapping) and flag.key in ("env", "mca"):
        pairs = [(text(key), text(each)) for key, each in value.items()]
        return [pair if flag.key == "mca" else ("=".join(pair),) for pair in pairs]
    if not count or flag.key == "mca" or (count == 2 and len(items) != 2):
        wanted = "True or False" if not count else "a mapping" if flag.key == "mca" else "two values"
        raise UsageError(f"{flag.key} is {value!r}", f"give {wanted}")
    texts = tuple(map(text, items))
    return [texts] if count == 2 else [(each,) for each in texts] if flag.adds_up else [(",".join(texts),)]
