"""Running one of this machine's programs to its end, and taking its output."""

import errno
import os
import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Finished(NamedTuple):
    status: int  # negative for a signal
    stdout: str
    stderr: str


def run(
    argv: Sequence[str],
    stdin: str = "",
    timeout: float | None = None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    terminal: bool = True,
) -> Finished:
    """Raises OSError if the program cannot be started, and TimeoutError once it has been killed for lateness.

    Without `terminal`, the program runs in a session of its own, where it cannot ask for a password.
    """
    import logging

    import sh  # slow to load

    logging.getLogger("sh").setLevel(logging.WARNING)  # below that it logs arguments, input and output: passwords too
    try:
        done = sh.Command(argv[0])(
            *argv[1:],
            _in=os.fsencode(stdin),
            _timeout=timeout,
            _cwd=str(cwd) if cwd else None,
            _env=None if env is None else dict(env),
            _new_session=not terminal,
            _tty_out=False,
            _ok_code=list(range(-64, 256)),
            _bg=True,
            _bg_exc=False,
        )
        try:
            done.wait()
        finally:  # after Ctrl-C, it still runs
            if done.is_alive():
                os.kill(done.pid if terminal else -done.pid, signal.SIGKILL)
    except sh.CommandNotFound:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), argv[0]) from None
    except sh.ForkException as error:  # holds only the text of the child's traceback
        found = re.search(r"\[Errno (\d+)\]", str(error))
        code = int(found[1]) if found else errno.EINVAL
        raise OSError(code, os.strerror(code), argv[0]) from None
    except sh.TimeoutException:
        raise TimeoutError from None
    return Finished(done.exit_code, os.fsdecode(done.stdout), os.fsdecode(done.stderr))
