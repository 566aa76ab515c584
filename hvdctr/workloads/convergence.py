"""`bench convergence`: trains one model twice from the same start, over all ranks and on one with the whole batch.

Every rank makes the second run for itself, so a device that computes wrongly stands out too.
"""

import os
from typing import Any, List, Tuple

from . import frameworks, notes
from .frameworks import WIDTHS


def run(steps: int = 100, batch_size: int = 32) -> None:
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # its ten bits of precision would drown the comparison
    import numpy as np

    framework = frameworks.load()
    rank = framework.Rank()
    twins = framework.Twins(rank)

    def flat(arrays: List[Any]) -> Any:
        return np.concatenate([each.ravel() for each in arrays]).astype("float64")

    (broadcast, start), random = map(flat, twins.weights()), np.random.RandomState(1 << 20)
    teacher = random.normal(size=(WIDTHS[0], WIDTHS[-1]))
    # A projection is linear, so that of an average is the average of the projections. Two numbers stand for a gradient.
    directions = random.choice([-1.0, 1.0], (2, start.size))

    def batch() -> Tuple[Any, Any]:
        drawn = random.normal(size=(batch_size * rank.size, WIDTHS[0])).astype("float32")
        return drawn, drawn.dot(teacher).argmax(axis=1)

    held_out = batch()
    first_loss = twins.losses(held_out)[1]
    frameworks.say(rank, f"training for {steps} steps on {rank.size} ranks, and on one")
    share, exchanges = slice(batch_size * rank.number, batch_size * (rank.number + 1)), []
    for _ in range(steps):
        whole = batch()
        sent, received = map(flat, twins.step([each[share] for each in whole], whole))
        exchanges.append([directions.dot(sent).tolist(), directions.dot(received).tolist(), np.linalg.norm(sent)])
    end, lone_end = map(flat, twins.weights())
    travelled = np.linalg.norm(lone_end - start)
    last_loss, lone_last_loss = twins.losses(held_out)
    notes.send(
        about=dict(rank.about, steps=steps, batch_size=batch_size),
        broadcast_arrived=bool(np.array_equal(broadcast, start)),
        first_loss=first_loss,
        loss=last_loss,
        lone_loss=lone_last_loss,
        weights_error=np.linalg.norm(end - lone_end) / travelled,
        lone_path=directions.dot(lone_end - start).tolist(),
        travelled=travelled,
        exchanges=exchanges,
    )
    rank.finish()
