"""The files of a folder that was last sent to this node, kept by digest so that the next job is sent only changes.

Jobs get copies of these, never links, since they may write to their files.
"""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Collection

from ..common.files import atomic_file
from . import stock, transfer


class Mirror:
    def __init__(self, key: str) -> None:
        self._folder = stock.copies() / key

    def copy_out(self, digest: str, size: int, path: Path) -> bool:
        """Copy a file to a new path, if it is here and still has that digest."""
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(str(self._folder / digest), str(path))
            with path.open("rb") as stream:
                if transfer.hashed(stream, size + 1).hexdigest() == digest:
                    return True
            path.unlink()
            (self._folder / digest).unlink()
        return False

    def copy_in(self, digest: str, path: Path) -> None:
        stock.copies().mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(exist_ok=True)
        with path.open("rb") as source, atomic_file(self._folder / digest, 0o600) as stream:
            shutil.copyfileobj(source, stream, transfer.CHUNK)

    def keep_only(self, digests: Collection[str]) -> None:
        for path in self._folder.glob("[!.]*"):
            if path.name not in digests:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(str(path))
