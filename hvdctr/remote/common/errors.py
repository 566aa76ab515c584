"""The one error type. It is defined here so that it means the same on both ends of a connection."""

import errno
import os
from typing import Optional


class HvdctrError(Exception):
    """A failure that the user can act on: what happened, how to mend it and, if it is one host's, where."""

    exit_status = 1

    def __init__(self, fact: str, fix: Optional[str] = None, host: Optional[str] = None, detail: str = "") -> None:
        super().__init__(fact)
        self.fact = fact
        self.fix = fix
        self.host = host
        self.detail = detail  # another program's own words

    def __str__(self) -> str:
        return f"{self.host}: {self.fact}" if self.host else self.fact


def from_os_error(error: OSError) -> HvdctrError:
    """Make our error of the operating system's, which shows the machine's state and no bug of ours."""
    fact = error.strerror or str(error)
    if isinstance(error.filename, (str, bytes)):
        fact = f"{os.fsdecode(error.filename)}: {fact}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return HvdctrError(fact, "free some space, or set HVDCTR_HOME to a folder on a larger disk")
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return HvdctrError(fact, "check the owner and the mode of that path and of the folders above it")
    return HvdctrError(fact)
