"""The `hvdctr` command, and the one place where errors become messages and exit statuses."""

import contextlib
import ctypes
import io
import signal
import sys
from typing import Annotated, Any

import typer

from hvdctr import __version__
from hvdctr.cli import bench, build, collect, demo, doctor, images, jobs, keys, launch, submit, unparsed, workers
from hvdctr.core import report
from hvdctr.core.errors import HostErrors, HvdctrError, from_os_error, out_of_processes
from hvdctr.settings import launch_flags

app = typer.Typer(
    name="hvdctr",
    help="From a TensorFlow+Horovod container image to a running multi-node training job.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command(short_help="Train a small model on two workers on this machine.")(demo.demo)
app.command(short_help="Build an image from a recipe or a Dockerfile.")(build.build)
app.command("import", short_help="Convert an image to a squashfs file.")(images.import_image)
app.add_typer(images.app, name="images")
app.add_typer(keys.app, name="keys")
app.command(short_help="Start an sshd worker container on each host.")(workers.start_worker)
app.command()(workers.stop_worker)
unparsed.add(app, "launch", launch.launch, lambda: launch_flags.FLAGS, short_help="Run a command as an MPI job.")
unparsed.add(app, "doctor", doctor.doctor, lambda: doctor.TABLE, short_help="Check this machine, or a job's hosts.")
app.add_typer(bench.app, name="bench")
app.add_typer(submit.app, name="submit")
app.command(short_help="Fetch what a job has written on its hosts.")(collect.collect)
app.command("list")(jobs.list_jobs)
for _command in (jobs.get, jobs.logs, jobs.delete, jobs.tensorboard, jobs.dashboard, jobs.logviewer):
    app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hvdctr {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _terminate(number: int, _frame: Any) -> None:
    """As an exception, so that temporary files and containers are removed. A second signal must not cut that short."""
    for each in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, lambda *_: None)
    sys.exit(128 + number)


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
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # names and paths are printed as they are, whatever the locale
            stream.reconfigure(encoding="utf-8" if stream.encoding == "ascii" else None, errors="surrogateescape")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _terminate)
    with report.holding_last_words():
        _run()


def _run() -> None:
    try:
        app()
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
