"""Trains in blocks of steps, in turn with another job, and prints each block's time: turns.py STYLE 0|1

It runs in the image, on every rank.
"""

import os
import sys
import time

import numpy as np

style, turn = sys.argv[1], int(sys.argv[2])
BLOCKS, STEPS, WIDTHS = 60, 20, (512, 512, 10)
rank = int(os.environ["RANK"])
inputs, wanted = (np.random.RandomState(rank).normal(size=(64, width)).astype("float32") for width in (512, 10))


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

    return step


def with_tensorflow():
    import horovod.tensorflow as hvd
    import horovod.tensorflow.keras as hvd_keras
    import tensorflow as tf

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
        return lambda: session.run(operation)
    optimizer = tf.keras.optimizers.SGD(0.01)
    if style == "keras":  # what `fit` calls at each step
        model.compile(hvd_keras.DistributedOptimizer(optimizer), "mse")
        function, batches = model.make_train_function(), iter(tf.data.Dataset.from_tensors((inputs, wanted)).repeat())
        return lambda: function(batches)

    @tf.function
    def step():
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_mean((model(tf.constant(inputs)) - wanted) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    return step


step = with_pytorch() if style == "pytorch" else with_tensorflow()
for _ in range(50):
    step()
mine, theirs = (os.open(f"turn{each}", os.O_RDWR) for each in (turn, 1 - turn))
for block in range(BLOCKS):
    if rank == 0 and (block or turn):
        os.read(mine, 1)
    step()  # in which the other rank has waited
    started = time.perf_counter()
    for _ in range(STEPS):
        step()
    if rank == 0:
        print(f"milliseconds={1000 * (time.perf_counter() - started) / STEPS:.4f}")
        os.write(theirs, b".")
