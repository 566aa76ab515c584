"""The settings of `hvdctr submit slurm`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from hvdctr.cluster.hosts import MOST_HOSTS
from hvdctr.cluster.workers.workerplan import SYSTEM_FOLDER
from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.jobs.schedulers import supervised
from hvdctr.jobs.schedulers.slurm.batch import Request
from hvdctr.launch.spec import OwnWorkers
from hvdctr.remote.common.files import is_within
from hvdctr.remote.common.folders import TEMPORARY
from hvdctr.settings import bench_flags, flags, launch_settings, submit_line
from hvdctr.settings.flags import OFF, ON, Flag, Parsed, SchedulerFlags

_OWN = [
    submit_line.WORKERS,
    Flag("gpus", "--gpus", "COUNT", "How many GPUs on each node. Each gets a rank.", "The job"),
    Flag("sbatch --time", "--time", "LIMIT", "As for sbatch, as is any other long option.", "Slurm's"),
    Flag("sbatch --partition", "--partition", "NAME", "As for sbatch.", "Slurm's"),
    Flag("sbatch --account", "--account", "NAME", "As for sbatch.", "Slurm's"),
]
_LAUNCHS = submit_line.launch_flags(without=["gpus", "gpu-ids"])
TABLE = [*_OWN, *_LAUNCHS]
_SWITCHES = (
    "consolidate-segments contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue oom-kill-step "
    "overcommit oversubscribe parsable propagate quiet reboot requeue resv-ports spread-job spread-segments stepmgr "
    "test-only use-min-nodes"
)
_CANNOT = ("job-name", "chdir", "error", "array", "wrap", "wait", "clusters")
_SHOWN = ("name", "image", "env", "mount", "sync-source", "sync-branch", "tensorboard", "logdir", "job-file", "dry-run")


def _sbatch_flag(spelling: str) -> Flag | None:
    if not re.fullmatch(r"--[a-z][a-z-]+=?", spelling):
        return None
    name = spelling.strip("-=")
    if name in _CANNOT:
        raise UsageError(f"sbatch's --{name} cannot be passed on", "take the script from --dry-run, and change it")
    is_switch = name in _SWITCHES.split() and not spelling.endswith("=")
    return Flag(f"sbatch --{name}", f"--{name}", "" if is_switch else "VALUE", "")


def _sbatch_options(given: Parsed, gpus: int) -> list[str]:
    theirs = [
        key.split()[1] + ("" if use.values == (ON,) else f"={use.values[0]}")
        for key, uses in given.given.items()
        if key.startswith("sbatch ")
        for use in uses
        if use.values != (OFF,)
    ]
    nodes = given.number("workers", MOST_HOSTS) or 1
    ours = [f"--nodes={nodes}", *([f"--gres=gpu:{gpus}"] if gpus else [])]
    if gpus and any(each.startswith(("--gres=", "--gpus-per")) for each in theirs):
        raise UsageError("--gpus and an option of sbatch's both ask for GPUs", "give one of them")
    if not any(each.startswith("--ntasks") for each in theirs):  # a processor for each rank, at the least
        ours.append(f"--ntasks-per-node={gpus or -(-(given.number('np', 1_000_000) or 1) // nodes)}")
    return ours + theirs


def parse(words: Sequence[str]) -> Parsed:
    typed = flags.parse(TABLE, words, other=_sbatch_flag)
    return typed if "help" in typed else submit_line.unwrapped(typed)


def help_text() -> str:
    return submit_line.help_text("slurm", _OWN, _SHOWN, "launch's other options apply too, but for its hosts.")


def _has_lasting_place(own: OwnWorkers) -> bool:
    """As far as a login node can tell. A node's temporary folders are its own, and are often emptied after a job."""
    folder = own.options.folder or "/"
    places = [each.source for each in own.options.mounts if not each.read_only]
    places += [folder] if os.access(folder, os.W_OK) and not SYSTEM_FOLDER.fullmatch(folder) else []
    return own.sync or any(not is_within(os.path.realpath(each), *TEMPORARY) for each in places)


def request(typed: Parsed) -> Request:
    given = submit_line.with_files(typed, SchedulerFlags("slurm", _OWN, _sbatch_flag))
    job = launch_settings.read(given)  # so that a mistake shows now, and not after hours in the queue
    assert job.own_workers
    if job.elastic and (given.number("workers", MOST_HOSTS) or 1) == 1:
        raise UsageError("an elastic job needs two hosts or more", "ask for more with --workers")
    if not job.bench and not _has_lasting_place(job.own_workers):
        fact = f"the job has nowhere lasting to write: {job.folder} is not a folder that the nodes keep for you"
        report.warn(fact, "submit from a shared folder that you can write to, --mount one, or pass --sync")
    gpus = job.own_workers.options.gpu_count
    written = flags.written_out(typed, [flag for flag in _LAUNCHS if flag.key not in ("name", "dry-run", "always")])
    if "job-file" in typed and "gpus" in typed:  # or the file's count would hold in the allocation
        written.append([f"--gpus={gpus}"])
    return Request(
        record=supervised.new_record(job, "slurm", launch_settings.flags_to_get_back_in(given)),
        sbatch=_sbatch_options(given, gpus or 0),
        verb=["bench", job.bench.name] if job.bench else ["launch"],
        flags=written + (flags.written_out(typed, bench_flags.own(job.bench.name)) if job.bench else []),
        arguments=bench_flags.parameters(typed) if job.bench else job.command,
        source=job.own_workers.source,
        files={key: Path(given.text(key) or "").expanduser() for key in ("job-file", "config-file") if key in given},
    )
