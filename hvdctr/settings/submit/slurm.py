"""The settings of `hvdctr submit slurm`."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from hvdctr import runtimes
from hvdctr.cluster.hosts import MOST_HOSTS, Host
from hvdctr.cluster.workers.workerplan import SYSTEM_FOLDER
from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.jobs.schedulers import supervised
from hvdctr.jobs.schedulers.slurm import requeue
from hvdctr.jobs.schedulers.slurm.batch import Request
from hvdctr.launch import placement
from hvdctr.launch.spec import JobSpec, OwnWorkers
from hvdctr.remote.common.files import is_within
from hvdctr.remote.common.folders import TEMPORARY
from hvdctr.remote.common.shell import VARIABLE_NAME
from hvdctr.settings import bench_flags, clusters, flags, launch_settings
from hvdctr.settings.flags import OFF, ON, Flag, Parsed, SchedulerFlags, Use
from hvdctr.settings.submit import line as submit_line
from hvdctr.settings.submit import sbatch_flags
from hvdctr.settings.submit.sbatch_flags import PREFIX

_OWN = [
    submit_line.WORKERS,
    Flag("gpus", "--gpus", "COUNT", "How many GPUs on each node. Each gets a rank.", "The job"),
    Flag("sbatch --time", "--time", "LIMIT", "As for sbatch, as are its other options, long or short.", "Slurm's"),
    Flag("sbatch --partition", "--partition", "NAME", "As for sbatch.", "Slurm's"),
    Flag("sbatch --account", "--account", "NAME", "As for sbatch.", "Slurm's"),
]
_LAUNCHS = submit_line.launch_flags(without=["gpus", "gpu-ids"])
TABLE = [*_OWN, *(flag for flag in _LAUNCHS if flag.key != "oversubscribe")]  # which is sbatch's here
_NOT_WRITTEN = ("name", "detach", "dry-run", "always")
_NO_NAMES = ("ALL", "NONE", "NIL")  # in --export
# With one of these, Slurm works out the number of nodes.
_SIZES = ("nodes", "ntasks", "gpus", "nodelist", "nodefile")
_RIVALS = [re.compile(each) for each in ("gres|gpus(-per-.*)?", "mem(-per-.*)?", "workers|nodes")]
_SHOWN = "name cluster image env mount sync-source sync-branch tensorboard logdir job-file dry-run grace max-restarts"


def schedulers_flag(spelling: str) -> Flag | None:
    """One of sbatch's that the table lacks."""
    return sbatch_flags.flag(spelling)


def _other_flag(spelling: str) -> Flag | None:
    return schedulers_flag(spelling) or submit_line.other_flag(spelling) or sbatch_flags.unknown_flag(spelling)


def _in_a_file(spelling: str) -> Flag | None:
    found = sbatch_flags.flag(spelling) or sbatch_flags.unknown_flag(spelling.rstrip("=") + "=")
    if found and not found.key.startswith(PREFIX):
        return None
    return found and replace(found, values="VALUE" if spelling.endswith("=") else "")


def sorted_out(given: Parsed) -> Parsed:
    """Tell ours from sbatch's by its value, where both have an option of the same name."""
    found: dict[str, list[Use]] = {}
    for key, use in ((key, use) for key, uses in given.given.items() for use in uses):
        found.setdefault(_key_of(key, use), []).append(use)
    return replace(given, given=found)


def _key_of(key: str, use: Use) -> str:
    if key in ("workers", f"{PREFIX}nodes"):  # sbatch also takes a range
        return f"{PREFIX}nodes" if re.fullmatch(r"\d+([-,:]\d+)+", use.values[0]) else "workers"
    if key == "gpus" and re.fullmatch(r"[\w.-]+:\d+(,.+)?", use.values[0]):
        return f"{PREFIX}gpus"
    if key == "env" and use.name == "-x" and "=" not in (value := use.values[0]) and value not in os.environ:
        if not VARIABLE_NAME.fullmatch(value.removesuffix("*")):
            return f"{PREFIX}exclude"
        if not value.isupper():
            fix = f"write --exclude {value} for a node, or --env {value}=VALUE for a variable"
            raise UsageError(f"-x {value} could be sbatch's option or mpirun's", fix)
    return key


