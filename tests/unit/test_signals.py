"""Signals to the `hvdctr` command at awkward moments."""

import signal
import subprocess
import sys

import pytest

IN_A_FINALIZER = """
import signal, time
from hvdctr.cli import main

class Garbage:
    def __del__(self):
        {}

signal.signal(signal.SIGINT, signal.default_int_handler)
main._dispatch = lambda _: (type(Garbage()), time.sleep({}), print("went on"))
main.main()
"""
AT_THE_END = """
import signal, time
from hvdctr.cli import main

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)

signal.signal(signal.SIGINT, signal.default_int_handler)
main._dispatch, last = lambda _: type(Garbage()), SlowExit()
main.main()
"""


def run(statement, seconds):
    program = IN_A_FINALIZER.format(statement, seconds)
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_lands_in_a_finalizer_ends_the_command(number):
    done = run(f"signal.raise_signal({number:d})", 20)

    assert (done.returncode, done.stdout, done.stderr) == (128 + number, "", "")


def test_a_finalizers_own_error_is_only_shown():
    done = run("1 / 0", 0.05)

    assert (done.returncode, done.stdout) == (0, "went on\n")
    assert "ZeroDivisionError" in done.stderr


def test_a_signal_that_is_dropped_as_the_command_ends_leaves_no_alarm_to_kill_it():
    done = subprocess.run([sys.executable, "-c", AT_THE_END], capture_output=True, text=True)

    assert done.returncode in (0, 128 + signal.SIGINT), done.stderr
