"""The quick checks, on what each pod has found in itself."""

from typing import Sequence

from .. import messages
from ..checks import containers, gpus, world
from ..checks.findings import Checked, grouped
from ..common.errors import HvdctrError
from .common import Settings

_SAME_IMAGE_FIX = "name the image by its digest, or pass --image-pull-policy Always"
_GPUS_FIX = "name the cluster's NVIDIA runtime with --runtime-class, and see that the device plugin runs on that node"


def enforce(workers: Sequence[Checked], settings: Settings, program: str, launcher: str) -> None:
    """Print what is found, and raise the last refusal."""
    working = [each for each in workers if each.ranks]
    checks = {
        "programs": containers.command(working, program, settings.script),
        "image": containers.images(workers, _SAME_IMAGE_FIX),
        "script": containers.scripts(working, settings.script, working[0].facts.start_folder),
        "world": world.judge(working, launcher),
        "gpus": gpus.judge(working, settings.oversubscribe, _GPUS_FIX, in_pods=True),
        "shm": containers.shared_memory(working),
        "rdma": containers.rdma(working if settings.rdma else [], "see that the RDMA device plugin runs on that node"),
    }
    found = [x._replace(check=name) for name, each in checks.items() if name not in settings.skipped for x in each]
    refused = None
    for each in grouped(found):
        if not each.refusal:
            messages.warn(str(each), each.fix)
            continue
        if refused:
            messages.show(refused)
        refused = HvdctrError(each.fact, each.fix_or_skip, ", ".join(each.hosts), each.detail)
    if refused:
        raise refused
