"""Trains on all ranks, writes a scalar for TensorBoard, and then lasts for the seconds that are given."""

import os
import sys
import time

import horovod.tensorflow as hvd
import tensorflow as tf

hvd.init()
weight = tf.Variable(0.0)
for _ in range(10):
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = (weight - hvd.rank()) ** 2
    weight.assign_sub(0.5 * tape.gradient(loss, [weight])[0])
if hvd.rank() == 0:
    with tf.summary.create_file_writer(os.environ["HVDCTR_LOGDIR"]).as_default():
        tf.summary.scalar("weight", weight, step=1)
        tf.summary.flush()
print(f"weight={weight.numpy():.1f} gpus={os.environ.get('CUDA_VISIBLE_DEVICES')} local={hvd.local_rank()}")
time.sleep(float(sys.argv[1]))
