"""What `hvdctr doctor` asks of a host itself, outside any container."""

import shutil
import sys
import time
from pathlib import Path
from typing import Any, Dict, List, Optional

from ..common import facts, folders
from ..common.errors import HvdctrError
from ..common.session import Session

_UNSHARE = (
    "import ctypes, os, sys; libc = ctypes.CDLL(None, use_errno=True); "
    # Ubuntu lets the namespace be made, and then denies the right to mount in it.
    "failed = libc.unshare(0x10020000) or libc.mount(None, b'/', None, 0x44000, None); "
    "sys.exit(os.strerror(ctypes.get_errno()) if failed else 0)"
)


def survey(session: Session, runtimes: List[str]) -> Dict[str, Any]:
    works, said = facts.probe(sys.executable, "-ISc", _UNSHARE)
    gpus, gpu_problem = facts.gpus()
    return {
        "runtimes": {name: _problem(name) for name in runtimes},
        "user_namespaces": None if works else said,
        "cache": _room(folders.cache()),
        "run": _room(folders.run()),
        "gpus": len(gpus),
        "gpu_problem": gpu_problem,
        "ssh": bool(shutil.which("ssh")),
        "clock": time.time(),
    }


def _problem(runtime: str) -> Optional[List[Optional[str]]]:
    try:
        facts.choose_runtime([runtime])
    except HvdctrError as error:
        return [error.detail, error.fix]
    return None


def _room(folder: Path) -> List[Any]:
    return [str(folder), shutil.disk_usage(str(next(each for each in (folder, *folder.parents) if each.exists()))).free]
