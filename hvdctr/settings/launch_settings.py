"""From `launch`'s settings to a JobSpec. Those of job and cluster files are added first: see layering.py."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hvdctr import runtimes
from hvdctr.cluster import hostfiles, hosts
from hvdctr.cluster.gitsource import Source
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.network import NetworkOptions
from hvdctr.cluster.results import names
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.workers.options import WorkerOptions, environment_for
from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.launch import bundle, checks
from hvdctr.launch.launchers import LAUNCHERS
from hvdctr.launch.spec import Bench, Elastic, JobSpec, OwnWorkers
from hvdctr.runtimes.base import Mount
from hvdctr.settings import (
    bench_flags,
    flags,
    horovod_flags,
    mpirun_flags,
    mpirun_settings,
    rank_variables,
    torchrun_flags,
    values,
)
from hvdctr.settings.flags import Parsed, Use, one_of, whole_number
from hvdctr.settings.launch_flags import ELASTIC, FLAGS, OWN_WORKERS

if TYPE_CHECKING:  # a launch on running workers does without it
    from hvdctr.cluster.packages.request import Request

_TO_GET_BACK_IN = (
    "image",
    "runtime",
    "mount",
    "pip",
    "requirements",
    "workdir",
    "ssh-config",
    "ssh-dir",
    "ssh-identity-file",
    "port-range",
)
_NEEDS_AN_IMAGE = {
    **dict.fromkeys(("pip", "requirements"), "install the packages in your environment"),
    "sync-source": "clone the repository, and launch from there with --sync",
}
_LEASE_SECONDS = 600
_MOST_GRACE_SECONDS = 12 * 3600
_MOST = 1_000_000
_AUTO, _FOR_GLOO = "auto", "horovodrun"


def read(given: Parsed) -> JobSpec:
    given, job = job_of(given)
    named = tuple(_hosts(given))
    job = with_launcher(given, job, named)
    if job.elastic and (job.audit or job.bench):
        what = "a benchmark" if job.bench else "--audit"
        raise UsageError(f"{what} needs ranks that stay the same", "leave out the elastic options")
    runtime = runtime_of(given)
    own = _own_workers(given, runtime, job)
    timeout = given.number("start-timeout", 86400) or _seconds_in("HOROVOD_START_TIMEOUT")
    if not own and given.text("gpus") == "0":
        job = replace(job, env={**job.env, "CUDA_VISIBLE_DEVICES": ""})
    usual_keys = os.environ.get(values.SSH_DIR_VARIABLE)
    return replace(
        job,
        hosts=named,
        spares=_spares(given, job, named),
        first_host_only=given.switch("check-build"),
        port=given.number("port", 65535) or (0 if own else values.DEFAULT_PORT),
        runtime=runtime,
        in_place=not own and not runtimes.starts_image(runtime),
        own_workers=own,
        connect=ConnectOptions(
            path_of(given, "ssh-config"),
            timeout or ConnectOptions.timeout,
            given.number("host-timeout", 3600, least=4) or ConnectOptions.host_timeout,
            given.number("lease", 30 * 86400, least=5) or _LEASE_SECONDS,
            grace=grace(given),
            own_logins=job.detach,
        ),
        ssh_dir=path_of(given, "ssh-dir") or (Path(usual_keys) if usual_keys else None),
        identity_file=path_of(given, "ssh-identity-file"),
    )


def grace(given: Parsed) -> int:
    seconds = given.number("grace", _MOST_GRACE_SECONDS, least=0)
    return ConnectOptions.grace if seconds is None else seconds


def max_restarts(given: Parsed) -> int:
    return given.number("max-restarts", 1000, least=0) or 0


def _spares(given: Parsed, job: JobSpec, named: Sequence[Host]) -> tuple[Host, ...]:
    spares = tuple(hosts.merged(host for each in given.each("spare", hosts.parse) for host in each))
    if spares and job.elastic:
        raise UsageError("an elastic job has no spares", "name them among its hosts, and limit its size with --max-np")
    if spares and not job.max_restarts:
        raise UsageError("a spare joins at a restart, and the job has none", "add --max-restarts N")
    if both := [each.label for each in spares if each.label.lower() in {host.label.lower() for host in named}]:
        raise UsageError(f"{both[0]} is both a host and a spare", "name it once")
    return spares


def flags_to_get_back_in(given: Parsed) -> list[str]:
    """The flags with which a later launch, as of `hvdctr tensorboard`, sees this job's files."""
    keys = _TO_GET_BACK_IN if starts_workers(given) else (*_TO_GET_BACK_IN, "port")
    return [word for words in flags.written_out(given, [each for each in FLAGS if each.key in keys]) for word in words]


