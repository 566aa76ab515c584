"""Telling the user of input that a job is not given."""

import contextlib
import fcntl
import os
import re
import shlex
import termios
from collections.abc import Iterator

from hvdctr.core import report
from hvdctr.launch.spec import JobSpec

_READS_COMMANDS = re.compile(r"(\S*/)?((ba|da|z)?sh|i?python[\d.]*)( -[il]+)?")


@contextlib.contextmanager
def mentioned(job: JobSpec) -> Iterator[None]:
    """Before the block runs the job; or after that, if whatever writes the input is slow."""
    is_settled = job.forwards_input or _mention_waiting_bytes(job)
    if not is_settled and not job.stdin and _READS_COMMANDS.fullmatch(shlex.join(job.command)):
        fact = f"{job.command[0]} gets no input, so it ends at once"
        report.warn(fact, "for a shell, use `hvdctr shell --image IMAGE`; --stdin connects your input to rank 0")
    try:
        yield
    finally:
        if not is_settled:
            _mention_waiting_bytes(job)


def _mention_waiting_bytes(job: JobSpec) -> bool:
    """Under ssh or cron, stdin is no terminal either. So only bytes in a pipe or a file show that input is meant."""
    with contextlib.suppress(OSError):
        if not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))):
            how = "pipe it to `hvdctr attach`" if job.stdin else "--stdin gives it to rank 0"
            report.note(f"the job does not get the input that is piped in: {how}")
            return True
    return False
