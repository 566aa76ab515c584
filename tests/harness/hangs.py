"""Reading what hvdctr says of a hang in data/hanging.py."""

import re

from tests.harness.images import DATA

HANGS = ("lock", "skip", "read", "stop", "loader")
SLOWNESSES = ("steps", "native", "checkpoint", "evaluation", "data")
SCRIPT = DATA / "hanging.py"


def blamed(stderr):
    """The ranks that the error names first, and the kind of hang that belongs at the line which it gives them."""
    found = re.search(r"(?m)^error: .*?: ranks? ([\d, -]+) on .*? at \S*hanging\.py:(\d+)", stderr)
    return found and (found[1], SCRIPT.read_text().splitlines()[int(found[2]) - 1].partition("  # ")[2])
