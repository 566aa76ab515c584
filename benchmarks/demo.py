"""The time from a fresh checkout to a first result: `scripts/demo`, now and at an earlier commit.

    python -m benchmarks.demo [--commit fe2ce84]

Each starts with no virtual environment and an empty HVDCTR_HOME. Docker is hidden, since it would keep the build's
steps, so this needs enroot or bubblewrap.
"""

import argparse
import subprocess
import tempfile

from benchmarks.measure import measure, print_table


def seconds(commit):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        archive = subprocess.run(["git", "archive", commit], check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
        env = {"HVDCTR_HOME": f"{folder}/home", "DOCKER_HOST": f"unix://{folder}/absent", "PIP_NO_CACHE_DIR": "1"}
        return measure([f"{folder}/scripts/demo"], env).seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--commit", default="fe2ce84")
    commit = parser.parse_args().commit
    now, before = seconds("HEAD"), seconds(commit)
    row = ("`scripts/demo`", f"{before:.0f}", f"{now:.0f}", f"{now / before:.2f}")
    print_table(("Seconds", commit, "Now", "Ratio"), [row])


if __name__ == "__main__":
    main()
