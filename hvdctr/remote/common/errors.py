"""The one error type. It is defined here so that it means the same on both ends of a connection."""

import errno
import os
import re
from typing import Optional

# How Python, shells, Go and C programs say that they may not start a process or a thread.
OUT_OF_PROCESSES = (
    r"can't start new thread|[Cc]an(no|')t fork|BlockingIOError: \[Errno 11\]|limit on number of children"
    r"|(fork|pthread_create|clone|thread|namespace)[^\n]*temporarily unavailable"
)
OUT_OF_PROCESSES_FIX = "raise `ulimit -u` there (nproc in /etc/security/limits.conf), or end some of your processes"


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


def out_of_processes(said: str, host: Optional[str] = None) -> Optional[HvdctrError]:
    """The error to raise, if a program's words show that the user's limit on processes and threads is reached."""
    fact = "no more processes or threads can be started: your limit is reached"
    return HvdctrError(fact, OUT_OF_PROCESSES_FIX, host) if re.search(OUT_OF_PROCESSES, said) else None


def from_os_error(error: OSError) -> HvdctrError:
    """Make our error of the operating system's, which shows the machine's state and no bug of ours."""
    fact = error.strerror or str(error)
    if isinstance(error.filename, (str, bytes)):
        fact = f"{os.fsdecode(error.filename)}: {fact}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return HvdctrError(fact, "free some space, or set HVDCTR_HOME to a folder on a larger disk")
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return HvdctrError(fact, "check the owner and the mode of that path and of the folders above it")
    is_from_fork = error.errno == errno.EAGAIN and not error.filename
    return (out_of_processes("cannot fork") if is_from_fork else None) or HvdctrError(fact)
