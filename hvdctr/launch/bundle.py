"""hvdctr.workloads as a job gets it: a zip file on the ranks' PYTHONPATH."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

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
    return zipped(workloads, PACKAGE, {"sitecustomize.py": _AUDIT} if audit else {})


def zipped(package: ModuleType, name: str, beside: Mapping[str, str]) -> bytes:
    """One of our packages under a name of its own, with these files beside it."""
    folder, made = Path(package.__path__[0]), io.BytesIO()
    files = {f"{name}/{path.relative_to(folder)}": path.read_text("utf-8") for path in sorted(folder.rglob("*.py"))}
    with zipfile.ZipFile(made, "w") as archive:
        for path, text in {**files, **beside}.items():
            archive.writestr(zipfile.ZipInfo(path), text, zipfile.ZIP_DEFLATED)
    return made.getvalue()
