"""What it costs to change something and run again, on three test hosts with the CPU image.

    python -m benchmarks.changes [--commit fe2ce84] [--runs 5] [--slow-runs 1] [--only code|package|image]

It needs root, Docker, enroot, bubblewrap, a package index, the git history and 45 GB of disk.
"""

import argparse
import compileall
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.launches import HERE, HOSTS, build, spread
from benchmarks.measure import print_table
from benchmarks.release import command, exported
from tests.harness import cluster

PACKAGE = "lxml==5.3.0"
PIP = "pip --quiet install --break-system-packages --no-index"
NODES = "abc"


class Cost(NamedTuple):
    running: float  # seconds until every rank has printed a line
    ended: float
    sent: float  # the most bytes that any one host was sent


class Bench:
    """One checkout's hvdctr, with a home of its own on every host."""

    def __init__(self, site, title, checkout, image):
        self.site, self.login, self.title, self.image = site, site["login"], title, image
        self.is_today = checkout == HERE.parent
        self._hvdctr, self._home = command(checkout), f"{cluster.HOME}/{title}"
        self._where = {"cwd": "work", "env": {"HVDCTR_HOME": self._home}}

    def hvdctr(self, line, *more):
        return self.login.run(*self._hvdctr, *line.split(), *more, **self._where)

    def launch(self, settings, program, expected, first=""):
        """Time a launch, and a command of hvdctr's before it. Each rank must print what is expected."""
        before, started = received(self.site), time.monotonic()
        if first:
            self.hvdctr(first)
        line = f"launch {HOSTS} --sync --runtime enroot {settings}"
        with self.login.started(*self._hvdctr, *line.split(), *program, **self._where) as process:
            said = [process.stdout.readline() for _ in NODES]
            running = time.monotonic() - started
            complaints = process.communicate()[1]
        if process.returncode or not all(expected in each for each in said):
            raise SystemExit(f"{line} printed {said}:\n{complaints}")
        sent = max(now - then for now, then in zip(received(self.site), before, strict=True))
        return Cost(running, time.monotonic() - started, sent)

    def warm(self):
        return self.launch(f"--image {self.image}", ["echo", "here"], "here")

    def forget(self, *patterns):
        for host in self.site.hosts.values():
            host.run("sh", "-c", f"cd {self._home} 2>/dev/null && rm -rf {' '.join(patterns)}; true", root=True)


def received(site):
    counters = (site[name].path(f"/sys/class/net/{site[name].interface}/statistics/rx_bytes") for name in NODES)
    return [int(each.read_text()) for each in counters]


def repeated(run, count):
    return [run() for _ in range(count)]


def row(title, costs, unit):
    running = statistics.median(each.running for each in costs)
    sent = f"{max(each.sent for each in costs) / 1e6:.2f}" if costs[0].sent else "-"
    return title, spread([each.running for each in costs]), f"{running / unit:.1f}", sent


def show(title, now, given, rows):
    """The unit is today's warm launch, timed just before and after."""
    warm = repeated(now.warm, given.runs + 1)[1:]
    found = rows()
    warm += repeated(now.warm, given.runs)
    unit = statistics.median(each.ended for each in warm)
    print(f"\nA warm launch takes {spread([each.ended for each in warm])} s, from its start to its end.")
    heads = (title, "Seconds until the ranks run", "In warm launches", "MB sent to a host")
    print_table(heads, [row(name, costs, unit) for name, costs in {"No change": warm, **found}.items()])


def code(now, before, given):
    for number in range(500):
        now.login.path(f"work/file{number}").write_bytes(os.urandom(100_000))

    def edit(bench):
        mark = secrets.token_hex(4)
        bench.login.write("work/train.py", f"print({mark!r})")
        return bench.launch(f"--image {bench.image}", ["python", "train.py"], mark)

    def rows():
        return {each.title: repeated(lambda each=each: edit(each), given.runs + 1)[1:] for each in (now, before)}

    show("A line of code, in a folder of 50 MB", now, given, rows)
    now.login.run("sh", "-c", "rm work/file*")
    before.forget("cache/trees", "cache/staged")


