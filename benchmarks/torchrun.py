"""`hvdctr launch` beside torchrun over parallel ssh, in the same workers on three test hosts.

    python -m benchmarks.torchrun [--runs 5] [--only start|step]

It needs root and a container runtime.
"""

import argparse
import compileall
import functools
import re
import statistics
import time

from benchmarks.launches import HERE, HOSTS, KEYS, build, hosts, in_turn, spread
from benchmarks.measure import print_table
from tests.harness import cluster

PEER = "torchrun over parallel ssh"
SSH = f"ssh -n -p 12345 -i {KEYS}/id_ed25519 -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null"
JOBS = {
    "An empty script": "",
    "A script that joins the others and sums a number": (
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo'); dist.all_reduce(torch.ones(1)); dist.destroy_process_group()\n"
    ),
}
SCRIPT = "/home/shared/job.py"


def by_hand(made):
    """A shell script that starts all torchruns at once, and fails if one does."""
    lines = []
    for rank, name in enumerate("abc"):
        options = f"--nnodes=3 --node-rank={rank} --master-addr={made['a'].address} --master-port=29500"
        line = f"GLOO_SOCKET_IFNAME={made[name].interface} torchrun {options} {SCRIPT}"
        lines.append(f"{SSH} {name} {line} & {name}=$!")
    return "\n".join([*lines, "wait $a && wait $b && wait $c"])


def seconds(run):
    started = time.monotonic()
    run()
    return time.monotonic() - started


def step(run):
    return float(re.search(r"milliseconds=([0-9.]+)", run().stdout)[1])


def compare(contenders, measure, runs, heading):
    figures = in_turn({name: functools.partial(measure, run) for name, run in contenders.items()}, runs)
    peer = statistics.median(figures[PEER])
    rows = [(name, spread(each), f"{peer / statistics.median(each):.2f}") for name, each in figures.items()]
    print_table((*heading, "Times faster"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", choices=["start", "step"])
    given = parser.parse_args()
    if reason := cluster.unavailable():
        raise SystemExit(reason)
    compileall.compile_dir(HERE.parent / "hvdctr", quiet=1)  # as pip does when it installs
    image = build("cpu-pytorch")
    with hosts("abc", image) as made:
        login, launch = made["login"], f"launch {HOSTS} --ssh-dir {KEYS}"
        login.hvdctr(f"start-worker {HOSTS} --image {image} --ssh-dir {KEYS} --mount /home/shared")
        contenders = {
            PEER: lambda: login.run("sh", "-c", by_hand(made)),
            "hvdctr launch python": lambda: login.hvdctr(f"{launch} python {SCRIPT}"),
            "hvdctr launch torchrun": lambda: login.hvdctr(f"{launch} torchrun {SCRIPT}"),
        }
        for title, text in JOBS.items() if given.only != "step" else ():
            login.write(SCRIPT, text)
            compare(contenders, seconds, given.runs, (title, "Seconds"))
        if given.only != "start":
            login.write(SCRIPT, (HERE / "step_pytorch.py").read_text())
            compare(contenders, step, given.runs, ("A training step", "Milliseconds"))


if __name__ == "__main__":
    main()
