"""How soon a job runs again, beside torchrun; and whether one that is hit by many faults ends with the right weights.

    python -m benchmarks.restarts [--only speed|horovod|pytorch] [--runs 7] [--faults 20] [--seed 1]

It needs root and bubblewrap.
"""

import argparse
import collections
import compileall
import contextlib
import random
import re
import statistics
import time

from benchmarks.launches import HERE, HOSTS, KEYS, build, hosts, in_turn, spread
from benchmarks.measure import print_table
from benchmarks.torchrun import SSH
from tests.harness import cluster, jobs

PEER = "torchrun on three hosts"
# Once all ranks have summed a number, the last kills itself. Those of the next attempt end after one sum.
DIES_ONCE = """\
import time
started = time.time()
import atexit, os, sys
if sys.argv[1] == "horovod":
    import horovod.tensorflow as hvd, tensorflow as tf
    hvd.init()
    rank, add = hvd.rank(), lambda: hvd.allreduce(tf.ones(1))
else:
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    atexit.register(dist.destroy_process_group)
    rank, add = dist.get_rank(), lambda: dist.all_reduce(torch.ones(1))
is_first = not os.path.exists("/home/shared/died")
add()
if not is_first:
    sys.stdout.write(f"started={started} summed={time.time()}\\n")
    add()
    sys.exit()
time.sleep(1)
if rank == 2:
    with open("/home/shared/died", "w") as stream:
        stream.write(str(time.time()))
    os.kill(os.getpid(), 9)
while True:
    add()
"""
SCRIPT = "/home/shared/dies.py"
HOST_TIMEOUT, PROGRESS_TIMEOUT, COLLECT_EVERY = 5, 8, 2
STEPS_BETWEEN = (25, 75)  # from the furthest step so far to the next fault
LAST_STEPS = 30


def torchrun(made, names, ranks):
    """With the rendezvous that restarts all hosts, and a store of its own for each attempt, without which it hangs."""
    options = f"--nnodes={len(names)} --nproc-per-node={ranks} --max-restarts=3 --rdzv-backend=c10d --rdzv-id=job"
    lines = []
    for name in names:
        own = f"--rdzv-endpoint={made['a'].address}:29500 --local-addr={made[name].address}"
        own += f" --rdzv-conf=is_host={int(name == 'a')}"
        line = f"GLOO_SOCKET_IFNAME=eth0 TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun {options} {own} {SCRIPT} pytorch"
        lines.append(f"{SSH} {name} {line} &")
    return made["login"].run("sh", "-c", "\n".join([*lines, "wait"]))


def speed(given):
    images = {"pytorch": build("cpu-pytorch"), "horovod": build("cpu")}
    with hosts("abc", images["pytorch"]) as made:
        login, died = made["login"], made.shared / "died"
        login.write(SCRIPT, DIES_ONCE)
        login.hvdctr(f"start-worker {HOSTS} --image {images['pytorch']} --ssh-dir {KEYS} --mount /home/shared")

        def ours(framework, where=HOSTS):
            line = f"launch {where} --image {images[framework]} --mount /home/shared --max-restarts 1"
            return login.hvdctr(f"{line} python {SCRIPT} {framework}")

        def timed(run):
            died.unlink(missing_ok=True)
            done = run()
            found = re.findall(r"started=(\S+) summed=(\S+)", done.stdout)
            if len(found) != 3:
                raise SystemExit(f"not all ranks ran again:\n{done.stdout}{done.stderr}")
            return [max(map(float, each)) - float(died.read_text()) for each in zip(*found, strict=True)]

        contenders = {
            PEER: lambda: timed(lambda: torchrun(made, "abc", 1)),
            "hvdctr, PyTorch": lambda: timed(lambda: ours("pytorch")),
            "hvdctr, Horovod": lambda: timed(lambda: ours("horovod")),
            "torchrun on one host": lambda: timed(lambda: torchrun(made, "a", 3)),
            "hvdctr, PyTorch, on one host": lambda: timed(lambda: ours("pytorch", "-H a:3")),
        }
        figures = {name: list(zip(*each, strict=True)) for name, each in in_turn(contenders, given.runs).items()}
    peer = statistics.median(figures[PEER][0])
    rows = [
        (name, spread(started), f"{statistics.median(started) / peer:.2f}", spread(summed))
        for name, (started, summed) in figures.items()
    ]
    print_table(("From a rank's death", "Seconds until all have started", "Of the peer's", "Until a sum"), rows)


def _plan(given):
    """Each fault's step, kind, and the place among the job's hosts of the one that it hits."""
    chance, step, plan = random.Random(given.seed), 0, []
    kinds = [("a killed rank", "a hang", "a cut host")[at % 3] for at in range(given.faults)]
    chance.shuffle(kinds)
    for kind in kinds:
        step += chance.randint(*STEPS_BETWEEN)
        plan.append((step, kind, chance.randrange(2)))
    return plan, step + LAST_STEPS


