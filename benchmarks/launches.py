"""`hvdctr launch` beside horovodrun and bare mpirun, on test hosts.

    python -m benchmarks.launches [--runs 7] [--only three|step|many]

It needs root, a container runtime and 25 GB of disk.
"""

import argparse
import compileall
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import print_table
from tests.harness import cluster, needs

HERE = Path(__file__).parent
SMALL = str(HERE.parent / "tests/data/tiny.yaml")
KEYS = "/home/shared/ssh"
HOSTS = "-H a:1,b:1,c:1"
MPIRUN = (
    "mpirun -bind-to none -map-by slot -mca pml ob1 -mca btl self,vader,tcp -mca plm_rsh_no_tree_spawn 1 "
    f"-mca plm_rsh_args '-p 12345 -i {KEYS}/id_ed25519 -oStrictHostKeyChecking=no' -x PYTHONUNBUFFERED=1"
)
HOROVODRUN = f"horovodrun --disable-cache -np 3 {HOSTS} -p 12345 -i {KEYS}/id_ed25519 true"


def build(recipe):
    done = subprocess.run([sys.executable, "-m", "hvdctr", "build", "--json", recipe], stdout=subprocess.PIPE)
    if done.returncode:
        raise SystemExit(done.returncode)
    return Path(json.loads(done.stdout)["path"])


@contextlib.contextmanager
def hosts(names, image, docker=False):
    """With one name for all interfaces, and no docker0: horovodrun fails otherwise."""
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        cluster.Cluster(Path(folder, "hosts"), ["login", *names], awkward=False) as made,
    ):
        made.add("login", exposed=[image.parent])
        for name in names:
            made.add(name, docker, exposed=needs.conda_prefixes())
            made[name].give_apptainer()
        yield made


def timed(host, line):
    started = time.monotonic()
    host.hvdctr(line)
    return time.monotonic() - started


def in_primary(login, line):
    """The peers run in the first worker. Gives their output and their own time, without the login that it takes."""
    script = f"started=$(date +%s%N); {line} </dev/null && echo nanoseconds=$(($(date +%s%N) - started))"
    ssh = f"ssh -p 12345 -i {KEYS}/id_ed25519 -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null a"
    said = login.run(*ssh.split(), script).stdout
    return said, int(said.rpartition("nanoseconds=")[2]) / 1e9


def in_turn(contenders, runs):
    """Each once to warm up, and then all in turn, so that the machine's moods fall on all alike."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(runs + 1)][1:]
    return {name: [each[name] for each in rounds] for name in contenders}


def spread(values, digits=2):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def three_hosts(runs):
    image = build("cpu")
    runtimes = [name for name in ("docker", "enroot", "bwrap") if needs.has_runtime(name)]
    with hosts("abc", image, "docker" in runtimes) as made:
        login = made["login"]
        login.hvdctr(
            f"start-worker {HOSTS} --image {image} --runtime {runtimes[-1]} --ssh-dir {KEYS} --mount /home/shared"
        )
        on_workers = f"launch {HOSTS} --ssh-dir {KEYS}"
        contenders = {
            "horovodrun --disable-cache": lambda: in_primary(login, HOROVODRUN)[1],
            "bare mpirun": lambda: in_primary(login, f"{MPIRUN} {HOSTS} true")[1],
            "hvdctr launch": lambda: timed(login, f"{on_workers} true"),
        }
        for name in runtimes + ["apptainer"] * bool(needs.apptainer()):
            line = f"launch {HOSTS} --image {image} --runtime {name} true"
            contenders[f"hvdctr launch --image, {name}"] = lambda line=line: timed(login, line)
        seconds = in_turn(contenders, runs)
        peer = statistics.median(seconds["horovodrun --disable-cache"])
        rows = [(name, spread(each), f"{peer / statistics.median(each):.1f}") for name, each in seconds.items()]
        print_table(("`true` on 3 hosts", "Seconds", "Times faster than horovodrun"), rows)


def training_step(runs):
    image = build("cpu")
    with hosts("ab", image) as made:
        login = made["login"]
        login.write("/home/shared/step.py", (HERE / "step.py").read_text())
        login.hvdctr(f"start-worker -H a,b --image {image} --ssh-dir {KEYS} --mount /home/shared")

        def step(said):
            return float(re.search(r"milliseconds=([0-9.]+)", said)[1])

        train = "python /home/shared/step.py"
        trainers = {
            "bare mpirun": lambda: step(in_primary(login, f"{MPIRUN} -H a,b {train}")[0]),
            "hvdctr launch": lambda: step(login.hvdctr(f"launch -H a,b --ssh-dir {KEYS} {train}").stdout),
        }
        steps = in_turn(trainers, runs)
        peer = statistics.median(steps["bare mpirun"])
        rows = [(name, spread(each), f"{statistics.median(each) / peer:.2f}") for name, each in steps.items()]
        print_table(("A training step on 2 hosts", "Milliseconds", "Ratio"), rows)


def many_hosts(runs):
    image, rows = build(SMALL), []
    for count in (4, 16, 32):
        names = [f"n{number}" for number in range(count)]
        with hosts(names, image) as made:
            login, line = made["login"], f"launch -H n[0-{count - 1}] --image {image} --runtime bwrap"
            before, started = login.bytes_sent(), time.monotonic()
            said = login.hvdctr(f"{line} hostname").stdout
            first, copies = time.monotonic() - started, (login.bytes_sent() - before) / image.stat().st_size
            if sorted(said.split()[1::2]) != sorted(names):
                raise SystemExit(f"not every host ran a rank:\n{said}")
            later = [timed(login, f"{line} true") / count for _ in range(runs)]
        rows.append((str(count), f"{first / count:.2f}", spread(later), f"{copies:.2f}"))
    print(f"\nThe small image has {image.stat().st_size / 1e6:.0f} MB.")
    print_table(("Hosts", "First launch, seconds a host", "Later ones", "Bytes sent by the launcher, in images"), rows)


def main():
    parts = {"three": three_hosts, "step": training_step, "many": many_hosts}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--runs", type=int, default=7)
    given = parser.parse_args()
    if reason := cluster.unavailable():
        raise SystemExit(reason)
    compileall.compile_dir(HERE.parent / "hvdctr", quiet=1)  # as pip does when it installs
    for name in [given.only] if given.only else parts:
        parts[name](given.runs)


if __name__ == "__main__":
    main()
