"""Timing a command, and the memory of all its processes."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from hvdctr.remote.common.reaper import descendants

SAMPLE_SECONDS = 0.25


@dataclass(frozen=True)
class Run:
    seconds: float
    processor_seconds: float
    peak_bytes: int


def measure(argv, env, cwd=None):
    """The peak is the larger of two: the kernel's exact peak of any one process, and the sampled sum of all."""
    os.sync()  # so that no run pays for the writes of the one before
    sampled, done = [0], threading.Event()

    def sample(root):
        while not done.wait(SAMPLE_SECONDS):
            sampled.append(sum(map(_resident, [root, *descendants(root)])))

    with tempfile.TemporaryFile() as said:
        started = time.monotonic()
        process = subprocess.Popen(argv, env=os.environ | env, cwd=cwd, stdout=said, stderr=said)
        sampler = threading.Thread(target=sample, args=(process.pid,))
        sampler.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.monotonic() - started, os.waitstatus_to_exitcode(status)
        done.set()
        sampler.join()
        if status:
            said.seek(0)
            raise SystemExit(f"{' '.join(map(str, argv))} failed:\n{said.read().decode()}")
    return Run(seconds, usage.ru_utime + usage.ru_stime, max(*sampled, usage.ru_maxrss * 1024))


def _resident(pid):
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def median_seconds(runs):
    return statistics.median(run.seconds for run in runs)


def print_table(header, rows):
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
