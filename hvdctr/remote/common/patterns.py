"""The paths that --collect and --path take: shell patterns, relative to the job's folder, with `**` for any folders."""

import fnmatch
from typing import Sequence, Set

from .files import is_within


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a path, or a folder above it, fits one of the patterns."""
    return any(len(parts) in _positions(parts, name) for parts in map(_parts, patterns))


def leads_to(name: str, patterns: Sequence[str]) -> bool:
    """Whether a path matches, or something below it could."""
    return any(_positions(parts, name) for parts in map(_parts, patterns))


def is_named(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern spells this path out, as `runs/*/best` does `runs`."""
    return any(is_within(pattern, name) for pattern in patterns)


def _parts(pattern: str) -> Sequence[str]:
    return [] if pattern == "." else pattern.split("/")


def _positions(parts: Sequence[str], name: str) -> Set[int]:
    """How many of a pattern's parts this path may have used up."""

    def past_stars(at: int) -> Set[int]:
        return {at} | (past_stars(at + 1) if at < len(parts) and parts[at] == "**" else set())

    positions = past_stars(0)
    for part in name.split("/"):
        after: Set[int] = set()
        for at in positions:
            if at == len(parts) or parts[at] == "**":
                after |= past_stars(at)
            elif part == parts[at] or fnmatch.fnmatchcase(part, parts[at]):
                after |= past_stars(at + 1)
        positions = after
    return positions
