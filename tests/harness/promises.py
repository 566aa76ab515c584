"""The record of what users may rely on: tests/data/promises.txt. A line may be added to it, and never removed."""

import os
from pathlib import Path

from hvdctr.remote.common.files import locked

RECORD = Path(__file__).parents[1] / "data/promises.txt"
RECORDING = bool(os.environ.get("HVDCTR_TEST_RECORD"))


def kept(subject, facts):
    """Assert that these are just the facts that are recorded of the subject."""
    found = {f"{subject}: {each}" for each in facts}
    with locked(RECORD):
        lines = set(RECORD.read_text().splitlines())
        if RECORDING:
            lines |= found
            RECORD.write_text("".join(f"{each}\n" for each in sorted(lines)))
    promised = {each for each in lines if each.startswith(f"{subject}: ")}
    assert not promised - found, f"promises are broken: {sorted(promised - found)}"
    assert not found - promised, f"record these with HVDCTR_TEST_RECORD=1: {sorted(found - promised)}"


def keys_kept(command, document):
    kept(f"{command} --json", _paths(document))


def _paths(value, path=""):
    if isinstance(value, list):
        return {inner for each in value for inner in _paths(each, f"{path}[]")}
    items = value.items() if isinstance(value, dict) else ()
    return {inner for key, each in items for inner in (f"{path}.{key}", *_paths(each, f"{path}.{key}"))}
