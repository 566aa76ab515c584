"""Whether the containers' GPUs suit a job. One without any, on any host, is a job for CPUs."""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence

from hvdctr.launch.findings import Finding, refusal, warning
from hvdctr.launch.workers import Worker
from hvdctr.workloads.reports.wording import counted

_NEARLY_FULL = 0.75
_LEAST_CPUS = 2  # for each rank: Horovod's own thread keeps one busy


def judge(workers: Sequence[Worker], ranks: Mapping[str, int], oversubscribe: bool) -> Iterator[Finding]:
    for worker in (worker for worker in workers if worker.facts.gpu_problem):
        fix = "start the worker again; if nvidia-smi fails on the host too, have the driver mended"
        yield Finding((worker.label,), "nvidia-smi fails in the container", fix, True, worker.facts.gpu_problem or "")
    workers = [worker for worker in workers if not worker.facts.gpu_problem]
    if not any(worker.facts.gpus for worker in workers):
        return
    used = {worker.label: worker.facts.gpus[: ranks[worker.label]] for worker in workers}
    models = collections.Counter(card.model for cards in used.values() for card in cards if card.model)
    owners: dict[str, str] = {}
    for worker in workers:
        host, cards = worker.label, used[worker.label]
        if len(cards) < ranks[host]:
            fact = f"it is to run {counted(ranks[host], 'rank')}, and its container sees {counted(len(cards), 'GPU')}"
            fix = "give it no more slots than GPUs; for a job on CPUs, pass -x CUDA_VISIBLE_DEVICES="
            yield Finding((host,), fact, fix, refusal=not (oversubscribe and cards))
        for other in {owners.setdefault(card.uuid, host) for card in cards} - {host}:
            yield refusal(host, f"it has the same GPUs as {other}", "name each machine once")
        for card in cards:
            if card.total and card.used > _NEARLY_FULL * card.total:
                fact = f"GPU {card.number} is nearly full: {card.used} of {card.total} MiB are in use"
                yield warning(host, fact, "see with nvidia-smi whose they are, or choose others with --gpu-ids")
            if card.model and card.model != (usual := models.most_common(1)[0][0]):
                fact = f"it has a {card.model} among the job's {usual} GPUs, and the slower sets the pace"
                yield warning(host, fact, "keep to one model, with -H or --gpu-ids")
        if worker.facts.lacks_uvm:
            yield refusal(host, "CUDA cannot start without /dev/nvidia-uvm", "have root run: nvidia-modprobe -u -c=0")
        if (cpus := worker.facts.allowed_cpus) and cpus < _LEAST_CPUS * ranks[host]:
            fact = f"the job may use only {counted(cpus, 'processor')} to feed {counted(ranks[host], 'GPU')}"
            yield warning(host, fact, "give it more: under Slurm, with --cpus-per-gpu 8 or --exclusive")
        yield from _driver(worker)


def _driver(worker: Worker) -> Iterator[Finding]:
    """Warn of an old driver. Data-centre GPUs may run on it, through the image's compatibility library."""
    wanted, verdict = (worker.facts.variables.get(name, "") for name in ("CUDA_DRIVER_VERSION", "_CUDA_COMPAT_STATUS"))
    for have in {card.driver for card in worker.facts.gpus}:
        if 0 < _branch(have) < _branch(wanted) and verdict != "CUDA Driver OK":  # NGC's own trial of that library
            fact = f"its NVIDIA driver is {have}, and the image was built for {wanted}"
            fact += f" ({verdict})" if verdict else ""
            yield warning(worker.label, fact, "if CUDA fails to start, have the driver upgraded, or use an older image")


def _branch(version: str) -> int:
    found = re.match(r"[0-9]{1,9}", version)
    return int(found[0]) if found else 0
