"""`hvdctr demo`: the whole job on one machine."""

import io
import re
import sys
from dataclasses import replace
from importlib import resources
from typing import Any

from hvdctr import runtimes
from hvdctr.cluster.fleet import Fleet
from hvdctr.cluster.hosts import LOCAL
from hvdctr.cluster.keys import Keys
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.transport.ssh import Ssh
from hvdctr.cluster.workers.options import WorkerOptions, environment_for
from hvdctr.cluster.workers.starter import Starter
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images.resolve import resolve
from hvdctr.launch import planning
from hvdctr.launch.execute import attempt
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.workers import survey_started
from hvdctr.remote.host.machine import choose_runtime

RANKS = 2


class _Tee(io.BytesIO):
    def write(self, data: Any) -> int:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return super().write(data)


def demo(image_name: str, runtime: str) -> str:
    """Train, check the result, and return a sentence about it."""
    Ssh().command(LOCAL, ConnectOptions())  # refuse now, and not after the build, if there is no ssh
    runtime, _ = choose_runtime(runtimes.probes(runtime))
    image = resolve(image_name) if runtimes.starts_image(runtime) else None
    program = resources.files("hvdctr.workloads").joinpath("demo.py").read_text("utf-8")
    keys, output = Keys.generate(), _Tee()
    with Fleet(ConnectOptions()) as fleet:
        report.note(f"starting {RANKS} workers with {runtime}")
        # Two ranks cannot share a GPU under NCCL, and the model is too small to want one.
        options = WorkerOptions(runtime, gpu_count=0, for_one_job=True, environment=environment_for(runtime))
        starter = Starter(fleet, image, keys, options, tied=True)
        started = starter.start_all([replace(LOCAL, slots=1)] * RANKS, port=0)
        report.note(f"training on the workers at ports {' and '.join(str(each.worker.port) for each in started)}")
        streams = {"stdout": output, "stderr": sys.stderr.buffer}
        job = JobSpec(("python3", "-c", program))
        workers = survey_started(job, started)
        if error := attempt(planning.for_workers(job, workers), workers, keys.identity, streams).error:
            raise error
    losses = _checked_losses(output.getvalue().decode(errors="replace"))
    return (
        f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f} on {RANKS} ranks "
        f"under {runtime}, and both ended with the same weights. The workers have been removed."
    )


def _checked_losses(output: str) -> tuple[float, ...]:
    fix = "see the ranks' output above; the demo needs an image with TensorFlow 2 and Horovod"
    losses = tuple(float(loss) for loss in re.findall(r"epoch +\d+ +loss (\S+)", output))
    if not losses or not losses[-1] < losses[0]:
        raise HvdctrError("the loss did not fall", fix)
    weights = re.findall(r"sum of weights (\S+)", output)
    if len(weights) != RANKS or len(set(weights)) != 1:
        raise HvdctrError("the ranks ended with different weights", fix)
    return losses
