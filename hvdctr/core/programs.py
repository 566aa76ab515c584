"""Running one of this machine's programs to its end, and taking its output."""

import os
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
    """Raises FileNotFoundError if there is no such program, and TimeoutError once it has been killed for lateness.

    Without `terminal`, the program runs in a session of its own, where it cannot ask for a password.
    """
    import sh  # slow to load

    settings = {"_in": stdin, "_timeout": timeout, "_cwd": cwd and str(cwd), "_env": env, "_new_session": not terminal}
    try:
        done = sh.Command(argv[0])(*argv[1:], _tty_out=False, _ok_code=range(-64, 256), _return_cmd=True, **settings)
    except sh.CommandNotFound:
        raise FileNotFoundError(argv[0]) from None
    except sh.TimeoutException:
        raise TimeoutError from None
    return Finished(done.exit_code, os.fsdecode(done.stdout), os.fsdecode(done.stderr))
