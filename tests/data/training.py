"""A Horovod script that is right, but for the faults that are named: training.py keras|tape|eager [WORD...]

Other words vary it. Each rank ends by printing a digest of its weights.
"""

import hashlib
import os
import sys

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import tensorflow as tf

style, *words = sys.argv[1:]
alone = "no-init" in words
if not alone:
    hvd.init()
rank, size = (int(os.environ["OMPI_COMM_WORLD_RANK"]), 1) if alone else (hvd.rank(), hvd.size())
tf.random.set_seed(rank)
if hasattr(tf.keras.utils, "set_random_seed"):
    tf.keras.utils.set_random_seed(rank)
if "mixed" in words:
    tf.keras.mixed_precision.set_global_policy("mixed_float16")

if "helper" in words and rank == 0:  # which uses up the audit before this rank traces its real step
    helper, its_optimizer = tf.Variable(1.0), tf.keras.optimizers.SGD()
    for _ in range(9):
        its_optimizer.apply_gradients([(tf.constant(1.0), helper)])

random = np.random.RandomState(0)
points = random.normal(size=(16 * 12 * size, 8, 8, 1)).astype("float32")
data = tf.data.Dataset.from_tensor_slices((points, (points.sum(axis=(1, 2, 3)) > 0).astype("int64")))
data = (data if "unsharded" in words or alone else data.shard(size, rank)).batch(16).take(12)
layers = tf.keras.layers
front = [layers.Conv2D(4, 3, activation="relu", input_shape=(8, 8, 1)), layers.Flatten()]
if "embedding" in words:
    front += [layers.Lambda(lambda x: tf.cast(x * 9, tf.int32) % 50), layers.Embedding(50, 30), layers.Flatten()]
    front = [layers.Flatten(input_shape=(8, 8, 1)), *front[2:]]
if "dropout" in words:
    front += [layers.BatchNormalization(), layers.Dropout(0.3)]
model = tf.keras.Sequential([*front, layers.Dense(16, "relu"), layers.Dense(2, dtype="float32")])
loss_of = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizers = getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers) if "legacy" in words else tf.keras.optimizers
rate = tf.keras.optimizers.schedules.ExponentialDecay(0.01, 1, 0.5) if "schedule" in words else 0.01
optimizer = optimizers.Adam(rate) if "adam" in words else optimizers.SGD(rate, 0.9)
how = {"op": hvd.Sum if "summed" in words else hvd.Average}
if "densified" in words:
    how["sparse_as_dense"] = True
if "compressed" in words:
    how["compression"] = hvd.Compression.fp16
averages, broadcasts = (not alone and word not in words for word in ("drift", "no-broadcast"))


def step(points, labels):
    with tf.GradientTape() as tape:
        loss = loss_of(labels, model(points, training=True))
    gradients = (hvd.DistributedGradientTape(tape, **how) if averages else tape).gradient(loss, model.trainable_weights)
    optimizer.apply_gradients(zip(gradients, model.trainable_weights))  # noqa: B905


if style == "keras":
    if "accumulated" in words:
        how.update(backward_passes_per_step=2, average_aggregated_gradients=True)
    optimizer = hvd_keras.DistributedOptimizer(optimizer, **how) if averages else optimizer
    xla = {"jit_compile": True} if "xla" in words else {}  # which TensorFlow 2.5 does not know
    model.compile(optimizer, loss_of, steps_per_execution=12 if "long-calls" in words else 1, **xla)
    callbacks = [hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0)] if broadcasts else []
    model.fit(data, epochs=2, callbacks=callbacks, verbose=0)
else:
    step = step if style == "eager" else tf.function(step, jit_compile="xla" in words)
    for number, batch in enumerate(data):
        step(*batch)
        if number == 0 and broadcasts:
            hvd.broadcast_variables(model.variables + list(optimizer.variables()), 0)
print("weights", hashlib.sha256(b"".join(each.tobytes() for each in model.get_weights())).hexdigest())
