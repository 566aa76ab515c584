"""hvdctr submit slurm"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hvdctr.cluster.hosts import MOST_HOSTS
from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.jobs.schedulers import ssh
from hvdctr.jobs.schedulers.slurm import scheduler
from hvdctr.remote.common.folders import HOME_VARIABLE
from hvdctr.settings import bench_flags, flags, launch_settings, submit_line
from hvdctr.settings.flags import OFF, ON, Flag, Parsed, Scheduler, Use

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
    ours = [f"--nodes={nodes}", *[f"--gres=gpu:{gpus}"] * bool(gpus)]
    if gpus and any(each.startswith(("--gres=", "--gpus-per")) for each in theirs):
        raise UsageError("--gpus and an option of sbatch's both ask for GPUs", "give one of them")
    if not any(each.startswith("--ntasks") for each in theirs):  # a processor for each rank, at the least
        ours.append(f"--ntasks-per-node={gpus or -(-(given.number('np', 1_000_000) or 1) // nodes)}")
    return ours + theirs


def submit(words: Sequence[str]) -> None:
    typed = flags.parse(TABLE, words, other=_sbatch_flag)
    if "help" in typed:
        return submit_line.print_help("slurm", _OWN, _SHOWN, "launch's other options apply too, but for its hosts.")
    typed = submit_line.unwrapped(typed)
    given = submit_line.with_files(typed, Scheduler("slurm", _OWN, _sbatch_flag))
    asked = launch_settings.read(given)  # so that a mistake shows now, and not after hours in the queue
    own = asked.own_workers
    assert own
    record = ssh.new_record(given, asked, "slurm")
    options = _sbatch_options(given, own.options.gpu_count or 0)
    fixed, files = {}, {}
    if "dry-run" not in given:  # here, since the nodes may have no network
        from hvdctr.images.resolve import resolve

        fixed["image"] = str(resolve(own.image).path)
        fixed |= {"sync-branch": own.source.pinned().ref} if own.source else {}
        for key in (key for key in ("job-file", "config-file") if key in given):  # they may be edited while it waits
            files[f"{key}.yaml"] = Path(given.text(key) or "").expanduser().read_bytes()
            fixed[key] = str(record.folder / f"{key}.yaml")
    typed = replace(typed, given=typed.given | {key: [Use(key, (value,))] for key, value in fixed.items()})
    launch = flags.written_out(typed, [flag for flag in _LAUNCHS if flag.key not in ("name", "dry-run", "always")])
    if "job-file" in typed and "gpus" in typed:  # or the file's count would hold in the allocation
        launch.append([f"--gpus={own.options.gpu_count}"])
    home = os.environ.get(HOME_VARIABLE)
    verb, shown = ["launch"], record
    if bench := asked.job.bench:
        launch += flags.written_out(typed, bench_flags.own(bench.name))
        verb, shown = ["bench", bench.name], replace(record, command=list(bench_flags.parameters(typed)))
    text = scheduler.script(shown, options, launch, home and os.path.abspath(home), verb)
    if "dry-run" in given:
        return print(text, end="")
    number = scheduler.submit(record, options, files | {scheduler.SCRIPT: os.fsencode(text)})
    report.note(f"Slurm has queued it as job {number}; `hvdctr logs -f {record.name}` follows it")
    return print(record.name)
