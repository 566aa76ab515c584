"""What the training scripts beside this share: their data, and a fault.

argv[1] names the fault, and argv[2] the rank that has it.
"""

import os
import signal
import sys

import numpy as np

STEPS, BATCH, WIDTH, RATE = 20, 48, 8, 0.1


def batches(rank, size):
    """This rank's share of each step's points and targets."""
    random = np.random.RandomState(1)
    teacher = random.normal(size=(WIDTH, 1)).astype("float32")
    for step in range(STEPS):
        if step == 3 and sys.argv[2:] == [str(rank)]:
            go_wrong(sys.argv[1])
        points = np.split(random.normal(size=(BATCH, WIDTH)).astype("float32"), size)[rank]
        yield points, points @ teacher


def go_wrong(fault):
    if fault == "raise":
        raise ValueError("batch 3 is empty")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "leave":
        sys.exit(0)
    if fault == "exit":
        sys.exit(7)


def expected():
    """The sum of the weights after one process has taken the same steps."""
    weights = np.zeros((WIDTH, 1))
    for points, targets in batches(0, 1):
        weights -= RATE * 2 * points.T @ (points @ weights - targets) / BATCH
    return weights.sum()


def report(size, weights):
    print(f"size={size} right={abs(float(weights.sum()) - expected()) < 1e-4}")