def _sbatch_options(given: Parsed, job: JobSpec, gpus: int) -> list[str]:
    theirs = [
        key.split()[1] + ("" if use.values == (ON,) else f"={use.values[0]}")
        for key, uses in given.given.items()
        if key.startswith(PREFIX)
        for use in uses
        if use.values != (OFF,)
    ]
    if gpus and any(each.startswith(("--gres=", "--gpus")) and "gpu" in each for each in theirs):
        raise UsageError("--gpus and an option of sbatch's both ask for GPUs", "give one of them")
    nodes = _nodes(given)
    ours = [*([f"--nodes={nodes}"] if nodes else []), *([f"--gres=gpu:{gpus}"] if gpus else [])]
    if gpus and (other := given.text(f"{PREFIX}gres")):  # a later --gres would replace ours
        ours[-1] += f",{other}"
        theirs = [each for each in theirs if not each.startswith("--gres=")]
    if not any(each.startswith(("--ntasks", "--tasks-per")) for each in theirs):  # a processor for each rank
        tasks = given.number("npernode", 1_000_000) or _gpus_of_a_node(given, gpus)
        ours.append(f"--ntasks-per-node={tasks or -(-(job.ranks or 1) // (nodes or 1))}")
    if runtimes.takes_environment(job.runtime):
        if "ALL" not in (given.text(f"{PREFIX}export") or "ALL").upper().split(","):
            fact = f"--runtime {job.runtime} needs your environment in the job, and --export leaves it out"
            raise UsageError(fact, "leave that out, or write --export=ALL")
        ours += [] if f"{PREFIX}export" in given else ["--export=ALL"]  # at some sites the default is NONE
    return ours + _with_warning(given, job, theirs)


def _with_warning(given: Parsed, job: JobSpec, theirs: list[str]) -> list[str]:
    """A job has one --signal. The batch script must get it, and pass it on: in a step, it would hit our agents."""
    others = [each for each in theirs if not each.startswith("--signal=")]
    if job.max_restarts and "--no-requeue" not in theirs and "--requeue" not in theirs:
        others.append("--requeue")
    is_wanted = "grace" in given or job.max_restarts
    if not (text := given.text(f"{PREFIX}signal")):
        if is_wanted and requeue.is_warned_at_once(given.text(f"{PREFIX}time") or "", job.connect.grace):
            report.warn(
                "Slurm may warn the job of its time limit as soon as it starts", "raise --time, or lower --grace"
            )
        return others + ([requeue.warning_option(job.connect.grace)] if is_wanted else [])
    if is_wanted:
        fact = "with your own --signal, the job is neither ended nor requeued before its time limit"
        report.warn(fact, "leave it out, and have the script save when it gets SIGTERM")
    letters, _, rest = text.rpartition(":")
    return [*others, f"--signal={letters.upper().replace('B', '')}B:{rest}"]


def _nodes(given: Parsed) -> int | None:
    """None if Slurm is to choose how many. A count of tasks leaves that to it, unless each node is to have GPUs."""
    sizes = [each for each in _SIZES if each != "ntasks" or not _gpus_of_a_node(given, int("gpus" in given))]
    return given.number("workers", MOST_HOSTS) or (None if any(PREFIX + each in given for each in sizes) else 1)


def _count(resources: str) -> int:
    """The sum of a list such as v100:2,a100:4."""
    return sum(int(found[1]) for each in resources.split(",") if (found := re.search(r"(?:^|:)([0-9]{1,6})$", each)))


def _gpus_of_a_node(given: Parsed, gpus: int) -> int:
    generic, per_node, per_task, tasks = (
        given.text(PREFIX + each) or "" for each in ("gres", "gpus-per-node", "gpus-per-task", "ntasks-per-node")
    )
    generic = ",".join(each for each in generic.split(",") if each.startswith("gpu:"))
    return gpus or _count(generic) or _count(per_node) or _count(per_task) * _count(tasks)


def _check_size(given: Parsed, job: JobSpec, gpus: int) -> None:
    """Refuse now what `launch` would refuse in the allocation."""
    nodes, each, in_all = _nodes(given), _gpus_of_a_node(given, gpus), _count(given.text(f"{PREFIX}gpus") or "")
    if job.elastic and nodes == 1:
        raise UsageError("an elastic job needs two hosts or more", "ask for more with --workers")
    if in_all and (job.ranks or 0) > in_all and not job.oversubscribe:
        fact = f"-np is {job.ranks}, but the job asks for only {in_all} GPUs in all"
        raise UsageError(fact, "lower -np, or ask for more; --gpus-per-node counts those of each node")
    if nodes and (each or "npernode" in given):
        try:
            slots = placement.slots_of(job, [Host(f"node{number + 1}", each or None) for number in range(nodes)])
            placement.place(slots, job.ranks, job.map_by)
            placement.place(slots, job.elastic.least if job.elastic else None, flag="--min-np")
        except UsageError as error:
            error.fix = "ask for more --nodes or --gpus, or let ranks share GPUs with --mpi-args=--oversubscribe"
            raise
    if in_all and nodes != 1 and any(use.name != "-G" for use in given.given[f"{PREFIX}gpus"]):
        report.note(f"as for sbatch, that is {in_all} GPUs in all; --gpus-per-node asks for so many on each node")


