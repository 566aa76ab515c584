"""What `--audit` costs a training step, once the audit is over.

    python -m benchmarks.audit [--only function|keras|graph|pytorch]

Two jobs differ by more than that cost, even side by side. So one job takes turns, step by step, between a step that has
the audit's hooks and two without them, of which the second shows the noise. A job of one rank, which waits for no
other, shows what the hooks themselves take. It needs root and bubblewrap.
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


def rounds(login, image, style, names, reported):
    """`reported`: words of the audit's that show that it saw the job."""
    line = f"launch --image {image} --runtime bwrap -H {names} --audit python turns.py {style}"
    done = login.hvdctr(line, cwd="/home/shared")
    if reported not in done.stderr:
        raise SystemExit(f"the audit did not see the job:\n{done.stderr}")
    return json.loads(done.stdout[4:])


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
            both = rounds(made["login"], image, style, "a,b", "the weights stay together")
            alone = rounds(made["login"], image, style, "a", "learning rate 0.01")
            plain = statistics.median(without for _, without, _ in both)
            ratios = [spread([each[which] / each[1] for each in both], 3) for which in (0, 2)]
            added = spread([1000 * (hooked - without) for hooked, without, _ in alone], 0)
            rows.append((STYLES[style], f"{plain:.2f}", *ratios, added))
    titles = (
        "Milliseconds without the hooks",
        "Ratio with them",
        "Ratio without them, again",
        "Microseconds more, alone",
    )
    print_table(("A step on 2 hosts", *titles), rows)


if __name__ == "__main__":
    main()