def package(now, before, given):
    login, program = now.login, ["python", "-c", "import lxml.etree; print('imported')"]
    with tempfile.TemporaryDirectory() as folder:
        options = ["--quiet", "--python-version=3.11", "--only-binary=:all:", f"--dest={folder}"]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, PACKAGE], check=True)
        shutil.copy(next(Path(folder).iterdir()), login.path("wheels"))
    (wheel,) = login.path("wheels").iterdir()
    print(f"\n{wheel.name} has {wheel.stat().st_size / 1e6:.2f} MB.")
    login.write("wheels/app.yaml", f"base: {now.image}\nsteps: []")

    def pip_alone():
        install = f"PYTHONUSERBASE=/tmp/new {PIP} --user /wheels/*.whl"
        script = f"started=$(date +%s%N); {install} 2>/dev/null && echo $(($(date +%s%N) - started))"
        line = f"launch --image {now.image} --runtime enroot --mount {cluster.HOME}/wheels:/wheels"
        said = now.hvdctr(line, "sh", "-c", script).stdout
        return Cost(int(said.split()[-1]) / 1e9, 0, 0)

    def added():
        now.forget("cache/packages", "cache/pip", "cache/layers", "cache/listed", *of_packages(now))
        return now.launch(f"--image {now.image} --pip {cluster.HOME}/wheels/{wheel.name}", program, "imported")

    def built():
        steps = f"[copy: {{from: {wheel.name}, to: /opt}}, run: '{PIP} /opt/*.whl # {secrets.token_hex()}']"
        login.write("wheels/app.yaml", f"base: {now.image}\nsteps: {steps}")
        before.forget("cache/trees", "cache/staged")
        return before.launch("--image app", program, "imported", first="build ../wheels/app.yaml --builder enroot")

    def rows():
        found = {"pip alone": repeated(pip_alone, given.runs), f"{now.title}, --pip": repeated(added, given.runs)}
        if given.slow_runs:
            before.hvdctr("build ../wheels/app.yaml --builder enroot")
            found[f"{before.title}, build and launch"] = repeated(built, given.slow_runs)
        return found

    show("A new package", now, given, rows)
    before.forget("cache/trees", "cache/staged")


def of_packages(bench):
    """What the hosts have of added packages."""
    trees = bench.site["a"].path(f"{bench.title}/cache/trees").glob("*/hvdctr-packages.pth")
    return [f"cache/*/{each.parent.name}*" for each in trees]


def image(now, before, given):
    login = now.login
    login.write("app/app.yaml", f"base: {now.image}\nsteps: [copy: {{from: version, to: /opt/version}}]")
    login.write("app/Dockerfile", "FROM hvdctr/app\nCOPY version /opt/version\n")

    def edit():
        login.write("app/version", mark := secrets.token_hex(2))
        return mark

    def changed(bench, first=""):
        if not bench.is_today:
            bench.forget("cache/trees", "cache/staged")
        return bench.launch("--image app", ["cat", "/opt/version"], edit(), first)

    def by_hand():
        edit()
        copy = "scp -Oq peer.sqsh $host: && ssh $host $enroot create -f -n peer peer.sqsh"
        script = f"""
            set -e; enroot="env ENROOT_RUNTIME_PATH=/tmp/enroot enroot"
            docker build -q -t peer app; $enroot import -o peer.sqsh dockerd://peer
            for host in {" ".join(NODES)}; do ({copy}) & pids="$pids $!"; done; for pid in $pids; do wait $pid; done
        """
        earlier, started = received(now.site), time.monotonic()
        login.run("sh", "-c", script)
        cost = Cost(time.monotonic() - started, 0, received(now.site)[0] - earlier[0])
        for host in now.site.hosts.values():
            host.run("rm", "-rf", "peer.sqsh", ".local/share/enroot/peer")
        return cost

    def rows():
        found = {}
        for builder in ("enroot", "docker"):
            edit()
            now.hvdctr(line := f"build ../app/app.yaml --builder {builder}")
            changed(now)
            found[f"{now.title}, built by {builder}"] = repeated(lambda: changed(now), given.runs)
            if given.slow_runs:
                before.hvdctr(line)
                slow = repeated(lambda line=line: changed(before, line), given.slow_runs)
                found[f"{before.title}, built by {builder}"] = slow
        before.forget("cache/trees", "cache/staged")
        peer = "docker build, enroot import, scp and enroot create"
        return found | ({peer: repeated(by_hand, given.slow_runs)} if given.slow_runs else {})

    show("4 bytes of the image", now, given, rows)


def main():
    parts = {"code": code, "package": package, "image": image}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--commit", default="fe2ce84")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--slow-runs", type=int, default=1, help="of the ways that take minutes")
    parser.add_argument("--only", choices=parts)
    given = parser.parse_args()
    if reason := cluster.unavailable():
        raise SystemExit(reason)
    cpu = build("cpu")
    compileall.compile_dir(HERE.parent / "hvdctr", quiet=1)  # as pip does when it installs
    with (
        exported(given.commit) as earlier,
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        cluster.Cluster(Path(folder, "hosts"), ["login", *NODES], awkward=False) as site,
    ):
        site.add("login", docker=True, exposed=[cpu.parent])
        for name in NODES:
            site.add(name)
        site["login"].run("mkdir", "work", "wheels")
        now, before = Bench(site, "today", HERE.parent, cpu), Bench(site, given.commit, earlier, cpu)
        for name in [given.only] if given.only else parts:
            parts[name](now, before, given)


if __name__ == "__main__":
    main()