def job_of(given: Parsed) -> tuple[Parsed, JobSpec]:
    """The settings, with those that were inside mpirun's own options; and a JobSpec that says nothing of hosts."""
    given, mca, passed_on = mpirun_settings.unpacked(given)
    if not (name := given.text("bench")):
        return given, _job(given, mca, passed_on)
    if "plot" in given and not (given.switch("scaling") and (given.text("plot") or "").lower().endswith(".svg")):
        raise UsageError("the plot is of the scaling, and is SVG", "write --scaling --plot NAME.svg")
    url = given.text("sync-source")
    command = bundle.command(name, bench_flags.settings(name, given, url and f"code/{Source(url).name}"))
    files = {key: os.path.expanduser(text) for key in ("save", "plot") if (text := given.text(key))}
    bench = Bench(name, given.switch("scaling"), bench_flags.limits(given), given.switch("json"), **files)
    return given, replace(_job(replace(given, command=command), mca, passed_on), audit=False, bench=bench)


def path_of(given: Parsed, key: str) -> Path | None:
    text = given.text(key)
    return Path(os.path.expanduser(text)) if text else None


def _job(given: Parsed, mca: dict[str, str], passed_on: tuple[str, ...]) -> JobSpec:
    checking = given.switch("check-build")
    command = ("horovodrun", "--check-build") if checking else given.command
    if not command or not command[0]:
        raise UsageError("there is no command to run", "put it last, as in: hvdctr launch -H a:2,b:2 python train.py")
    if "hosts" in given and re.fullmatch(r",?[\w.@\[\]-]+:\d+(,.*)?", command[0]):
        joined = ",".join(part.strip(",") for part in (*given.each("hosts", str), command[0]))
        raise UsageError(f"{command[0]!r} stands where the command should", f"join hosts with commas: -H {joined}")
    mpirun_flags.check_stdin(given)
    mpirun_flags.check_one_program(command)
    env = rank_variables.from_the_shell() | horovod_flags.variables(given)
    for each in given.each("env", rank_variables.named):
        env |= each
    interfaces = " ".join(given.each("network-interfaces", str))
    listed = given.each("skip-check", _check_names)
    skipped = frozenset(name for each in listed for name in each)
    ports = given.last("port-range", values.port_range)
    mca = mpirun_settings.with_variables(mca, env)
    included, excluded = (values.listed(mca.get(f"btl_tcp_if_{each}", "")) for each in ("include", "exclude"))
    job = JobSpec(
        command=command,
        ranks=1 if checking else given.number("np", _MOST),
        env={name: value for name, value in env.items() if not re.match("OMPI_MCA_(btl|oob)_tcp_if_", name)},
        python_path=rank_variables.python_path(values.current_folder()),
        folder=values.current_folder(),
        workdir=values.container_path(given.text("workdir")),
        mca=mca,
        mpirun_options=passed_on,
        network=NetworkOptions(values.listed(interfaces), ports, "network" not in skipped, included, excluded),
        output_folder=path_of(given, "output-filename"),
        timestamps=given.switch("prefix-output-with-timestamp"),
        verbose=given.switch("verbose"),
        logdir=given.text("logdir") or JobSpec.logdir,
        tensorboard=given.switch("tensorboard"),
        audit=given.switch("audit"),
        skipped_checks=skipped,
        name=given.text("name") or ("" if "name" in given or given.switch("detach") else None),
        detach=given.switch("detach"),
        stall_timeout=given.number("stall-timeout", 30 * 86400),
        progress_timeout=given.number("progress-timeout", 30 * 86400, least=2),
        max_restarts=max_restarts(given),
        stdin=given.switch("stdin"),
        forwards_input=given.switch("stdin") and not given.switch("detach"),
    )
    return mpirun_settings.with_mapping(given, job)


