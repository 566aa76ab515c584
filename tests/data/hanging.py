"""A training loop in which one rank hangs, or is only slow.

    hanging.py horovod|pytorch KIND RANK STEP [SECONDS]

A line at which a hang is to be found ends in a comment with its kind. A rank that skips a collective
waits in the next. A slow job spends SECONDS on being so.
"""

import hashlib
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time

FRAMEWORK, KIND = sys.argv[1:3]
CULPRIT, WHEN, SECONDS = (int(each) for each in [*sys.argv[3:], 0][:3])
STEPS = 12


def hang():
    if KIND == "lock":
        lock = threading.Lock()
        lock.acquire()
        lock.acquire()  # lock
    elif KIND == "read":
        os.read(os.pipe()[0], 1)  # read
    elif KIND == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)  # stop


def be_slow():
    """Without a word of output."""
    until = time.monotonic() + SECONDS
    if KIND == "native":  # one call, which computes
        started = time.monotonic()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 200_000)
        hashlib.pbkdf2_hmac("sha256", b"", b"", int(200_000 * SECONDS / (time.monotonic() - started)))
    elif KIND == "checkpoint":
        with tempfile.TemporaryFile() as stream:
            while time.monotonic() < until:
                stream.write(bytes(1 << 20))
                time.sleep(0.5)
    elif KIND == "evaluation":
        for _ in range(SECONDS):
            time.sleep(1)


def sample(rank, step):
    """Runs in a child process."""
    if KIND == "loader" and (rank, step) == (CULPRIT, WHEN):
        threading.Event().wait()  # loader
    if KIND == "data" and rank == CULPRIT:
        time.sleep(SECONDS / STEPS)
    return [float(step)] * 4


def horovod():
    ahead = multiprocessing.get_context("fork").Pool(1)
    # By name, or the checks would take the PyTorch job for one of Horovod's.
    tf, hvd = map(importlib.import_module, ("tensorflow", "horovod.tensorflow"))
    hvd.init()
    rank, weights = hvd.rank(), tf.Variable([0.0] * 4)

    def train(batch):
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_sum(weights * batch)
        weights.assign_sub(0.01 * tape.gradient(loss, [weights])[0])  # skip

    batches = (ahead.apply(sample, (rank, step)) for step in range(STEPS))
    return rank, batches, train, lambda step: hvd.allreduce(tf.ones(1), name=f"loss{step}")


def pytorch():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, metrics = dist.get_rank(), dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return STEPS

        def __getitem__(self, step):
            return torch.tensor(sample(rank, step))

    def train(batch):
        model(batch).sum().backward()  # skip

    def log(_):
        dist.all_reduce(torch.ones(1), group=metrics)

    return rank, torch.utils.data.DataLoader(Data(), num_workers=1), train, log


def main():
    rank, batches, train, log = {"horovod": horovod, "pytorch": pytorch}[FRAMEWORK]()
    for step, batch in enumerate(batches):
        is_odd = (rank, step) == (CULPRIT, WHEN)
        if is_odd:
            print(f"from {time.time():.1f}")
            hang()
            be_slow()
        if KIND == "steps":
            time.sleep(SECONDS / STEPS)
        train(batch)
        if not (is_odd and KIND == "skip"):
            log(step)
    print("done")
    time.sleep(0.1)  # for Gloo's threads, which abort a Python that exits under them


main()
