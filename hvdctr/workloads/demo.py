"""Trains a small network to tell three interleaved spirals apart. Each rank draws its own share of the points.

Rank 0 prints the loss of each epoch, averaged over the ranks.
"""

import os
from typing import Any, Tuple

EPOCHS = 10
STEPS_PER_EPOCH = 40
BATCH = 128
ARMS = 3


def spirals(random: Any, count: int) -> Tuple[Any, Any]:
    import numpy as np

    arm = random.randint(ARMS, size=count)
    radius = random.uniform(0.1, 1, size=count)
    angle = 2 * np.pi * arm / ARMS + 7 * radius + random.normal(0, 0.2, size=count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).astype("float32"), arm


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import horovod.tensorflow as hvd
    import numpy as np
    import tensorflow as tf

    hvd.init()
    gpus = tf.config.list_physical_devices("GPU")
    if gpus:
        tf.config.set_visible_devices(gpus[hvd.rank() % len(gpus)], "GPU")
    tf.random.set_seed(hvd.rank())
    random = np.random.RandomState(hvd.rank())
    dense = tf.keras.layers.Dense
    model = tf.keras.Sequential([dense(64, "relu", input_shape=(2,)), dense(64, "relu"), dense(ARMS)])
    optimizer = tf.keras.optimizers.Adam(0.002 * hvd.size())
    loss_of = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    hvd.broadcast_variables(model.variables, root_rank=0)

    def train(points: Any, arms: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = loss_of(arms, model(points))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        return loss

    step = tf.function(train)
    for epoch in range(1, EPOCHS + 1):
        loss = hvd.allreduce(tf.reduce_mean([step(*spirals(random, BATCH)) for _ in range(STEPS_PER_EPOCH)]))
        if hvd.rank() == 0:
            print(f"epoch {epoch:2}  loss {float(loss):.4f}  {'#' * round(40 * float(loss))}")

    points, arms = spirals(random, 2000)
    accuracy = np.mean(np.argmax(model(points), axis=1) == arms)
    weights = sum(float(tf.reduce_sum(tf.abs(variable))) for variable in model.variables)
    print(f"rank {hvd.rank()} of {hvd.size()}: accuracy {accuracy:.1%} on new points, sum of weights {weights:.4f}")


if __name__ == "__main__":
    main()