def parse(words: Sequence[str], table: Sequence[Flag] = TABLE) -> Parsed:
    typed = sorted_out(flags.parse(table, words, _other_flag, getopt=True))
    if line := typed.text("wrap"):
        if typed.command:
            raise UsageError("both --wrap and the last words are a command", "give one of them")
        return submit_line.unwrapped(replace(typed, command=(line,)), is_a_line=bool)
    return typed if "help" in typed else submit_line.unwrapped(typed, submit_line.is_no_path)


def help_text() -> str:
    return submit_line.help_text("slurm", _OWN, _SHOWN.split(), "launch's other options apply too, but for its hosts.")


def _has_lasting_place(own: OwnWorkers) -> bool:
    """As far as a login node can tell. A node's temporary folders are its own, and are often emptied after a job."""
    folder = own.options.folder or "/"
    places = [each.source for each in own.options.mounts if not each.read_only]
    places += [folder] if os.access(folder, os.W_OK) and not SYSTEM_FOLDER.fullmatch(folder) else []
    return own.sync or any(not is_within(os.path.realpath(each), *TEMPORARY) for each in places)


def _without_the_clusters_rivals(given: Parsed) -> Parsed:
    """A job that asks for GPUs, memory or nodes in any of sbatch's ways does not also get the cluster's way.

    Unlike layering.without_rivals, this follows `sorted_out`, so it knows the cluster's settings only by their place.
    """
    place = f"{clusters.file_of(name)}, line " if (name := given.text("cluster")) else None
    asking = {
        key: uses[-1] for key, uses in given.given.items() if key != f"{PREFIX}gres" or "gpu" in uses[-1].values[0]
    }
    for ways in _RIVALS:
        used = [key for key in asking if ways.fullmatch(key.removeprefix(PREFIX))]
        theirs = [key for key in used if place and asking[key].place.startswith(place)]
        given = given.without(theirs if len(theirs) < len(used) else ())
    return given


def request(typed: Parsed) -> Request:
    given = sorted_out(submit_line.with_files(typed, SchedulerFlags("slurm", _OWN, _in_a_file, ["gpu-ids"])))
    given = _without_the_clusters_rivals(given)
    job = launch_settings.read(given)  # so that a mistake shows now, and not after hours in the queue
    assert job.own_workers
    gpus = job.own_workers.options.gpu_count
    _check_size(given, job, gpus or 0)
    if not job.bench and job.own_workers.image and not _has_lasting_place(job.own_workers):
        fact = f"the job has nowhere lasting to write: {job.folder} is not a folder that the nodes keep for you"
        report.warn(fact, "submit from a shared folder that you can write to, --mount one, or pass --sync")
    written = flags.written_out(typed, [flag for flag in _LAUNCHS if flag.key not in _NOT_WRITTEN])
    exported = (each.partition("=")[0] for each in (given.text(f"{PREFIX}export") or "").split(","))
    written += [[f"--env={name}"] for name in exported if VARIABLE_NAME.fullmatch(name) and name not in _NO_NAMES]
    if "job-file" in typed and "gpus" in typed:  # or the file's count would hold in the allocation
        written.append([f"--gpus={gpus}"])
    files = {key: path for key in ("job-file", "config-file") if (path := launch_settings.path_of(given, key))}
    files |= {"cluster": clusters.file_of(name)} if (name := given.text("cluster")) else {}
    return Request(
        record=supervised.new_record(job, "slurm", launch_settings.flags_to_get_back_in(given)),
        sbatch=_sbatch_options(given, job, gpus or 0),
        verb=["bench", job.bench.name] if job.bench else ["launch"],
        flags=written + (flags.written_out(typed, bench_flags.own(job.bench.name)) if job.bench else []),
        arguments=bench_flags.parameters(typed) if job.bench else job.command,
        source=job.own_workers.source,
        files=files,
        packages=(job.own_workers.packages, job.own_workers.options) if job.own_workers.packages else None,
    )
