"""Our own code as a job gets it, in zip files: the workloads on the ranks' PYTHONPATH, and the pods' program."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from hvdctr import remote, workloads

PACKAGE = "hvdctr_workloads"
START = ("python3", "-m", PACKAGE)
_POD_MAIN = "import sys\n\nfrom hvdctr_pod.remote.pod.roles import main\n\nmain(*sys.argv[1:])\n"


def command(name: str, settings: Mapping[str, object]) -> tuple[str, ...]:
    """The command that calls `run` of one of the workloads with these arguments."""
    return (*START, name, json.dumps(settings))


def content(audit: bool) -> bytes:
    hook = (
        f"import sys\nif sys.version_info >= (3, 6):\n from {PACKAGE} import startup\n startup.install(audit={audit})\n"
    )
    return _zipped(_sources(workloads, PACKAGE) | {"sitecustomize.py": hook})


def pod_program() -> bytes:
    """The program of a job's pods on Kubernetes. See hvdctr.remote.pod."""
    files = {"__main__.py": _POD_MAIN, "hvdctr_pod/__init__.py": ""}
    return _zipped(files | _sources(remote, "hvdctr_pod/remote") | _sources(workloads, "hvdctr_pod/workloads"))


def _sources(package: ModuleType, place: str) -> dict[str, str]:
    folder = Path(package.__path__[0])
    return {f"{place}/{path.relative_to(folder)}": path.read_text("utf-8") for path in sorted(folder.rglob("*.py"))}


def _zipped(files: Mapping[str, str]) -> bytes:
    made = io.BytesIO()
    with zipfile.ZipFile(made, "w") as archive:
        for path, text in files.items():
            archive.writestr(zipfile.ZipInfo(path), text, zipfile.ZIP_DEFLATED)
    return made.getvalue()
