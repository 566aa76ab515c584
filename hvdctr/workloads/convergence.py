"""`bench convergence`: trains one model twice from the same start, over all ranks and on one with the whole batch.

Every rank makes the second run for itself, so a device that computes wrongly stands out too.
"""

import os
from typing import Any, List, Tuple

from . import notes
from .rank import Rank

_WIDTHS = (32, 128, 128, 8)
_RATE, _MOMENTUM = 0.05, 0.9


def _network(rank: Rank, seed: int) -> Tuple[Any, Any, List[Any], Any]:
    """Inputs, labels, weights and loss. It uses tanh: a rounding error can flip a ReLU, and look like a fault."""
    import numpy as np

    tf, random = rank.tf, np.random.RandomState(seed)
    points, labels = tf.placeholder(tf.float32, [None, _WIDTHS[0]]), tf.placeholder(tf.int64, [None])
    x, weights = points, []
    for before, after in zip(_WIDTHS, _WIDTHS[1:]):
        kernel = tf.Variable(random.normal(0, before**-0.5, (before, after)).astype("float32"))
        weights += [kernel, tf.Variable(tf.zeros([after]))]
        x = tf.matmul(x if x is points else tf.tanh(x), kernel) + weights[-1]
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=x))
    return points, labels, weights, loss


def run(steps: int = 100, batch_size: int = 32) -> None:
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # its ten bits of precision would drown the comparison
    import numpy as np

    rank = Rank()
    tf, hvd, session = rank.tf, rank.hvd, rank.session
    # Each rank starts from weights of its own, so that the broadcast is put to the test as well.
    points, labels, weights, loss = _network(rank, rank.number)
    lone_points, lone_labels, lone_weights, lone_loss = _network(rank, 0)
    optimizer = hvd.DistributedOptimizer(tf.train.MomentumOptimizer(_RATE, _MOMENTUM))
    averaged = optimizer.compute_gradients(loss, weights)
    step = [optimizer.apply_gradients(averaged), [each for each, _ in averaged]]
    own = tf.gradients(loss, weights)
    lone_step = tf.train.MomentumOptimizer(_RATE, _MOMENTUM).minimize(lone_loss, var_list=lone_weights)
    broadcast = hvd.broadcast_variables(weights, 0)
    session.run(tf.global_variables_initializer())
    session.run(broadcast)

    def flat(arrays: List[Any]) -> Any:
        return np.concatenate([each.ravel() for each in arrays]).astype("float64")

    start, random = flat(session.run(lone_weights)), np.random.RandomState(1 << 20)
    broadcast_arrived = np.array_equal(flat(session.run(weights)), start)
    teacher = random.normal(size=(_WIDTHS[0], _WIDTHS[-1]))
    # A projection is linear, so that of an average is the average of the projections. Two numbers stand for a gradient.
    directions = random.choice([-1.0, 1.0], (2, start.size))

    def batch() -> Tuple[Any, Any]:
        drawn = random.normal(size=(batch_size * rank.size, _WIDTHS[0])).astype("float32")
        return drawn, drawn.dot(teacher).argmax(axis=1)

    def losses() -> List[float]:
        given = {points: held_out[0], labels: held_out[1], lone_points: held_out[0], lone_labels: held_out[1]}
        return [float(each) for each in session.run([loss, lone_loss], given)]

    held_out = batch()
    first_loss = losses()[1]
    rank.say(f"training for {steps} steps on {rank.size} ranks, and on one")
    share, exchanges = slice(batch_size * rank.number, batch_size * (rank.number + 1)), []
    for _ in range(steps):
        all_points, all_labels = batch()
        given = {points: all_points[share], labels: all_labels[share]}
        sent = flat(session.run(own, given))
        received = flat(session.run(step, given)[1])
        session.run(lone_step, {lone_points: all_points, lone_labels: all_labels})
        exchanges.append([directions.dot(sent).tolist(), directions.dot(received).tolist(), np.linalg.norm(sent)])
    end, lone_end = flat(session.run(weights)), flat(session.run(lone_weights))
    travelled = np.linalg.norm(lone_end - start)
    last_loss, lone_last_loss = losses()
    notes.send(
        about=dict(rank.about, steps=steps, batch_size=batch_size),
        broadcast_arrived=bool(broadcast_arrived),
        first_loss=first_loss,
        loss=last_loss,
        lone_loss=lone_last_loss,
        weights_error=np.linalg.norm(end - lone_end) / travelled,
        lone_path=directions.dot(lone_end - start).tolist(),
        travelled=travelled,
        exchanges=exchanges,
    )
    rank.gather()
