"""What all of a pod's roles need."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any, Dict, List, NoReturn, Optional

from . import BOARD_PORT, GIVEN, OWN

SYSTEM_PATH = "/usr/local/sbin:/usr/sbin:/sbin"
IMAGE_FIX = "use an image with OpenSSH, Open MPI and TensorFlow, as `hvdctr build` makes"
_BOARD = (
    "import os, sys; sys.argv += ['--path_prefix', os.environ['HVDCTR_BOARD_PATH']]; "
    "from tensorboard.main import run_main; run_main()"
)


def given(name: str) -> Any:
    return json.loads((GIVEN / f"{name}.json").read_bytes().decode())


def say(text: str) -> None:
    os.write(2, f"{text}\n".encode(errors="replace"))


def fail(fact: str, fix: str, status: int = 1) -> NoReturn:
    say(f"error: {fact}\n  fix: {fix}")
    with contextlib.suppress(OSError):
        Path("/dev/termination-log").write_bytes(fact.encode(errors="replace"))
    sys.exit(status)


def _lack(needed: List[str]) -> Optional[str]:
    path = f"{os.environ.get('PATH', os.defpath)}:{SYSTEM_PATH}"
    return next((name for name in needed if not shutil.which(name, path=path)), None)


def prepare(command: List[str]) -> None:
    OWN.mkdir(mode=0o700, exist_ok=True)
    # The MPI Operator's settings are for its own logins.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OMPI_MCA_orte_", "OMPI_MCA_plm_"))}
    files = {name: (GIVEN / name).read_text() for name in ("key", "host_key")}
    files["pod.json"] = json.dumps({"environment": environment, "folder": os.getcwd(), "command": command})
    for name, text in files.items():
        with os.fdopen(os.open(str(OWN / name), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as stream:
            stream.write(text)


def saved() -> Any:
    return json.loads((OWN / "pod.json").read_text())


def kept_alive(link: socket.socket, seconds: int) -> socket.socket:
    pause = -(-seconds // 100)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, pause), (socket.TCP_KEEPINTVL, pause)):
        link.setsockopt(socket.IPPROTO_TCP, option, value)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, seconds // pause)
    link.settimeout(None)
    return link


def obstacle(settings: Dict[str, Any], programs: List[str]) -> str:
    """What keeps this pod from its work, and after a tab, the fix. Only the launcher reports it, so that all end."""
    with contextlib.suppress(OSError):
        said = " ".join(Path(settings["clone_error"]).read_text(errors="replace").split())
        return f"its clone failed: {said}\tsee that the pods reach the repository, and that --sync-image has git"
    lack = _lack(programs + ["tensorboard"] * settings["tensorboard"])
    return f"the image has no {lack}\t{IMAGE_FIX}" if lack else ""


def open_notes() -> int:
    os.mkfifo(str(OWN / "notes"), 0o600)
    return os.open(str(OWN / "notes"), os.O_RDWR)


def start_board(logdir: str) -> "subprocess.Popen[bytes]":
    argv = [sys.executable, "-c", _BOARD, "--logdir", logdir, "--host", "0.0.0.0", "--port", str(BOARD_PORT)]
    env = dict(os.environ, HVDCTR_BOARD_PATH=(GIVEN / "board").read_text())
    return subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
