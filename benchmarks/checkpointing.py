"""A training job that saves and resumes, with Horovod or PyTorch. It runs in the image, on every rank.

    python checkpointing.py horovod|pytorch STEPS

Each step's data follow from its number, so any run ends with the same weights. Each line starts with the time.
"""

import atexit
import hashlib
import os
import pickle
import signal
import sys
import time

SAVE_EVERY, STEP_SECONDS = 10, 0.2
FILE = "ckpt/model.pickle"
framework, steps = sys.argv[1], int(sys.argv[2])


def say(*words):
    print(f"{time.time():.3f}", *words)


say("started", os.environ.get("HVDCTR_ATTEMPT"))


def with_horovod():
    import horovod.tensorflow as hvd
    import tensorflow as tf

    hvd.init()
    weights = tf.Variable(tf.random.stateless_normal([64, 8], [0, 0]))

    def step(number):
        inputs = tf.random.stateless_normal([32, 64], [number, hvd.rank()])
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_mean((tf.tanh(inputs @ weights) - inputs[:, :8]) ** 2)
        weights.assign_sub(0.01 * tape.gradient(loss, [weights])[0])

    return hvd.rank(), step, weights.numpy, weights.assign


def with_pytorch():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    atexit.register(dist.destroy_process_group)
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 8, bias=False)
    model = torch.nn.parallel.DistributedDataParallel(layer)

    def step(number):
        inputs = torch.randn(32, 64, generator=torch.Generator().manual_seed(number * 100 + dist.get_rank()))
        model.zero_grad()
        ((model(inputs).tanh() - inputs[:, :8]) ** 2).mean().backward()
        layer.weight.data -= 0.01 * layer.weight.grad

    return dist.get_rank(), step, layer.weight.tolist, lambda values: layer.weight.data.copy_(torch.tensor(values))


def hang(*_):
    while True:
        time.sleep(3600)


signal.signal(signal.SIGALRM, hang)
rank, step, weights, assign = {"horovod": with_horovod, "pytorch": with_pytorch}[framework]()
first = 0
if os.path.exists(FILE):  # every rank reads it, and only rank 0 writes it
    with open(FILE, "rb") as stream:
        first, saved = pickle.load(stream)
    assign(saved)
say("ready", first)
for number in range(first, steps):
    step(number)
    time.sleep(STEP_SECONDS)  # as if for a GPU
    if rank == 0 and (number + 1) % SAVE_EVERY == 0:
        os.makedirs("ckpt", exist_ok=True)
        with open(f"{FILE}.new", "wb") as stream:
            pickle.dump((number + 1, weights()), stream)
        os.replace(f"{FILE}.new", FILE)
    if rank == 0:
        say("step", number)
values = weights()
say("weights", hashlib.sha256(repr(values if isinstance(values, list) else values.tolist()).encode()).hexdigest())
