"""hvdctr.workloads as a job gets it: a zip file on the ranks' PYTHONPATH."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

from hvdctr import workloads

FILE = "workloads.zip"
PACKAGE = "hvdctr_workloads"
_START = ("python3", "-m", PACKAGE)
_AUDIT = f"from {PACKAGE}.audit import hooks\n\nhooks.install()\n"


def command(name: str, settings: Mapping[str, object]) -> tuple[str, ...]:
    """Calls `run` of one of the workloads."""
    return (*_START, name, json.dumps(settings))


def is_run_by(words: tuple[str, ...]) -> bool:
    return words[: len(_START)] == _START


def content(audit: bool) -> bytes:
    folder, made = Path(workloads.__file__).parent, io.BytesIO()
    files = {f"{PACKAGE}/{path.relative_to(folder)}": path.read_bytes() for path in sorted(folder.rglob("*.py"))}
    with zipfile.ZipFile(made, "w") as archive:
        for name, data in (files | ({"sitecustomize.py": _AUDIT.encode()} if audit else {})).items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return made.getvalue()