def with_launcher(given: Parsed, job: JobSpec, named: Sequence[Host]) -> JobSpec:
    """Add the launcher that the flags ask for, and an elastic job's settings."""
    launcher = given.last("launcher", one_of(_AUTO, *LAUNCHERS))
    launcher = None if launcher == _AUTO else launcher
    if given.switch("check-build"):
        return job
    elastic = _elastic(given, job.ranks)
    gloo = given.switch("gloo") or bool(elastic)
    if not gloo:
        job = replace(job, launcher=launcher or job.launcher, chooses_launcher=not launcher)
        if launcher in (None, "torch", "torchrun") and torchrun_flags.program_of(job.command):
            job = torchrun_flags.applied(job, named)
        uses_mpi = LAUNCHERS[job.launcher].needs(job).open_mpi
        return job if uses_mpi else _without_mpi(given, job, f"the launcher {job.launcher}")
    what = "an elastic job" if elastic else "Gloo"
    if launcher not in (None, _FOR_GLOO):
        raise UsageError(f"{what} needs {_FOR_GLOO}", f"leave out --launcher {launcher}")
    if given.switch("jsrun") or ("gloo" in given and not given.switch("gloo")):
        raise UsageError(f"{what} does not run on MPI", "leave out --mpi and --jsrun")
    if job.network.port_range:
        raise UsageError(f"{what} cannot be kept to a range of ports", "leave out --port-range, or use MPI")
    map_by = job.map_by if "npernode" in given else JobSpec.map_by
    job = replace(job, launcher=_FOR_GLOO, gloo=True, elastic=elastic, map_by=map_by, rank_by=None)
    return _without_mpi(given, job, what, "map-by", "rank-by")


def _without_mpi(given: Parsed, job: JobSpec, what: str, *also_unused: str) -> JobSpec:
    if unused := [f"--{key}" for key in ("mca", "bind-to", *also_unused, "mpi-args") if key in given]:
        report.warn(f"{what} does not use {', '.join(unused)}")
    return replace(job, network=replace(job.network, mca_included=(), mca_excluded=()))


def _cooldown(low: str, high: str) -> tuple[int, int]:
    try:
        first = whole_number(low, 3600)
        return first, whole_number(high, 3600, least=first)
    except ValueError:
        raise ValueError("two rising numbers of seconds from 1 to 3600, as in 10 100") from None


def _elastic(given: Parsed, ranks: int | None) -> Elastic | None:
    if "min-np" not in given and "host-discovery-script" not in given:
        if unused := [f"--{flag.key}" for flag in ELASTIC if flag.key in given]:
            report.warn(f"only an elastic job uses {', '.join(unused)}", "add --min-np or --host-discovery-script")
        return None
    if "npernode" in given or given.switch("oversubscribe"):
        fix = "give the hosts slots, as in -H a:4,b:4, or use --slots-per-host"
        raise UsageError("an elastic job uses every slot, so it takes neither -N nor --oversubscribe", fix)
    least, most = given.number("min-np", _MOST), given.number("max-np", _MOST)
    named = [(name, count) for name, count in (("--min-np", least), ("-np", ranks), ("--max-np", most)) if count]
    for (low, small), (high, large) in itertools.pairwise(named):
        if small > large:
            raise UsageError(f"{low} is {small}, which is more than {high} {large}", "keep --min-np ≤ -np ≤ --max-np")
    return Elastic(
        script=given.text("host-discovery-script"),
        least=least,
        most=most,
        slots_per_host=given.number("slots-per-host", hosts.MOST_SLOTS),
        timeout=given.number("elastic-timeout", _MOST) or _seconds_in("HOROVOD_ELASTIC_TIMEOUT") or Elastic.timeout,
        reset_limit=given.number("reset-limit", _MOST, least=0),
        cooldown=given.last("blacklist-cooldown-range", _cooldown),
    )


def _seconds_in(variable: str) -> int | None:
    value = os.environ.get(variable)
    return Use(variable, (value,)).read(lambda text: whole_number(text, 86400)) if value else None


def _check_names(text: str) -> Sequence[str]:
    listed = list(map(one_of("all", *checks.NAMES), values.listed(text) or [""]))
    return checks.NAMES if "all" in listed else listed


def _hosts(given: Parsed) -> Sequence[Host]:
    if "hosts" in given and "hostfile" in given:
        raise UsageError("both -H and a hostfile name the hosts", "give one of them")
    if "host-discovery-script" in given and not given.switch("check-build"):
        if "hosts" in given or "hostfile" in given:
            raise UsageError("both a list and a discovery script name the hosts", "give one of them")
        return []
    if "hosts" in given:
        return hosts.merged(host for each in given.each("hosts", hosts.parse) for host in each)
    return hostfiles.read(path) if (path := path_of(given, "hostfile")) else []


def runtime_of(given: Parsed) -> str:
    return given.last("runtime", one_of(runtimes.AUTO, *runtimes.RUNTIMES)) or runtimes.AUTO


