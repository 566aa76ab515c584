"""How long hvdctr takes to print its help, beside a Python that only loads Typer.

python -m benchmarks.startup
"""

import compileall
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import hvdctr
from benchmarks.launches import in_turn, spread
from benchmarks.measure import print_table

RUNS = 30


def seconds(argv):
    started = time.monotonic()
    subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - started


def main():
    compileall.compile_dir(hvdctr.__path__[0], quiet=1)  # as pip does when it installs
    program, peer = Path(sys.executable).with_name("hvdctr"), "python -c 'import typer'"
    lines = {peer: [sys.executable, "-c", "import typer"]}
    lines |= {f"hvdctr {each}": [program, *each.split()] for each in ("--help", "launch --help")}
    times = in_turn({name: partial(seconds, argv) for name, argv in lines.items()}, RUNS)
    least = statistics.median(times[peer])
    rows = [(f"`{name}`", spread(each, 3), f"{statistics.median(each) / least:.1f}") for name, each in times.items()]
    print_table(("Command", "Seconds", "Ratio"), rows)


if __name__ == "__main__":
    main()
