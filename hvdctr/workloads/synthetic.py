"""`bench synthetic`: trains an image model on random data.

In step with the others, every rank is as slow as the slowest. So each also trains alone, which shows who that is.
"""

import time
from typing import Callable, List, Optional

from . import frameworks, notes
from .models import MODELS
from .reports.wording import counted


def run(
    model: Optional[str] = None,
    batch_size: int = 32,
    fp16: bool = False,
    xla: bool = False,
    warmup: int = 10,
    steps: int = 10,
    rounds: int = 5,
) -> None:
    framework = frameworks.load()
    rank = framework.Rank(xla)
    model = model or ("resnet50" if rank.on_gpu else "small")
    trainer = framework.Trainer(rank, MODELS[model], batch_size, fp16)
    ranks = counted(rank.size, f"{rank.about['device']} rank")

    def rates(step: Callable[[], None], how: str) -> List[float]:
        frameworks.say(rank, f"training {model} on {ranks}{how}")
        for _ in range(warmup):
            step()
        found = []
        for _ in range(rounds):
            rank.gather()
            started = time.perf_counter()
            for _ in range(steps):
                step()
            found.append(batch_size * steps / (time.perf_counter() - started))
        return found

    in_step = rates(trainer.together, "")
    apart = rates(trainer.alone, ", each alone") if rank.size > 1 else in_step
    settings = {"model": model, "weights": trainer.weights, "batch_size": batch_size, "fp16": fp16, "xla": xla}
    notes.send(about=dict(rank.about, **settings), together=in_step, alone=apart)
    rank.finish()
