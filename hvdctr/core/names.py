"""The names of jobs."""

import re
import secrets
from pathlib import Path


def new_name(script: str | None) -> str:
    """A name for a job that was given none, such as train-3f9c01."""
    stem = re.sub(r"[^a-z0-9]+", "-", Path(script or "").stem.lower()).lstrip("-0123456789")[:30].rstrip("-")
    return f"{stem or 'job'}-{secrets.token_hex(3)}"
