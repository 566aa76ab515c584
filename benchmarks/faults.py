"""How soon `hvdctr launch` refuses each fault, and whether launches with random faults end and leave nothing.

    python -m benchmarks.faults [--only refusals|random] [--runs 3] [--launches 100] [--seed 1] [--max-restarts 0]

It needs root, bubblewrap and nftables.
"""

import argparse
import collections
import contextlib
import os
import random
import signal
import subprocess
import time

from benchmarks.launches import SMALL, build, hosts, spread
from benchmarks.measure import print_table
from tests.harness import cluster, hardware
from tests.harness.cluster import HOME

HANG_SECONDS = 60
CLEAN_SECONDS = 15
NOTHING = contextlib.nullcontext


def refusals(made, image, given):
    login, b = made["login"], made["b"]
    own = f"--image {image} --runtime bwrap -H a,b,c"
    login.hvdctr(f"start-worker {own}")
    login.hvdctr(f"start-worker {own} -p 2001 --ssh-dir /home/shared/others")
    login.hvdctr(f"start-worker -H a,c -p 2002 --image {image} --runtime bwrap")
    login.hvdctr(f"start-worker -H b -p 2002 --image {build('cpu')} --runtime bwrap")
    for name in "ac":
        made[name].write("train.py", "")
        made[name].write("data/file", "")
    python = (b.folder / "bin/python3").readlink()

    def python_with(prefix):
        return lambda: b.having("python3", f'#!/bin/sh\n{prefix} {python} "$@"\n')

    b.write("lib/libzstd.so.1", "")
    without_zstd = python_with("XDG_CACHE_HOME=$HOME/empty LD_LIBRARY_PATH=$HOME/lib exec")
    cases = [  # the fault, its target in seconds, the launch, what causes it, and words of the refusal
        ("No worker", 5, "-H a,b,c -p 2003 true", NOTHING, "no worker listens"),
        ("The host's own sshd", 5, "-H a,b,c -p 22 true", NOTHING, "not a worker with your keys"),
        ("Another job's worker", 5, "-H a,b,c -p 2001 true", NOTHING, "not a worker with your keys"),
        ("A wrong key", 5, "-H a,b,c -i .ssh/id_ed25519 true", NOTHING, "does not accept your key"),
        ("A taken port", 5, f"{own} -p 2001 true", NOTHING, "port 2001"),
        ("`-np` above the slots", 5, "-np 4 -H a:1,b:1,c:1 true", NOTHING, "only 3 slots"),
        ("A missing script", 5, "-H a,b,c python3 train.py", NOTHING, "b: the container cannot read"),
        ("A missing mount", 5, f"{own} --mount data true", NOTHING, "b: there is no"),
        ("Differing images", 5, "-H a,b,c -p 2002 true", NOTHING, "b: its image differs"),
        ("Another architecture", 5, f"{own} true", python_with("exec linux32"), "processors"),
        ("Too few GPUs", 5, f"{own} true", lambda: hardware.gpus(b, 1), "sees no GPU"),
        ("No room", 5, f"{own} true", lambda: b.small_disk(f"{HOME}/.cache", "1m"), "the image needs"),
        ("An unreadable compression", 5, f"{own} true", without_zstd, "cannot read images"),
        ("A firewall that drops", 10, "-H a,b,c true", lambda: b.firewall("22, 12345"), "b cannot be reached"),
        ("The same, with `--image`", 10, f"{own} true", lambda: b.firewall("22"), "b cannot be reached"),
        ("A dropped worker's port", 10, "-H a,b,c true", lambda: b.firewall("22"), "b: port 12345 cannot be"),
        ("A host that is down", 10, f"{own} true", b.unplugged, "b: ssh cannot reach it"),
    ]
    rows = []
    for name, target, line, cause, words in cases:
        seconds = []
        with cause():
            for _ in range(given.runs):
                started = time.monotonic()
                done = login.hvdctr(f"launch {line}", status=None)
                seconds.append(time.monotonic() - started)
                if not done.returncode or words not in done.stderr:
                    raise SystemExit(f"{name} was not refused as it should be:\n{done.stderr}")
        rows.append((name, spread(seconds, 1), str(target)))
    login.hvdctr("stop-worker -H a,b,c --all")
    print_table(("Refusal", "Seconds", "Target"), rows)


def _signal(host, words, number):
    if pids := host.running(*words):
        host.run("kill", f"-{number}", *pids, status=None)


