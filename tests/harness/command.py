"""Running hvdctr on this machine, as a user would."""

import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import distribution

HVDCTR = [sys.executable, "-m", "hvdctr"]
_MAIN = distribution("hvdctr").entry_points["hvdctr"].load()


def has_crashed(stderr):
    """Whether this holds a traceback of hvdctr's own. Those of a job's ranks do not pass through its `main`."""
    return f'{_MAIN.__module__.replace(".", "/")}.py", line' in stderr


def hvdctr(line, *more, status=0, env=None, **options):
    """With `status=None`, any exit status will do. A traceback never does."""
    argv = [*HVDCTR, *shlex.split(line), *map(str, more)]
    done = subprocess.run(argv, capture_output=True, text=True, env=os.environ | (env or {}), **options)
    assert status in (None, done.returncode), f"hvdctr {line} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    assert not has_crashed(done.stderr), done.stderr
    return done


def refused(done, *words):
    """Assert that a command failed with a cause and a fix, and with these words among them."""
    assert done.returncode in (1, 2), done.stdout + done.stderr
    for each in ("error: ", "\n  fix: ", *words):
        assert each in done.stderr, done.stderr


def warned(done, *starts):
    """Assert that a command went on after just these warnings, each with a fix."""
    lines = [line.removeprefix("warning: ") for line in done.stderr.splitlines() if line.startswith("warning: ")]
    assert (done.returncode, len(lines), done.stderr.count("\n  fix: ")) == (0, len(starts), len(starts)), done.stderr
    assert all(map(str.startswith, sorted(lines), sorted(starts))), done.stderr


def beyond_staging(stderr):
    """Less the notes of an image on its way. Whether a host has it already depends on which tests have run."""
    steps = "sending|unpacking the (image|added packages)|loading the image"
    return re.sub(rf"(?m)^(passing \S+ on to .*|\S+: ({steps}).*)\n", "", stderr)


def output(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
