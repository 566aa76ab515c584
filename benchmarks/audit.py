"""What `--audit` costs a training step, once the audit is over.

    python -m benchmarks.audit [--only function|keras|graph|pytorch]

Two jobs differ by more than that cost, even side by side. So one job takes turns, step by step, between a step that has
the audit's hooks and the same step without them. It needs root and bubblewrap.
"""

import argparse
import json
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=STYLES)
    given, rows = parser.parse_args(), []
    if reason := cluster.unavailable():
        raise SystemExit(reason)
    styles = [given.only] if given.only else STYLES
    images = {style: build("cpu-pytorch" if style == "pytorch" else "cpu") for style in styles}
    with hosts("ab", next(iter(images.values()))) as made:
        made["login"].write("/home/shared/turns.py", (HERE / "turns.py").read_text())
        for style, image in images.items():
            line = f"launch --image {image} --runtime bwrap -H a,b --audit python turns.py {style}"
            done = made["login"].hvdctr(line, cwd="/home/shared")
            if "the weights stay together" not in done.stderr:
                raise SystemExit(f"the audit did not see the job:\n{done.stderr}")
            rounds = json.loads(done.stdout[4:])
            plain = statistics.median(without for _, without in rounds)
            rows.append((STYLES[style], f"{plain:.2f}", spread([hooked / without for hooked, without in rounds], 3)))
    print_table(("A step on 2 hosts", "Milliseconds without the hooks", "Ratio with them"), rows)


if __name__ == "__main__":
    main()
