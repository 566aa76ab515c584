"""This checkout beside an earlier commit: starting, importing and launching, in turn.

    python -m benchmarks.release [--commit fe2ce84] [--runs 9]

It needs root, Docker with the image from `hvdctr build cpu`, docker-registry and the git history.
"""

import argparse
import compileall
import contextlib
import functools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.imports import REPOSITORY, Bench
from benchmarks.launches import HERE, HOSTS, KEYS, SMALL, build, hosts, in_turn, spread
from benchmarks.measure import measure, print_table
from tests.harness import cluster, needs
from tests.harness.registries import DockerRegistry


def command(checkout):
    return [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(checkout)!r}); import hvdctr.__main__"]


@contextlib.contextmanager
def exported(commit):
    """A folder with an earlier commit's code, which the test hosts' user can read."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        Path(name).chmod(0o755)
        archive = subprocess.run(["git", "archive", commit, "hvdctr", "containers"], check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "x", "-C", name], input=archive.stdout, check=True)
        compileall.compile_dir(name, quiet=1)  # as pip does when it installs
        yield Path(name)


def row(title, run, checkouts, runs):
    before, now = in_turn({each: functools.partial(run, each) for each in checkouts}, runs).values()
    return title, spread(before), spread(now), f"{statistics.median(now) / statistics.median(before):.2f}"


def starting(checkouts, runs):
    def run(checkout):
        started = time.monotonic()
        subprocess.run([*command(checkout), "--help"], check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - started

    return [row("`--help`", run, checkouts, 3 * runs)]


def importing(checkouts, runs, scratch):
    with DockerRegistry(scratch / "registry") as registry:
        bench = Bench(registry, scratch)
        bench.push_cpu_image()

        def run(checkout):
            shutil.rmtree(bench.state, ignore_errors=True)
            line = ["import", "--plain-http", "--force", "-o", bench.output, f"{registry.address}/{REPOSITORY}:base"]
            return measure([*command(checkout), *line], {"HVDCTR_HOME": str(bench.state)}).seconds

        return [row("A cold import", run, checkouts, runs // 2)]


def launching(checkouts, runs):
    image = build(SMALL)
    runtimes = [name for name in ("docker", "enroot", "bwrap") if needs.has_runtime(name)]
    lines = {"A launch on running workers": f"--ssh-dir {KEYS}"}
    lines |= {f"A launch with `--image`, {name}": f"--image {image} --runtime {name}" for name in runtimes}
    with hosts("abc", image, "docker" in runtimes) as made:
        login = made["login"]
        login.hvdctr(f"start-worker {HOSTS} --image {image} --runtime {runtimes[-1]} --ssh-dir {KEYS}")

        def run(line, checkout):
            started = time.monotonic()
            login.run(*command(checkout), *f"launch {HOSTS} {line} true".split())
            return time.monotonic() - started

        return [row(title, functools.partial(run, line), checkouts, runs) for title, line in lines.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--commit", default="fe2ce84")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--only", choices=("starting", "importing", "launching"))
    given = parser.parse_args()
    if reason := cluster.unavailable():
        raise SystemExit(reason)
    compileall.compile_dir(HERE.parent / "hvdctr", quiet=1)
    with exported(given.commit) as scratch:
        checkouts = scratch, HERE.parent
        parts = {
            "starting": starting,
            "importing": functools.partial(importing, scratch=scratch),
            "launching": launching,
        }
        rows = [
            each for key, part in parts.items() if given.only in (None, key) for each in part(checkouts, given.runs)
        ]
    print_table(("Seconds", given.commit, "Now", "Ratio"), rows)


if __name__ == "__main__":
    main()