def _cause(host, kind, until_restarted):
    if kind == "a cut host":
        until_restarted.enter_context(host.unplugged())
    else:
        pids = [pid for pid, line in host.running("checkpointing.py").items() if line.startswith("python")]
        host.run("kill", "-KILL" if kind == "a killed rank" else "-ALRM", *pids)


def _train(made, line, name, plan):
    """Returns the job's events, each as its time, rank, word and value; and when each fault was caused."""
    login, events, faults, plan = made["login"], [], [], list(plan)
    login.run("rm", "-rf", "job/ckpt")
    login.hvdctr(line.format(name), cwd="job")
    with login.started("hvdctr", "logs", "-f", name) as follower, contextlib.ExitStack() as until_restarted:
        for text in follower.stdout:
            if not (found := re.fullmatch(r"\[(\d)\] ([\d.]+) (started|ready|step|weights) (\w+)\n", text)):
                continue
            events.append((float(found[2]), int(found[1]), found[3], found[4]))
            if found[3] == "ready":
                until_restarted.close()
            if plan and found[3] == "step" and int(found[4]) >= plan[0][0] and len(faults) < _attempts(events):
                _, kind, place = plan.pop(0)
                victim = made[jobs.described(login, name)["hosts"][place]["host"]]
                faults.append((time.time(), kind))
                _cause(victim, kind, until_restarted)
    if (job := jobs.described(login, name))["status"] != "succeeded" or len(job["attempts"]) != len(faults) + 1:
        raise SystemExit(f"{job}\n{login.hvdctr(f'logs {name} --tail 60').stdout}")
    return events, faults, job["attempts"]


def _attempts(events):
    return sum(rank == 0 and word == "ready" for _, rank, word, _ in events)


def _where_the_time_went(events, faults, attempts):
    """Seconds, by kind of fault and by what they were spent on."""
    spent = collections.defaultdict(collections.Counter)
    steps = [(at, int(value)) for at, _, word, value in events if word == "step"]
    for (began, kind), failed, following in zip(faults, attempts, attempts[1:], strict=False):
        started = max(at for at, _, word, value in events if word == "started" and int(value) == following["number"])
        ready = min(at for at, rank, word, _ in events if (rank, word) == (0, "ready") and at > following["started"])
        furthest = max(step for at, step in steps if at < following["started"])
        caught_up = min((at for at, step in steps if at > ready and step == furthest), default=ready)
        spent[kind].update(
            {
                "Faults": 1,
                "Noticing, and ending the ranks": failed["ended"] - began,
                "Starting them again": started - failed["ended"],
                "The framework's start": ready - started,
                "Steps done again": caught_up - ready,
            }
        )
    return spent


def weights(framework, given):
    image = build({"horovod": "cpu", "pytorch": "cpu-pytorch"}[framework])
    plan, steps = _plan(given)
    spares = [f"spare{number}" for number in range(sum(kind == "a cut host" for _, kind, _ in plan))]
    with hosts(["a", "b", *spares], image) as made:
        made["login"].write("job/checkpointing.py", (HERE / "checkpointing.py").read_text())
        line = f"launch --name {{}} --detach --image {image} --runtime bwrap -H a,b --spare {','.join(spares)} --sync"
        line += f" --collect ckpt --collect-every {COLLECT_EVERY} --max-restarts {given.faults}"
        line += f" --host-timeout {HOST_TIMEOUT} --progress-timeout {PROGRESS_TIMEOUT} --start-timeout 120"
        line += f" python checkpointing.py {framework} {steps}"
        calm = _train(made, line, "calm", [])[0]
        events, faults, attempts = _train(made, line, "faulted", plan)
    digests = [{value for _, _, word, value in each if word == "weights"} for each in (calm, events)]
    took = [each[-1][0] - each[0][0] for each in (calm, events)]
    same = digests[0] == digests[1] and len(digests[0]) == 1
    print(f"\n{framework}: {steps} steps in {took[0]:.0f} s undisturbed, and {took[1]:.0f} s with {len(faults)} faults")
    print(f"useful time: {took[0] / took[1]:.0%}; the same weights: {same}")
    spent = _where_the_time_went(events, faults, attempts)
    columns = list(next(iter(spent.values())))
    rows = [
        (kind, str(each["Faults"]), *(f"{each[name] / each['Faults']:.1f}" for name in columns[1:]))
        for kind, each in sorted(spent.items())
    ]
    print_table(("Mean seconds for", *columns), rows)
    if not same:
        raise SystemExit(f"the weights differ: {digests}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["speed", "horovod", "pytorch"])
    for name, default in (("--runs", 7), ("--faults", 20), ("--seed", 1)):
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args()
    if reason := cluster.unavailable():
        raise SystemExit(reason)
    compileall.compile_dir(HERE.parent / "hvdctr", quiet=1)  # as pip does when it installs
    for part in [given.only] if given.only else ["speed", "horovod", "pytorch"]:
        speed(given) if part == "speed" else weights(part, given)


if __name__ == "__main__":
    main()
