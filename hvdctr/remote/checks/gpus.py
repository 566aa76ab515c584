"""Whether the containers' GPUs suit a job. One without any, on any host, is a job for CPUs."""

import collections
from typing import Dict, Iterator, Sequence

from ...workloads.reports.wording import counted
from . import driver
from .findings import Checked, Finding, refusal, warning

_NEARLY_FULL = 0.75
_LEAST_CPUS = 2  # for each rank: Horovod's own thread keeps one busy


def judge(
    workers: Sequence[Checked], oversubscribe: bool, without_gpus_fix: str, in_pods: bool = False
) -> Iterator[Finding]:
    """`without_gpus_fix` is for a container that sees none of the GPUs which it was given."""
    for worker in (worker for worker in workers if worker.facts.gpu_problem):
        fix = "start the worker again; if nvidia-smi fails on the host too, have the driver mended"
        yield Finding((worker.label,), "nvidia-smi fails in the container", fix, True, worker.facts.gpu_problem or "")
    workers = [worker for worker in workers if not worker.facts.gpu_problem]
    for worker in workers:
        yield from driver.judge(worker, without_gpus_fix)
    if not any(worker.facts.gpus for worker in workers):
        return
    used = {worker.label: worker.facts.gpus[: worker.ranks] for worker in workers}
    models = collections.Counter(card.model for cards in used.values() for card in cards if card.model)
    usual = next((model for model, _ in models.most_common(1)), "")
    owners: Dict[str, str] = {}
    for worker in workers:
        host, cards = worker.label, used[worker.label]
        if len(cards) < worker.ranks:
            fact = f"it is to run {counted(worker.ranks, 'rank')}, and its container sees {counted(len(cards), 'GPU')}"
            fix = "give it no more slots than GPUs; for a job on CPUs, pass -x CUDA_VISIBLE_DEVICES="
            yield Finding((host,), fact, fix, refusal=not (oversubscribe and cards))
        for other in {owners.setdefault(card.uuid, host) for card in cards if card.uuid} - {host}:
            if in_pods:  # by MIG, MPS or time-slicing
                yield warning(host, f"it shares a GPU with {other}, which NCCL refuses", "for NCCL, ask for whole GPUs")
            else:
                yield refusal(host, f"it has the same GPUs as {other}", "name each machine once")
        for card in cards:
            if card.total and card.used > _NEARLY_FULL * card.total:
                fact = f"GPU {card.number} is nearly full: {card.used} of {card.total} MiB are in use"
                yield warning(host, fact, "see with nvidia-smi whose they are, or choose others with --gpu-ids")
            if card.model and card.model != usual:
                fact = f"it has a {card.model} among the job's {usual} GPUs, and the slower sets the pace"
                yield warning(host, fact, "keep to one model, with -H or --gpu-ids")
        if worker.facts.lacks_uvm:
            yield refusal(host, "CUDA cannot start without /dev/nvidia-uvm", "have root run: nvidia-modprobe -u -c=0")
        cpus = worker.facts.allowed_cpus
        if cpus and cpus < _LEAST_CPUS * worker.ranks:
            fact = f"the job may use only {counted(cpus, 'processor')} to feed {counted(worker.ranks, 'GPU')}"
            yield warning(host, fact, "give it more: under Slurm, with --cpus-per-gpu 8 or --exclusive")
