"""As training.py, in a TensorFlow 1 graph: training_graph.py session|estimator [WORD...]"""

import hashlib
import sys

import horovod.tensorflow as hvd
import numpy as np
import tensorflow.compat.v1 as tf

style, *words = sys.argv[1:]
if style == "session":
    tf.disable_v2_behavior()
hvd.init()
points = np.random.RandomState(0).normal(size=(16 * 12 * hvd.size(), 8)).astype("float32")
points = points if "unsharded" in words else points[hvd.rank() :: hvd.size()]
hooks = [] if "no-broadcast" in words else [hvd.BroadcastGlobalVariablesHook(0)]
folder = "checkpoints" if "one-checkpoint" in words else f"checkpoints-{hvd.rank()}"


def trained(batch):
    hidden = tf.nn.dropout(tf.nn.relu(batch @ tf.get_variable("first", [8, 16])), rate=0.3)
    loss = tf.reduce_mean((hidden @ tf.get_variable("second", [16, 8]) - batch) ** 2)
    optimizer = tf.train.MomentumOptimizer(0.01, 0.9)
    if "drift" not in words:
        optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum if "summed" in words else hvd.Average)
    step = optimizer.minimize(loss, tf.train.get_or_create_global_step())
    tf.add_to_collection("late", tf.random.normal([4]))  # whose seed would change with any operation of the audit's
    return tf.estimator.EstimatorSpec("train", loss=loss, train_op=step)


class Digest(tf.train.SessionRunHook):
    def end(self, session):
        values = session.run(tf.trainable_variables() + tf.get_collection("late"))
        print("weights", hashlib.sha256(b"".join(each.tobytes() for each in values)).hexdigest())


if style == "session":
    tf.set_random_seed(hvd.rank())
    fed = tf.placeholder(tf.float32, [None, 8])
    step = trained(fed).train_op
    with tf.train.MonitoredTrainingSession(hooks=[*hooks, Digest()]) as session:
        for at in range(12):
            session.run(step, {fed: points[16 * at : 16 * at + 16]})
else:
    config = tf.estimator.RunConfig(folder, tf_random_seed=hvd.rank())
    estimator = tf.estimator.Estimator(lambda features, labels: trained(features[0]), config=config)

    def with_a_sparse_feature():
        return tf.data.Dataset.from_tensor_slices(points).batch(16).map(lambda x: ((x, tf.sparse.from_dense(x)), 0))

    estimator.train(with_a_sparse_feature, [*hooks, Digest()], steps=12)
