"""As training.py, under MultiWorkerMirroredStrategy and with Keras 2 or 3: training_distribute.py fit|loop [WORD...]"""

import hashlib
import os
import sys

import keras
import numpy as np
import tensorflow as tf

style, *words = sys.argv[1:]
rank = int(os.environ["RANK"])
if "no-init" in words:
    del os.environ["TF_CONFIG"]
strategy = tf.distribute.MultiWorkerMirroredStrategy()
keras.utils.set_random_seed(rank)
points = np.random.RandomState(0).normal(size=(32 * 12, 8)).astype("float32")
data = tf.data.Dataset.from_tensor_slices((points, points))
with strategy.scope():
    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(16, "relu", kernel_regularizer="l2")])
    model.add(keras.layers.Dense(8))
    optimizer = keras.optimizers.SGD(0.01)
    model.compile(optimizer, "mse")
if "no-broadcast" in words:
    model.set_weights([each + rank for each in model.get_weights()])
if "drift" in words:
    optimizer.learning_rate.assign(0.01 * (rank + 1))


def of_one_worker(context):
    return (
        (data if "unsharded" in words else data.shard(context.num_input_pipelines, context.input_pipeline_id))
        .batch(16)
        .repeat()
    )


def step(inputs, wanted):
    with tf.GradientTape() as tape:
        losses = tf.reduce_mean((model(inputs, training=True) - wanted) ** 2, 1)
        loss = tf.reduce_mean(losses) if "summed" in words else tf.nn.compute_average_loss(losses, global_batch_size=32)
        loss += tf.nn.scale_regularization_loss(tf.add_n(model.losses))
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True))


if style == "fit":
    model.fit(
        strategy.distribute_datasets_from_function(of_one_worker) if words else data.batch(32), steps_per_epoch=12
    )
else:
    run = tf.function(lambda batch: strategy.run(step, batch))
    batches = iter(strategy.distribute_datasets_from_function(of_one_worker))
    for _ in range(12):
        run(next(batches))
if "one-checkpoint" in words:
    model.save_weights("last.weights.h5")
print("\nweights", hashlib.sha256(b"".join(each.tobytes() for each in model.get_weights())).hexdigest())
