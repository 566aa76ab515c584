"""Setting up a reaper (see reaper.py) for a command."""

import json
import os
import sys
from pathlib import Path
from typing import Any, BinaryIO, List

from . import reaper
from .files import write_private

# How long a reaper may take to end everything: its grace time, the kill, and a stop command.
STOP_SECONDS = 30.0


def reaper_command(folder: Path, name: str, **settings: Any) -> List[str]:
    """Write the reaper and its settings into a private folder, and return the command that runs them."""
    loader: Any = reaper.__spec__.loader  # on a node, the source is in memory only
    source = loader.get_source(reaper.__name__)
    write_private(folder, {"reaper.py": source, f"{name}.json": json.dumps(settings, ensure_ascii=False)})
    return [sys.executable, "-I", "-S", str(folder / "reaper.py"), str(folder / f"{name}.json")]


def hold_lifeline(path: Path) -> BinaryIO:
    """Make a lifeline. It is cut when the returned file is closed, or when this process dies."""
    os.mkfifo(str(path), 0o600)
    return os.fdopen(os.open(str(path), os.O_RDWR), "wb")
