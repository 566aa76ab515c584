"""Looking into jobs on test hosts: how soon `stacks` answers, what being ready costs, and whether hangs are named.

    python -m benchmarks.hangs [--only stacks|cost|hangs|slow] [--runs 7] [--jobs 20] [--seed 1]

It needs root, bubblewrap and 25 GB of disk.
"""

import argparse
import compileall
import json
import random
import re
import statistics
import time

from benchmarks.launches import HERE, KEYS, SMALL, build, hosts, in_turn, spread, timed
from benchmarks.measure import print_table
from hvdctr.remote.common import proc
from hvdctr.remote.common.reaper import descendants
from tests.harness import cluster, hangs

IMAGES = {"horovod": "cpu", "pytorch": "cpu-pytorch"}
TIMEOUT, SLOW_SECONDS = 16, 24


def start_workers(site, image):
    site["login"].hvdctr(f"start-worker -H a,b --image {image} --runtime bwrap --ssh-dir {KEYS} --mount /home/shared")
    return f"launch --ssh-dir {KEYS}"


def stacks(given):
    image = build(SMALL)
    with hosts("ab", image) as site:
        login, launch = site["login"], f"{start_workers(site, image)} -H a:16,b:16"
        login.hvdctr(f"{launch} --name many --detach python -c", "import time; time.sleep(3600)")

        def look():
            started = time.monotonic()
            groups = json.loads(login.hvdctr("stacks many --json").stdout)["groups"]
            return time.monotonic() - started, sum(len(each["ranks"]) for each in groups if each["frames"])

        cluster.eventually(lambda: look()[1] == 32)
        contenders = {
            "a warm launch of `true`, 2 ranks": lambda: timed(login, f"launch --ssh-dir {KEYS} -H a,b true"),
            "the same with 32 ranks": lambda: timed(login, f"{launch} true"),
            "hvdctr stacks, 32 ranks": lambda: look()[0],
        }
        seconds = in_turn(contenders, given.runs)
        login.hvdctr("delete many")
    unit = statistics.median(next(iter(seconds.values())))
    rows = [(name, spread(each), f"{statistics.median(each) / unit:.2f}") for name, each in seconds.items()]
    print_table(("On 2 hosts", "Seconds", "Ratio"), rows)


def cost(given):
    """Two runs of a step differ by more than the cost, so this counts the processor time of hvdctr's own processes."""
    image = build("cpu")
    with hosts("ab", image) as site:
        login = site["login"]
        login.write("/home/shared/hanging.py", hangs.SCRIPT.read_text())
        line = f"{start_workers(site, image)} -H a,b --name steady --detach python /home/shared/hanging.py"
        login.hvdctr(f"{line} horovod steps 0 0 240")
        cluster.eventually(lambda: "from " in login.hvdctr("logs steady").stdout, 120)
        time.sleep(10)
        everyone = {pid: proc.read(pid, "cmdline") for host in site.hosts.values() for pid in descendants(host.pid)}
        ours = {
            title: [pid for pid, words in everyone.items() if mark in words and b"sshd" not in words]
            for title, mark in (("the agent beside a rank", b"hvdctr-agent"), ("the controller", b"-m\0hvdctr"))
        }

        def used():
            return {title: sum(proc.status(pid).cpu_seconds for pid in pids) for title, pids in ours.items()}

        before = used()
        time.sleep(seconds := 120)
        shares = {title: (now - before[title]) / seconds for title, now in used().items()}
        shares["the agent beside a rank"] /= 2
        login.hvdctr("delete steady")
    print_table(("While a Horovod job runs", "Share of one core"), [(k, f"{v:.2%}") for k, v in shares.items()])


def seeded(given, kinds):
    """Runs each job, and yields its framework, its kind, its odd rank, and how it went."""
    chance = random.Random(given.seed)
    for framework, recipe in IMAGES.items():
        image = build(recipe)
        with hosts("ab", image) as site:
            login, launch = site["login"], f"{start_workers(site, image)} -H a:2,b:1 --progress-timeout {TIMEOUT}"
            login.write("/home/shared/hanging.py", hangs.SCRIPT.read_text())
            for number in range(given.jobs // len(IMAGES)):
                kind, rank, step = kinds[number % len(kinds)], chance.randrange(3), chance.randrange(1, 9)
                words = f"python /home/shared/hanging.py {framework} {kind} {rank} {step} {SLOW_SECONDS}"
                yield framework, kind, rank, login.hvdctr(f"{launch} {words}", status=None)


def hung(given):
    rows = []
    for framework, kind, rank, done in seeded(given, hangs.HANGS):
        named, at = hangs.blamed(done.stderr) or (None, None)
        rows.append((named == str(rank), named == str(rank) and at == kind))
        if not all(rows[-1]):
            print(f"{framework}, {kind} in rank {rank}:\n{done.stderr}", flush=True)
    counts = [str(sum(column)) for column in zip(*rows, strict=True)]
    print_table((f"Of {len(rows)} hangs", "Result"), zip(("The right rank", "And the right line"), counts, strict=True))


def slow(given):
    alarms = []
    for framework, kind, rank, done in seeded(given, hangs.SLOWNESSES):
        alarms.append(bool(done.returncode or re.search("(?m)^warning: ", done.stderr)))
        if alarms[-1]:
            print(f"{framework}, {kind} in rank {rank}:\n{done.stderr}", flush=True)
    print_table((f"Of {len(alarms)} healthy but slow jobs", "Result"), [("Warned of, or ended", str(sum(alarms)))])


def main():
    parts = {"stacks": stacks, "cost": cost, "hangs": hung, "slow": slow}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--jobs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    if reason := cluster.unavailable():
        raise SystemExit(reason)
    compileall.compile_dir(HERE.parent / "hvdctr", quiet=1)  # as pip does when it installs
    for name in [given.only] if given.only else parts:
        parts[name](given)


if __name__ == "__main__":
    main()
