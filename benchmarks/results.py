"""Whether every result, and every local edit, survives a random fault at a random moment.

    python -m benchmarks.results [--jobs 200] [--seed 1] [--clusters 3] [--only-job N]

It needs root and bubblewrap.
"""

import argparse
import collections
import contextlib
import hashlib
import itertools
import os
import random
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.launches import HERE, SMALL, build, hosts
from benchmarks.measure import print_table
from tests.harness import cluster
from tests.harness.cluster import HOME

FOLDER = f"{HOME}/project"
RESULTS = f"{HOME}/.local/share/hvdctr/results"
JOURNALS = "/home/shared/journals"
SENT = ("out/resume", "out/untouched", "notes", "README")
HANG_SECONDS = 90
CLEAN_SECONDS = 30


def _kill(host, *words):
    if pids := host.running(*words):
        host.run("kill", "-9", *pids, status=None)


@contextlib.contextmanager
def _full(host, folder):
    host.run("sh", "-c", f"cat /dev/zero >{folder}/filler", status=None)
    yield
    host.run("rm", "-f", f"{folder}/filler")


def _signal(job, number, times=1):
    for _ in range(times):
        if job.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(job.inner, number)
            time.sleep(0.3)


def _faults(login, victim, job):
    """Each is a moment's act, or lasts until the launch has ended."""
    return {
        "Ctrl-C": lambda: _signal(job, signal.SIGINT),
        "Ctrl-C three times": lambda: _signal(job, signal.SIGINT, 3),
        "SIGTERM": lambda: _signal(job, signal.SIGTERM),
        "SIGHUP": lambda: _signal(job, signal.SIGHUP),
        "kill -9 of the controller": lambda: _kill(login, "hvdctr launch"),
        "the controller's link is cut": login.unplugged,
        "a host's link is cut": victim.unplugged,
        "the local disk fills": lambda: _full(login, FOLDER),
        "a host's disk fills": lambda: _full(victim, RESULTS),
        "ssh to a host drops": lambda: _kill(login, f"-- {victim.name} exec"),
        "kill -9 of a host's agents": lambda: _kill(victim, "hvdctr-agent"),
    }


def _digest(content):
    return hashlib.sha256(content).hexdigest()


def finished_files(journals):
    """By host and name, the digests that may be there: of the last version that was finished, or one being renamed."""
    allowed = {}
    for journal in journals.iterdir():
        for line in journal.read_text().splitlines():
            step, name, digest = line.split()
            if step == "finished":
                allowed[journal.name, name.replace("~", "container-home")] = {digest}
            elif (journal.name, name) in allowed:
                allowed[journal.name, name].add(digest)
    return allowed


def losses(folder, allowed, local):
    """What is missing. A job's file may have its host's name appended; a local one must have its own."""
    found = {path: _digest(path.read_bytes()) for path in folder.rglob("*") if path.is_file()}

    def versions(name, host):
        names = (f"{folder}/{name}", f"{folder}/{name}.{host}")
        return {digest for path, digest in found.items() if str(path) in names or str(path.with_suffix("")) == names[1]}

    lost = [f"{name} of {host}" for (host, name), digests in allowed.items() if not digests & versions(name, host)]
    return lost + [
        f"the local {name}" for name, text in local.items() if found.get(folder / name) != _digest(text.encode())
    ]


