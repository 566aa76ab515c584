"""`bench synthetic`: trains an image model on random data.

In step with the others, every rank is as slow as the slowest. So each also trains alone, which shows who that is.
"""

import time
from typing import Any, List, Optional

from . import notes
from .models import MODELS, Layers
from .rank import Rank
from .reports.wording import counted

_LOSS_SCALE = 128  # keeps small gradients within float16's range


def run(
    model: Optional[str] = None,
    batch_size: int = 32,
    fp16: bool = False,
    xla: bool = False,
    warmup: int = 10,
    steps: int = 10,
    rounds: int = 5,
) -> None:
    rank = Rank(xla)
    tf, hvd = rank.tf, rank.hvd
    model = model or ("resnet50" if rank.on_gpu else "small")
    features, side, classes = MODELS[model]
    # In variables, so that they stay on the device, and no part of the model can be folded into a constant.
    images = tf.Variable(tf.cast(tf.random.normal([batch_size, side, side, 3]), tf.float16 if fp16 else tf.float32))
    labels = tf.Variable(tf.random.uniform([batch_size], 0, classes, tf.int64))
    layers = Layers(tf)
    scores = layers.classify(features(layers, tf.identity(images)), classes)
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=scores))
    scale = _LOSS_SCALE if fp16 else 1
    own = tf.gradients(loss * scale, layers.weights)
    compression = hvd.Compression.fp16 if fp16 else hvd.Compression.none
    averaged = [hvd.allreduce(each, compression=compression) for each in own] if rank.size > 1 else own
    optimizer = tf.train.MomentumOptimizer(0.001 / scale, 0.9)
    alone, together = (optimizer.apply_gradients(zip(each, layers.weights)) for each in (own, averaged))
    broadcast = hvd.broadcast_variables(layers.weights, 0)
    rank.session.run(tf.global_variables_initializer())
    rank.session.run(broadcast)
    ranks = counted(rank.size, f"{rank.about['device']} rank")

    def rates(step: Any, how: str) -> List[float]:
        rank.say(f"training {model} on {ranks}{how}")
        for _ in range(warmup):
            rank.session.run(step)
        found = []
        for _ in range(rounds):
            rank.gather()
            started = time.perf_counter()
            for _ in range(steps):
                rank.session.run(step)
            found.append(batch_size * steps / (time.perf_counter() - started))
        return found

    in_step = rates(together, "")
    apart = rates(alone, ", each alone") if rank.size > 1 else in_step
    weights = sum(each.shape.num_elements() for each in layers.weights)
    settings = {"model": model, "weights": weights, "batch_size": batch_size, "fp16": fp16, "xla": xla}
    notes.send(about=dict(rank.about, **settings), together=in_step, alone=apart)
    rank.gather()
