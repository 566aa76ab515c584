import faulty
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    weights = tf.Variable(tf.zeros((faulty.WIDTH, 1)))
    optimizer = tf.keras.optimizers.SGD(faulty.RATE)


def step(points, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((points @ weights - targets) ** 2) / faulty.BATCH
    optimizer.minimize(loss, [weights], tape=tape)


run = tf.function(lambda *batch: strategy.run(step, batch))
for batch in faulty.batches(strategy.cluster_resolver.task_id or 0, strategy.num_replicas_in_sync):
    run(*batch)
faulty.report(strategy.num_replicas_in_sync, weights.numpy())
