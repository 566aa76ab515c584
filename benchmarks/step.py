"""Prints the median time of a training step, in milliseconds. It runs in the image, on every rank."""

import statistics
import time

import horovod.tensorflow as hvd
import tensorflow as tf

hvd.init()
tf.config.threading.set_intra_op_parallelism_threads(1)
model = tf.keras.Sequential([tf.keras.layers.Dense(width, "relu") for width in (512, 512, 10)])
optimizer = tf.keras.optimizers.SGD(0.01)
inputs, wanted = tf.random.normal([64, 512]), tf.random.normal([64, 10])


@tf.function
def step():
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = tf.reduce_mean((model(inputs) - wanted) ** 2)
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return loss


times = []
for number in range(220):
    started = time.perf_counter()
    print(f"step {number} loss {step().numpy():.4f}")
    times.append(time.perf_counter() - started)
if hvd.rank() == 0:
    print(f"milliseconds={1000 * statistics.median(times[20:]):.3f}")