def one_job(made, image, seed):
    """Gives the fault, how many files must survive, whether it hit in time, whether results were left, and problems."""
    chance, login, journals = random.Random(seed), made["login"], made.shared / "journals"
    login.run("sh", "-c", f"find {FOLDER} {JOURNALS} -mindepth 1 -delete")
    login.write(f"{FOLDER}/writer.py", (HERE / "writer.py").read_text())
    for name in SENT:
        login.write(f"{FOLDER}/{name}", f"as sent: {name}")
    line = f"hvdctr launch --image {image} --runtime bwrap -H a,b --sync --mount {JOURNALS} --collect-every 1"
    line += " --host-timeout 4 --lease 5 --start-timeout 10"
    line += chance.choice(["", " --collect out", " --collect out/*.ckpt", " --collect ."])
    line += chance.choice(["", f" --name job{seed}"])
    local, problems = {"README": "as sent: README", "out/untouched": "edited here", "notes": "edited here too"}, []
    with (
        login.started(*line.split(), "python3", "writer.py", JOURNALS, seed, cwd=FOLDER) as job,
        contextlib.ExitStack() as lasting,
    ):
        fault, cause = chance.choice(list(_faults(login, made[chance.choice("ab")], job).items()))
        cluster.eventually(lambda: len(list(journals.iterdir())) == 2 or job.poll() is not None, 60)
        for name in ("out/untouched", "notes"):
            login.write(f"{FOLDER}/{name}", local[name])
        time.sleep(chance.uniform(0, 4))
        has_ended = job.poll() is not None
        if isinstance(effect := cause(), contextlib.AbstractContextManager):
            lasting.enter_context(effect)
        try:
            said = job.communicate(timeout=HANG_SECONDS)[1]
        except subprocess.TimeoutExpired:
            said, problems = "", ["the launch hung"]
    left_some = any(any(made[name].path(RESULTS).iterdir()) for name in "ab")
    done = login.run("hvdctr", "collect", cwd=FOLDER, status=None)
    allowed = finished_files(journals)
    problems += [f"lost: {each}" for each in losses(login.path(FOLDER), allowed, local)]
    problems += [f"collect exited with {done.returncode}"] if done.returncode else []
    problems += ["a traceback"] if 'hvdctr/cli/main.py", line' in said + done.stderr else []
    deadline = time.monotonic() + CLEAN_SECONDS
    while (left := made.leftovers()) and time.monotonic() < deadline:
        time.sleep(0.1)
    problems += [f"left: {str(left)[:300]}"] if left else []
    if problems:
        print(f"job {seed}: {fault}: {problems}\n{line}\n{said}{done.stderr}", flush=True)
        _reset(made)
    return fault, len(allowed) + len(local), not has_ended, left_some, problems


def _reset(made):
    shutil.rmtree(made["login"].path(".local/state"), ignore_errors=True)
    made["login"].hvdctr("stop-worker -H a,b --all", status=None)
    for name in "ab":
        made[name].run("sh", "-c", f"find {RESULTS} -mindepth 1 -delete", status=None)


def on_one_cluster(image, seeds):
    with hosts("ab", image) as made, contextlib.ExitStack() as disks:
        made["login"].run("mkdir", JOURNALS)
        made["login"].hvdctr(f"images stage {image} -H a,b --runtime bwrap")
        for host, folder in (("login", FOLDER), ("a", RESULTS), ("b", RESULTS)):
            disks.enter_context(made[host].small_disk(folder, "128m"))
        return [one_job(made, image, seed) for seed in seeds]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("--jobs", 200), ("--seed", 1), ("--clusters", 3), ("--only-job", None)):
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args()
    if reason := cluster.unavailable():
        raise SystemExit(reason)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # run in the background, the launches would ignore it
    image, by_fault = build(SMALL), collections.defaultdict(list)
    seeds = [given.only_job] if given.only_job else range(given.seed * 10_000, given.seed * 10_000 + given.jobs)
    shares = [some for first in range(given.clusters) if (some := seeds[first :: given.clusters])]
    with ThreadPoolExecutor(given.clusters) as pool:
        for fault, *figures in itertools.chain(*pool.map(lambda some: on_one_cluster(image, some), shares)):
            by_fault[fault].append(figures)
    rows = []
    for fault, jobs in [*sorted(by_fault.items()), ("All", list(itertools.chain(*by_fault.values())))]:
        files, in_time, left_some, problems = zip(*jobs, strict=True)
        lost = sum(each.startswith("lost") for some in problems for each in some)
        counts = (len(jobs), sum(in_time), sum(left_some), sum(files), lost, sum(map(bool, problems)))
        rows.append((fault, *map(str, counts)))
    print_table(("Fault", "Jobs", "Hit before the end", "Left results", "Files", "Lost", "Jobs with any problem"), rows)
    if rows[-1][-1] != "0":
        raise SystemExit(f"{rows[-1][-1]} jobs went wrong")


if __name__ == "__main__":
    main()
