"""The `hvdctr` command, and the one place where errors become messages and exit statuses."""

import contextlib
import ctypes
import gc
import io
import os
import signal
import sys

from hvdctr.core import report, signals
from hvdctr.core.errors import HostErrors, HvdctrError, from_os_error, out_of_processes


def _keep_freed_memory() -> None:
    """Images pass through in buffers of a megabyte, which glibc would hand back to the kernel and fault in again.

    That costs an import a tenth of its time. It is set here because it holds for the whole process.
    """
    trim_threshold, mmap_threshold, arena_count = -1, -3, -8
    with contextlib.suppress(AttributeError):  # another C library
        for option, value in ((trim_threshold, 64 << 20), (mmap_threshold, 8 << 20), (arena_count, 2)):
            ctypes.CDLL(None).mallopt(option, value)


def main() -> None:
    _keep_freed_memory()
    gc.set_threshold(20_000)  # loading modules makes many objects, and no garbage
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # names and paths are printed as they are, whatever the locale
            stream.reconfigure(encoding="utf-8" if stream.encoding == "ascii" else None, errors="surrogateescape")
    signals.exit_on(signal.SIGTERM, signal.SIGHUP)
    try:
        with signals.never_dropped(), report.holding_last_words():
            _run()
    finally:
        gc.freeze()  # or Python would search all objects for cycles as it exits


def _dispatch(words: list[str]) -> None:
    """`launch` and `rerun` parse their own options, and loading Typer would add a tenth to a short job."""
    if words[:1] == ["launch"]:
        from hvdctr.cli.launch import launch

        launch(words[1:])
    elif words[:1] == ["rerun"]:
        from hvdctr.cli.rerun import rerun

        rerun(words[1:])
    else:
        from hvdctr.cli.app import app

        app()


def _run() -> None:
    try:
        _dispatch(sys.argv[1:])
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at the exit would fail too
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (HvdctrError, OSError) as raised:
        error = from_os_error(raised) if isinstance(raised, OSError) else raised
        for each in error.errors if isinstance(error, HostErrors) else [error]:
            report.show(out_of_processes(each.detail, each.host) or each)
        sys.exit(error.exit_status)
    except RuntimeError as raised:  # from a thread that did not start, here or in an agent
        if not (limit := out_of_processes(str(raised))):
            raise
        report.show(limit)
        sys.exit(1)