def _faults(made, victim, job):
    """Each is a moment's act, or lasts until the launch has ended and cleaned up."""
    other = made["a" if victim.name != "a" else "b"]

    def for_a_moment(cut):
        with cut:
            time.sleep(2)

    def suspend():
        os.kill(job.inner, signal.SIGSTOP)
        time.sleep(2)
        os.kill(job.inner, signal.SIGCONT)
        job.send_signal(signal.SIGCONT)  # nsenter stops when its child does

    return {
        "Ctrl-C": lambda: os.kill(job.inner, signal.SIGINT),
        "SIGTERM to the controller": lambda: os.kill(job.inner, signal.SIGTERM),
        "kill -9 of the controller": lambda: os.kill(job.inner, signal.SIGKILL),
        "kill -9 of the controller and its supervisor": lambda: _signal(made["login"], ["hvdctr launch"], 9),
        "the controller suspended for 2 s": suspend,
        "the controller cut off for 2 s": lambda: for_a_moment(made["login"].unplugged()),
        "kill -9 of a rank": lambda: _signal(victim, ["sleep 3"], 9),
        "SIGSTOP to a rank": lambda: _signal(victim, ["sleep 3"], signal.SIGSTOP.value),
        "kill -9 of mpirun or orted": lambda: _signal(victim, ["mpirun --", "orted -"], 9),
        "kill -9 of a host's agents": lambda: _signal(victim, ["hvdctr-agent"], 9),
        "kill -9 of a worker's sshd": lambda: _signal(victim, ["sshd -De -f /run/hvdctr"], 9),
        "stop-worker": lambda: victim.hvdctr("stop-worker --all"),
        "a host goes down": victim.unplugged,
        "a link between two hosts goes down": lambda: victim.filtering(f"ip saddr {other.address} drop"),
        "a firewall comes up": lambda: victim.firewall("22"),
    }


def random_faults(made, image, given):
    """A launch takes about 5 s. The fault comes at any moment of the first 3.5: as it starts, or while it runs."""
    chance, login = random.Random(given.seed), made["login"]
    line = f"hvdctr launch --image {image} --runtime bwrap -H a:2,b,c --host-timeout 4 --lease 10 --stall-timeout 6"
    line += f" --start-timeout 10 --grace 3 --max-restarts {given.max_restarts}"
    line += " --spare d" if given.max_restarts else ""
    login.run(*line.split(), "true")
    results, wrong = collections.defaultdict(list), 0
    for number in range(given.launches):
        victim, delay = made[chance.choice("abc")], chance.uniform(0.2, 3.5)
        with login.started(*line.split(), "sh", "-c", "sleep $((1 + 2))") as job, contextlib.ExitStack() as lasting:
            name, cause = chance.choice(list(_faults(made, victim, job).items()))
            time.sleep(delay)
            if isinstance(effect := cause(), contextlib.AbstractContextManager):
                lasting.enter_context(effect)
            began = time.monotonic()
            try:
                said, hung = job.communicate(timeout=HANG_SECONDS)[1], False
            except subprocess.TimeoutExpired:
                said, hung = "", True
            ended = time.monotonic()
            if name == "kill -9 of a host's agents":  # its folder for results then waits until somebody has looked
                login.hvdctr("collect", status=None)
            while (left := made.leftovers()) and time.monotonic() < ended + CLEAN_SECONDS:
                time.sleep(0.1)
            unexplained = job.returncode in (1, 2) and not ("error: " in said and "  fix: " in said)
            if hung or left or unexplained or "Traceback" in said:
                wrong += 1
                print(
                    f"launch {number}: {name}, {victim.name}, after {delay:.2f} s: {hung=}\n{str(left)[:500]}\n{said}",
                    flush=True,
                )
            elif given.max_restarts and job.returncode in (1, 2):
                print(f"launch {number} failed in spite of restarts: {name}, {victim.name}\n{said}", flush=True)
            login.run("rm", "-rf", ".local/state/hvdctr/results")
            for host in made.hosts.values() if left else ():  # or the next launch would be blamed for it
                host.run("rm", "-rf", ".local/share/hvdctr/results")
            results[name].append((job.returncode == 0, ended - began, time.monotonic() - ended, hung, bool(left)))
    rows = []
    for name, each in sorted(results.items()):
        finished, to_end, to_clean, hangs, dirty = zip(*each, strict=True)
        counts = (len(each), sum(finished), sum(hangs), sum(dirty))
        rows.append((name, *map(str, counts), f"{max(to_end):.1f}", f"{max(to_clean):.1f}"))
    header = ("Fault", "Launches", "Succeeded", "Hung", "Left something", "Most seconds to the end", "Then to clean")
    print_table(header, rows)
    if wrong:
        raise SystemExit(f"{wrong} launches went wrong")


def main():
    parts = {"refusals": refusals, "random": random_faults}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts)
    for name, default in (("--runs", 3), ("--launches", 100), ("--seed", 1), ("--max-restarts", 0)):
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args()
    if reason := cluster.unavailable():
        raise SystemExit(reason)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # run in the background, the launches would ignore it
    image = build(SMALL)
    with hosts("abcd", image) as made:
        for name in [given.only] if given.only else parts:
            parts[name](made, image, given)


if __name__ == "__main__":
    main()