def starts_workers(given: Parsed) -> bool:
    return bool(given.text("image")) or runtimes.takes_environment(runtime_of(given))


def _own_workers(given: Parsed, runtime: str, job: JobSpec) -> OwnWorkers | None:
    image = given.text("image") or None
    if not starts_workers(given):
        keys = [flag.key for flag in OWN_WORKERS[1:] if given.text(flag.key) not in (None, flags.OFF)]
        if keys := [key for key in keys if (key, given.text(key)) != ("gpus", "0")]:
            other_way = "" if keys[0].startswith(("sync", "collect", "pip", "req")) else ", or give it to start-worker"
            fix = f"name an image with --image{other_way}"
            raise UsageError(f"--{keys[0]} is for workers that launch starts itself", fix)
        return None
    for key, fix in () if image else _NEEDS_AN_IMAGE.items():
        if key in given:
            raise UsageError(f"--{key} needs an image, and --runtime {runtime} has none", fix)
    mounts, count = given.each("mount", Mount.parse), given.number("gpus", hosts.MOST_SLOTS, least=0)
    options = worker_options(
        runtime, image, mounts, [], job.workdir, count, given.text("gpu-ids"), given.switch("writable")
    )
    collect = given.each("collect", lambda text: names.pattern(text, values.current_folder()))
    if job.max_restarts and given.switch("sync") and not collect:  # a checkpoint reaches other hosts by way of here
        collect = ["."]
    needs_sshd = None if job.chooses_launcher else LAUNCHERS[job.launcher].needs(job).ssh
    options = replace(options, network=job.network, for_one_job=True, needs_sshd=needs_sshd)
    options = replace(options, cache_limit=given.last("cache-limit", values.size))
    if given.switch("sync") and any(each.target == options.folder != each.source for each in mounts):
        raise UsageError(f"both --sync and a --mount would fill {options.folder}", "give one of them")
    own = OwnWorkers(image, options, given.switch("sync"), tuple(collect), source_of(given, job))
    own = replace(own, packages=package_request(given.each("pip", str), given.each("requirements", str)))
    every = given.number("collect-every", 30 * 86400, least=0)
    return own if every is None else replace(own, collect_every=every)


def package_request(specs: Sequence[str], files: Sequence[str]) -> "Request | None":
    from hvdctr.cluster.packages.request import Request, latest

    paths = tuple(os.path.abspath(os.path.expanduser(each)) for each in files)
    return Request(latest(specs), paths, values.current_folder()) if specs or files else None


def worker_options(
    runtime: str,
    image: str | None,
    mounts: Sequence[Mount],
    env: Sequence[str],
    workdir: str | None,
    gpus: int | None,
    gpu_ids: str | None,
    writable: bool,
) -> WorkerOptions:
    """Check and gather the options of `launch --image` and `start-worker`."""
    if image and not runtimes.starts_image(runtime):
        raise UsageError(f"--runtime {runtime} starts no image", "leave out --image, or choose another runtime")
    if gpus is not None and gpu_ids is not None:
        raise UsageError("--gpus and --gpu-ids both choose the GPUs", "give one: --gpus 2, or --gpu-ids 0,3")
    if (mounts or writable) and runtimes.takes_environment(runtime):
        flag = "--mount" if mounts else "--writable"
        raise UsageError(f"{flag} needs an image, and --runtime {runtime} has none", "ranks see the host's own files")
    if mounts and not runtimes.starts_image(runtime):
        raise UsageError("nothing can be mounted from inside a container", "mount it when you start the container")
    return WorkerOptions(
        runtime=runtime,
        mounts=tuple({mount.target: mount for mount in mounts}.values()),
        env=values.variables(env),
        folder=values.current_folder(),
        workdir=values.container_path(workdir),
        gpu_count=gpus,
        writable=writable,
        gpu_ids=None if gpu_ids is None else values.listed(gpu_ids),
        environment=environment_for(runtime),
    )


def source_of(given: Parsed, job: JobSpec) -> Source | None:
    """The repository to put in the job. As in Arena, a variable may name the branch."""
    url, ref = given.text("sync-source"), given.text("sync-branch")
    if ref and not url:
        raise UsageError("a branch is named, but no repository", "add --sync-source URL")
    return Source(url, ref or job.env.get("GIT_SYNC_REV") or job.env.get("GIT_SYNC_BRANCH") or "HEAD") if url else None
