"""Receiving a worker's keys."""

import itertools
from pathlib import Path
from typing import Dict

from ..common import folders
from ..common.errors import HvdctrError
from ..common.files import locked, write_private
from ..common.session import Session

FORMAT = "1"
FORMAT_FILE = "format"
IDENTITY = "id_ed25519"
AUTHORIZED = "authorized_keys"
HOST_KEY = "ssh_host_ed25519_key"


def install(session: Session, files: Dict[str, str], force: bool) -> bool:
    """Put these files into the node's key folder, and say whether anything changed."""
    files = {FORMAT_FILE: FORMAT + "\n", **files}
    folder = folders.config() / "keys"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(folder / ".lock"):
        if all((folder / name).is_file() and (folder / name).read_text() == text for name, text in files.items()):
            return False
        if (folder / IDENTITY).exists():
            if not force:
                raise HvdctrError(
                    f"{folder} holds another private key",
                    "pass --force to put those keys aside and use this machine's",
                )
            put_aside(folder)
        write_private(folder, files)
    return True


def put_aside(folder: Path) -> None:
    """Move a key folder's files into a numbered folder inside it, so that replacing keys loses none."""
    old = next(path for path in (folder / f"old-{n}" for n in itertools.count(1)) if not path.exists())
    old.mkdir(mode=0o700)
    for name in (IDENTITY, IDENTITY + ".pub", AUTHORIZED, HOST_KEY, HOST_KEY + ".pub", FORMAT_FILE):
        if (folder / name).exists():
            (folder / name).rename(old / name)
