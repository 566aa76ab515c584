"""Prints a step's milliseconds with the audit's hooks and twice without, for each of some rounds: turns.py STYLE

It runs in the image, on every rank, under --audit.
"""

import json
import os
import random
import statistics
import sys
import time

import numpy as np

style, rank = sys.argv[1], int(os.environ["RANK"])
ROUNDS, STEPS, WIDTHS = 5, 300, (512, 512, 10)
inputs, wanted = (np.random.RandomState(rank).normal(size=(64, width)).astype("float32") for width in (512, 10))


def each_way(step, owner, name):
    """The step with the audit's wrapper around this method, and twice with the method itself."""

    def using(method):
        return lambda: (setattr(owner, name, method), step())

    wrapper = vars(owner)[name]
    return using(wrapper), using(wrapper.__wrapped__), using(wrapper.__wrapped__)


def with_pytorch():
    import torch

    torch.distributed.init_process_group("gloo")
    torch.set_num_threads(1)
    layers = [each for width in WIDTHS for each in (torch.nn.Linear(512, width), torch.nn.ReLU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(torch.from_numpy(inputs)), torch.from_numpy(wanted)).backward()
        optimizer.step()

    return each_way(step, torch.optim.SGD, "step")


def with_tensorflow():
    import horovod.tensorflow as hvd
    import horovod.tensorflow.keras as hvd_keras
    import tensorflow as tf
    from hvdctr_workloads.audit.tf_functions import Functions

    hvd.init()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    if style == "graph":
        tf.compat.v1.disable_v2_behavior()
    tf.keras.utils.set_random_seed(0)
    model = tf.keras.Sequential([tf.keras.Input([512]), *(tf.keras.layers.Dense(width, "relu") for width in WIDTHS)])
    if style == "graph":
        optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(0.01))
        operation = optimizer.minimize(tf.reduce_mean((model(tf.constant(inputs)) - wanted) ** 2))
        session = tf.compat.v1.train.MonitoredTrainingSession()
        return each_way(lambda: session.run(operation), tf.compat.v1.Session.__base__, "run")
    optimizer = tf.keras.optimizers.SGD(0.01)
    batches = iter(tf.data.Dataset.from_tensors((inputs, wanted)).repeat())
    if style == "keras":
        model.compile(hvd_keras.DistributedOptimizer(optimizer), "mse")

    def step(batches):
        points, targets = next(batches)
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_mean((model(points) - targets) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    def traced():
        function = model.make_train_function(force=True) if style == "keras" else tf.function(step)  # as `fit` does
        for _ in range(10):
            function(batches)
        return lambda: function(batches)

    hooked = traced()
    Functions._is_tapping = lambda _: False
    return hooked, traced(), traced()


steps, order, rounds = with_pytorch() if style == "pytorch" else with_tensorflow(), random.Random(0), []
for _ in range(20):
    steps[0]()
for _ in range(ROUNDS):
    times = [], [], []
    for which in (each for _ in range(STEPS) for each in order.sample(range(3), 3)):
        started = time.perf_counter()
        steps[which]()
        times[which].append(1000 * (time.perf_counter() - started))
    rounds.append([statistics.mean(sorted(each)[: STEPS * 9 // 10]) for each in times])  # less the slowest tenth
if rank == 0:
    print(json.dumps(rounds))
if style == "pytorch":
    sys.modules["torch"].distributed.barrier()  # as in step_pytorch.py
