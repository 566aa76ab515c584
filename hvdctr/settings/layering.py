"""Laying one source of settings over another: the command line, files, and the earlier line of a rerun."""

import os
from collections.abc import Sequence

from hvdctr import runtimes
from hvdctr.core import report
from hvdctr.settings.flags import Flag, Parsed, SchedulerFlags, Use
from hvdctr.settings.launch_flags import FLAGS, OF_NAMED_HOSTS, OWN_WORKERS
from hvdctr.settings.launch_settings import max_restarts, path_of, runtime_of, starts_workers

_USUAL_JOB_FILE = "hvdctr.yaml"
_OF_AN_IMAGE = ("image", "mount", "writable", "pip", "requirements", "sync-source", "sync-branch")
_HOST_LISTS = {"hosts", "hostfile", "host-discovery-script"}


def with_usual_job_file(given: Parsed) -> Parsed:
    """A line that says nothing of what to run means the job file in the current folder."""
    if given.command or given.given.keys() & {"job-file", "bench", "check-build", "version", "help"}:
        return given
    if not os.path.isfile(_USUAL_JOB_FILE):
        return given
    report.note(f"there is no command, so {_USUAL_JOB_FILE} is used")
    return Parsed(given.given | {"job-file": [Use("--job-file", (_USUAL_JOB_FILE,), "the current folder")]})


def names_files(given: Parsed) -> bool:
    return bool(given.given.keys() & {"job-file", "cluster", "config-file"})


def with_files(given: Parsed, scheduler: SchedulerFlags | None = None) -> Parsed:
    """Add the files' settings. From the strongest down: the command line, the job file, --config-file, the cluster.

    A config file that only the cluster names lies beneath the cluster.
    """
    if not names_files(given):
        return given
    from hvdctr.settings import clusters, job_files  # YAML is slow to load

    if path := path_of(given, "job-file"):
        file = job_files.job_file(path, scheduler)
        if unused := [key for key in _OF_AN_IMAGE if key in file and key not in without_rivals(file, given)]:
            report.note(f"--runtime {runtime_of(given)} has no image, so {path}'s {', '.join(unused)} go unused")
        given = overriding(given, file, FLAGS)
    cluster = clusters.load(name, scheduler) if (name := given.text("cluster")) else Parsed({})
    if path := path_of(given, "config-file") or path_of(cluster, "config-file"):
        tuning = job_files.horovod_config(path)
        if "config-file" in given:
            given = given.over(tuning, FLAGS)
        else:
            cluster = cluster.over(tuning, FLAGS)
    if scheduler:
        return _over_cluster(given, cluster.without(scheduler.unused), [*FLAGS, *scheduler.flags])
    if os.environ.get("SLURM_JOB_ID"):  # the hosts and the GPUs are that job's
        cluster = cluster.without([*OF_NAMED_HOSTS, "gpus", "gpu-ids"])
    return _over_cluster(given, cluster, FLAGS)


def _over_cluster(given: Parsed, cluster: Parsed, table: Sequence[Flag]) -> Parsed:
    """A cluster serves many kinds of job, so those of its settings that this one cannot use are left out."""
    both, unused = overriding(given, cluster, table), []
    if not starts_workers(both):
        unused += [flag.key for flag in OWN_WORKERS]
    if not max_restarts(both) or given.given.keys() & _HOST_LISTS:
        unused.append("spare")
    if given.given.keys() & {"launcher", "gloo", "min-np", "host-discovery-script"}:
        unused += ["launcher", "gloo"]
    return overriding(given, cluster.without(unused), table)


def without_rivals(earlier: Parsed, given: Parsed) -> Parsed:
    """The earlier settings, less those that the given ones replace under another key, as -H does a hostfile."""
    replaced = [key for ways in (_HOST_LISTS, {"gpus", "gpu-ids"}) if ways & given.given.keys() for key in ways]
    if not runtimes.starts_image(runtime_of(given)):
        replaced += _OF_AN_IMAGE
    if given.text("image") and runtimes.takes_environment(runtime_of(earlier)):
        replaced.append("runtime")
    return earlier.without(replaced)


def overriding(given: Parsed, earlier: Parsed, table: Sequence[Flag]) -> Parsed:
    return given.over(without_rivals(earlier, given), table)
