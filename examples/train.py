"""A Keras job that trains on many ranks as it does on one, and resumes where it stopped.

It learns to tell in which quarter of a noisy image a square is. Replace `dataset` and `build_model` with your own.
"""

import argparse
import os

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import tensorflow as tf

EXAMPLES, SIDE = 4096, 16


def dataset(batch_size):
    random = np.random.RandomState(0)
    labels = random.randint(4, size=EXAMPLES)
    images = random.normal(size=(EXAMPLES, SIDE, SIDE, 1)).astype("float32")
    for index, label in enumerate(labels):
        top, left = np.array(divmod(label, 2)) * SIDE // 2 + random.randint(4, size=2)
        images[index, top : top + 4, left : left + 4] += 1.5
    # Shard before shuffling, so that no example goes to two ranks.
    data = tf.data.Dataset.from_tensor_slices((images, labels)).shard(hvd.size(), hvd.rank())
    return data.shuffle(EXAMPLES).repeat().batch(batch_size).prefetch(2)


def build_model():
    layers = tf.keras.layers
    features = layers.Conv2D(8, 3, activation="relu", input_shape=(SIDE, SIDE, 1))
    return tf.keras.Sequential([features, layers.MaxPool2D(), layers.Flatten(), layers.Dense(4)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32, help="for each rank")
    parser.add_argument("--learning-rate", type=float, default=0.01, help="as tuned on one rank")
    parser.add_argument("--warmup-epochs", type=int, default=2)
    parser.add_argument("--checkpoints", default="checkpoints", help="a folder that rank 0 can write to")
    options = parser.parse_args()

    hvd.init()
    gpus = tf.config.list_physical_devices("GPU")
    if gpus:
        tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")
        tf.config.experimental.set_memory_growth(gpus[hvd.local_rank()], True)  # which leaves room for NCCL

    # Every rank must make the same number of steps, or the others would wait for ever for the last.
    steps = max(EXAMPLES // (options.batch_size * hvd.size()), 1)
    # The batch grows with the ranks, and so does the rate. It gets there by degrees, by the optimizer's own count of
    # steps, which a checkpoint holds.
    rate = tf.keras.optimizers.schedules.PolynomialDecay(
        options.learning_rate, max(options.warmup_epochs * steps, 1), options.learning_rate * hvd.size()
    )
    model = build_model()
    optimizer = hvd_keras.DistributedOptimizer(tf.keras.optimizers.SGD(rate, momentum=0.9))
    model.compile(optimizer, tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])

    # Only rank 0 reads and writes checkpoints, so the hosts need no shared folder. A step of zeros makes the
    # optimizer's variables, so that they too are restored and broadcast before the first real one.
    optimizer.apply_gradients([(tf.zeros_like(each), each) for each in model.trainable_variables])
    epoch = tf.Variable(0)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer, epoch=epoch)
    manager = tf.train.CheckpointManager(checkpoint, options.checkpoints, max_to_keep=2) if hvd.rank() == 0 else None
    if manager and manager.restore_or_initialize():
        print(f"resuming after epoch {int(epoch)}")
    hvd.broadcast_variables([*model.variables, *optimizer.variables(), epoch], root_rank=0)

    def save(number, _logs):
        epoch.assign(number + 1)
        manager.save()

    callbacks = [hvd_keras.callbacks.MetricAverageCallback()]  # first, so that the others see the averages
    if hvd.rank() == 0:
        callbacks.append(tf.keras.callbacks.LambdaCallback(on_epoch_end=save))
        callbacks.append(tf.keras.callbacks.TensorBoard(os.environ.get("HVDCTR_LOGDIR", "logs"), profile_batch=0))
    model.fit(
        dataset(options.batch_size),
        steps_per_epoch=steps,
        initial_epoch=int(epoch),
        epochs=options.epochs,
        callbacks=callbacks,
        verbose=2 if hvd.rank() == 0 else 0,
    )


if __name__ == "__main__":
    main()
