"""What `--audit` costs a training step, once the audit is over.

    python -m benchmarks.audit [--runs 3] [--only function|keras|graph|pytorch]

A machine's speed wanders by more than that cost. So a job with the audit and one without run at once, and take turns
at blocks of steps. It needs root and bubblewrap.
"""

import argparse
import contextlib
import re
import statistics

from benchmarks.launches import HERE, build, hosts, spread
from benchmarks.measure import print_table
from tests.harness import cluster

STYLES = {
    "function": "A `tf.function` with Horovod",
    "keras": "Keras's `fit` with Horovod",
    "graph": "A TensorFlow 1 session with Horovod",
    "pytorch": "PyTorch's DDP",
}


def blocks(login, image, style, audited_first):
    """The milliseconds of a step in each block: with the audit, and without."""
    login.run("sh", "-c", "rm -f turn?; mkfifo turn0 turn1", cwd="/home/shared")
    with contextlib.ExitStack() as running:
        jobs = []
        for turn in (0, 1) if audited_first else (1, 0):
            line = f"hvdctr launch --image {image} --runtime bwrap -H a,b {'' if jobs else '--audit'} python turns.py"
            jobs.append(running.enter_context(login.started(*line.split(), style, turn, cwd="/home/shared")))
        outputs = [job.communicate() for job in jobs]
    if "the weights stay together" not in outputs[0][1]:
        raise SystemExit(f"the audit did not see the job:\n{outputs[0][1]}")
    return [[float(each) for each in re.findall(r"milliseconds=(\S+)", said)] for said, _ in outputs]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=STYLES)
    parser.add_argument("--runs", type=int, default=3)
    given, rows = parser.parse_args(), []
    if reason := cluster.unavailable():
        raise SystemExit(reason)
    images = {style: build("cpu-pytorch" if style == "pytorch" else "cpu") for style in STYLES}
    with hosts("ab", images["graph"]) as made:
        made["login"].write("/home/shared/turns.py", (HERE / "turns.py").read_text())
        for style in [given.only] if given.only else STYLES:
            runs = [blocks(made["login"], images[style], style, run % 2) for run in range(given.runs)]
            ratios = [statistics.median(a / b for a, b in zip(*each, strict=True)) for each in runs]
            rows.append((STYLES[style], spread([statistics.median(plain) for _, plain in runs]), spread(ratios, 3)))
    print_table(("A step on 2 hosts", "Milliseconds without the audit", "Ratio with it"), rows)


if __name__ == "__main__":
    main()
