"""The settings of `hvdctr submit k8s`, which also takes the flags of Arena's `submit mpi`."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hvdctr.cluster.hosts import MOST_HOSTS, MOST_SLOTS, Host
from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.core.names import new_name
from hvdctr.images.build import recipe
from hvdctr.images.sources import reference
from hvdctr.jobs import records
from hvdctr.jobs.schedulers.k8s.manifests import USUAL_RDMA, Request, Volume, is_gpu
from hvdctr.launch import placement
from hvdctr.runtimes.base import Mount
from hvdctr.settings import flags, launch_settings
from hvdctr.settings.flags import Flag, Parsed, SchedulerFlags, one_of
from hvdctr.settings.submit import line as submit_line

_RDMA = re.compile("rdma|mlnx|mellanox|infiniband|roce(?!s)")  # in the name that a site gives the resource
_MOST_FILE_BYTES = 512 << 10  # a Secret holds 1 MiB


def _flags(section: str, *rows: tuple[str, str, str]) -> list[Flag]:
    """Flags from rows of spellings, value and help. A value that ends in ... may be given more than once."""
    return [
        Flag(spellings.split()[0][2:], spellings, value.rstrip("."), text, section, adds_up=value.endswith("..."))
        for spellings, value, text in rows
    ]


OWN = [
    submit_line.WORKERS,
    *_flags(
        "The job",
        ("--gpus", "COUNT", "How many GPUs in each worker. Each gets a rank."),
        ("--cpu", "AMOUNT", "For each worker, as in 8 or 500m."),
        ("--memory", "AMOUNT", "For each worker, as in 32Gi."),
        ("--device", "NAME=COUNT...", "Another resource for each worker."),
        ("--workdir --working-dir --workingDir", "FOLDER", "Default: the image's; /workspace with --sync-source."),
        ("--data --volume -d", "CLAIM:PATH[:ro]...", "Mount a PersistentVolumeClaim."),
        ("--mount --data-dir --dataDir", "SRC[:DST[:ro]]...", "Mount a path of the node."),
        ("--sync-mode --syncMode", "git", "The only mode."),
        ("--sync-image --syncImage", "IMAGE", "Clones --sync-source. Default: the job's, which then needs git."),
        ("--logdir", "FOLDER", "Where TensorBoard looks. Default: /training_logs."),
        ("--retry", "N", "Arena's: run a failed command again. See also --max-restarts."),
    ),
    *_flags(
        "The cluster",
        ("--namespace -n", "NAME", "Default: the context's."),
        ("--kubeconfig --config", "FILE", "Default: as for kubectl."),
        ("--context", "NAME", "Default: the current one."),
        ("--kind", "KIND", "auto, mpijob, or job: an Indexed Job, which needs no operator."),
        ("--image-pull-secret", "NAME...", "For a private registry."),
        ("--image-pull-policy", "POLICY", "Always, IfNotPresent or Never."),
        ("--selector", "KEY=VALUE...", "Use only nodes with this label."),
        ("--toleration", "KEY[=VALUE][:EFFECT]...", "Tolerate this taint, or `all`."),
        ("--label -l", "KEY=VALUE...", "Label what is created."),
        ("--annotation -a", "KEY=VALUE...", "Annotate the pods."),
        ("--priority -p", "CLASS", "The pods' priority class."),
        ("--scheduler", "NAME", "The pods' scheduler."),
        ("--queue", "NAME", "Kueue's local queue."),
        ("--gang", "", "Have the MPI Operator schedule all pods, or none."),
        ("--rdma", "", "Ask for an RDMA device, and let Open MPI choose UCX."),
        ("--runtime-class", "NAME", "The pods' RuntimeClass, or none. Default with GPUs: nvidia, if it is usable."),
        ("--hostNetwork", "", "Use the nodes' network."),
        ("--hostIPC", "", "Use the nodes' IPC namespace."),
        ("--hostPID", "", "Use the nodes' PID namespace."),
        ("--clean-task-policy", "POLICY", "Which of an MPIJob's workers go at its end: All, Running or None."),
        ("--shell", "SHELL", "For a command that is one string with shell syntax. Default: sh."),
    ),
]
_IGNORED = _flags(
    "",
    ("--tensorboard-image --tensorboardImage", "VALUE", ""),
    *((f"--{name}", "VALUE", "") for name in ("model-name", "model-source", "loglevel", "arena-namespace")),
    *((f"--{name}", "", "") for name in ("gputopology", "mounts-on-launcher", "helm-binary", "pprof", "trace")),
)
_NO_HOROVODRUN = "leave it out: pods run Horovod with mpirun, and --max-restarts runs a failed job again"
_WHY_NOT = {  # launch's flags that are about hosts that we reach ourselves
    "runtime writable": "leave it out: the cluster's own runtime starts the pods, whose root is writable",
    "gpu-ids": "ask for a number with --gpus, and choose nodes with --selector",
    "sync": "put the code in the image or on a --data volume, or use --sync-source",
    "pip requirements": "put the packages in the image, with a `pip:` step in its recipe",
    "cache-limit": "leave it out: the kubelet removes a node's old images",
    "collect collect-every output-filename": "write to a volume, which --data mounts",
    "network-interfaces port-range lease": "leave it out: the pods use the cluster's network",
    "prefix-output-with-timestamp": "read the log with `kubectl logs --timestamps`",
    "gloo min-np max-np slots-per-host elastic-timeout reset-limit blacklist-cooldown-range": _NO_HOROVODRUN,
}
_NOT_HERE = {key: fix for keys, fix in _WHY_NOT.items() for key in keys.split()}
_SHOWN = "name cluster image np env sync-source sync-branch tensorboard job-file dry-run grace max-restarts"
TABLE = [*OWN, *_IGNORED, *submit_line.launch_flags(without=[*(flag.key for flag in OWN), *_NOT_HERE])]


def schedulers_flag(spelling: str) -> Flag | None:
    """One of Arena's that the table lacks."""
    return next(flag for flag in TABLE if flag.key == "env") if spelling.rstrip("=") == "-e" else None


def _other_flag(spelling: str) -> Flag | None:
    return schedulers_flag(spelling) or submit_line.other_flag(spelling)


def parse(words: Sequence[str], table: Sequence[Flag] = TABLE) -> Parsed:
    given = flags.parse(table, words, _other_flag, getopt=True)
    given.last("queue", _queue)
    return submit_line.benchmark_in(given) or given


def unwrapped(given: Parsed) -> Parsed:
    """With the options that are inside the command. This follows a rerun's changes, since --shell bears on it."""
    if given.command and given.command[0].split()[1:]:
        late = [word for word in given.command[1:] if any(word.partition("=")[0] in flag.words for flag in TABLE)]
        if late := [word for word in late if word.startswith("--")]:
            report.warn(f"{late[0]} follows the command, so it is an argument of that", "put hvdctr's options first")
    files = [use for use in given.given.get("config-file", []) if ":/" in use.values[0]]  # Arena's, not horovodrun's
    others = [use for use in given.given.get("config-file", []) if use not in files]
    rest = {key: uses for key, uses in (given.given | {"config-file": others, "file": files}).items() if uses}
    return submit_line.unwrapped(replace(given, given=rest))


def help_text() -> str:
    return submit_line.help_text("k8s", OWN, _SHOWN.split(), "launch's options for mpirun and for Horovod apply too.")


def request(typed: Parsed) -> Request:
    """`typed` has been through `unwrapped`."""
    given = submit_line.with_files(typed, SchedulerFlags("k8s", OWN, unused=_NOT_HERE))
    for key, fix in _NOT_HERE.items():
        if key in given and given.given[key][-1].values not in ((flags.OFF,), ("auto",)):
            raise UsageError(f"{given.given[key][-1].name} does not apply on Kubernetes", fix)
    if ignored := [f"--{flag.key}" for flag in _IGNORED if flag.key in given]:
        report.warn(f"{', '.join(ignored)}: accepted for Arena's sake, to no effect")
    given.last("sync-mode", one_of("git"))
    _, job = launch_settings.job_of(given)
    source = launch_settings.source_of(given, job)
    workdir = given.last("workdir", _absolute) or ("/workspace" if source else None)
    job = replace(job, workdir=workdir, folder=None, python_path=(), logdir=given.text("logdir") or "/training_logs")
    workers, gpus = given.number("workers", MOST_HOSTS) or 1, given.number("gpus", MOST_SLOTS, least=0)
    pods = [Host(f"worker-{at}", gpus or None) for at in range(workers)]
    job = launch_settings.with_launcher(given, job, pods)
    if job.max_restarts and given.number("retry", 1000, least=0):
        raise UsageError("--retry and --max-restarts both say how often the job is run again", "leave out --retry")
    if job.launcher == "horovodrun":
        raise UsageError("--launcher horovodrun does not apply on Kubernetes", _NO_HOROVODRUN)
    if job.torchrun and job.torchrun.hosts not in (None, workers):
        raise UsageError(f"torchrun's --nnodes is {job.torchrun.hosts}, and --workers {workers}", "leave out the first")
    shares = placement.slots_of(job, pods)
    slots = max(count for _, count in shares)  # all pods have the same
    listed = (given.text("kubeconfig") or os.environ.get("KUBECONFIG") or "").split(os.pathsep)
    resources = {key: amount for key in ("cpu", "memory") if (amount := given.text(key))}
    resources |= {"nvidia.com/gpu": str(gpus)} if gpus else {}
    resources |= dict(given.each("device", _pair))
    names_rdma = any(_RDMA.search(name) for name in resources)
    finds_rdma = given.switch("rdma") and not any("/" in name and not is_gpu(name) for name in resources)
    volumes = [*given.each("data", _claim), *given.each("mount", _host_path), *given.each("file", _file)]
    request = Request(
        name=records.checked_name(job.name or new_name(job.title)),
        image=given.last("image", _pullable) or "",
        job=job,
        placements=placement.for_job(job, [(name, slots) for name, _ in shares]),
        kind=given.last("kind", one_of("auto", "mpijob", "job")) or "auto",
        kubeconfig=os.pathsep.join(os.path.abspath(os.path.expanduser(each)) for each in listed if each) or None,
        context=given.text("context"),
        namespace=given.text("namespace"),
        slots=slots,
        resources=resources | ({USUAL_RDMA: "1"} if finds_rdma else {}),
        volumes=volumes,
        source=source,
        sync_image=given.text("sync-image"),
        pull_secrets=given.each("image-pull-secret", str),
        pull_policy=given.last("image-pull-policy", one_of("Always", "IfNotPresent", "Never")),
        labels=dict(given.each("label", _pair)),
        annotations=dict(given.each("annotation", _pair)),
        placement=_placement(given),
        rdma=given.switch("rdma") if "rdma" in given else names_rdma,
        finds_rdma=finds_rdma,
        finds_runtime="runtime-class" not in given,
        gang=given.switch("gang"),
        queue=given.text("queue"),
        clean_policy=given.last("clean-task-policy", one_of("All", "Running", "None")) or Request.clean_policy,
        retry=given.number("retry", 1000, least=0) or 0,
        grace=launch_settings.grace(given),
        start_timeout=given.number("start-timeout", 30 * 86400) or Request.start_timeout,
        host_timeout=given.number("host-timeout", 3600, least=4) or Request.host_timeout,
    )
    if all(each.read_only for each in volumes) and (not job.bench or job.bench.save or job.bench.plot):
        fact = "the job has no volume to write to, so all that it saves will be deleted with its pods"
        report.warn(fact, "give it one with --data CLAIM:/PATH, and write checkpoints there")
    return request


def _placement(given: Parsed) -> dict[str, object]:
    fields: dict[str, object] = {key: given.switch(key) for key in ("hostNetwork", "hostIPC", "hostPID")}
    fields["dnsPolicy"] = given.switch("hostNetwork") and "ClusterFirstWithHostNet"
    fields["nodeSelector"] = dict(given.each("selector", _pair))
    fields["tolerations"] = given.each("toleration", _toleration)
    fields |= {"priorityClassName": given.text("priority"), "schedulerName": given.text("scheduler")}
    fields["runtimeClassName"] = given.text("runtime-class") != "none" and given.text("runtime-class")
    return {key: value for key, value in fields.items() if value}


def _pullable(text: str) -> str:
    if text in recipe.bundled() or not isinstance(found := reference.parse(text), reference.RegistryImage):
        raise UsageError(f"Kubernetes cannot pull {text}", "push the image to a registry, and name it there")
    return str(found) if "://" in text or "#" in text or text.lower().startswith("ngc:") else text


def _queue(text: str) -> str:
    """Arena's --queue is a switch, so what follows it may be the command."""
    if not re.fullmatch(r"(?!(true|false|python[0-9.]*|(ba)?sh|mpirun|horovodrun)$)[a-z0-9][a-z0-9.-]*", text):
        raise ValueError("the name of a Kueue queue; Arena's kube-queue is not used")
    return text


def _absolute(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError("a path that starts with /")
    return posixpath.normpath(text)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ValueError("KEY=VALUE")
    return key, value


def _toleration(text: str) -> dict[str, str]:
    found = re.fullmatch(r"([^=:,]+)(?:=([^:,]*))?(?::(\w+))?(?:,(?:Equal|Exists))?", text)
    if not found:
        raise ValueError("KEY, KEY=VALUE, KEY=VALUE:EFFECT, or all")
    fields = {"key": None if text == "all" else found[1], "value": found[2], "effect": found[3]}
    return {"operator": "Equal" if found[2] else "Exists"} | {key: value for key, value in fields.items() if value}


def _claim(text: str) -> Volume:
    if not (found := re.fullmatch(r"([^:/]+):(/[^:]*)(?::(ro|rw))?", text)):
        raise ValueError("CLAIM:/PATH; for a path of the node, use --mount")
    return Volume("claim", found[1], posixpath.normpath(found[2]), found[3] == "ro")


def _host_path(text: str) -> Volume:
    mount = Mount.parse(text)
    return Volume("host", mount.source, mount.target, mount.read_only)


def _file(text: str) -> Volume:
    mount = Mount.parse(text)
    with Path(mount.source).open("rb") as stream:
        if len(content := stream.read(_MOST_FILE_BYTES + 1)) > _MOST_FILE_BYTES:
            raise ValueError("a file of at most 512 KiB")
    return Volume("file", content.decode(errors="surrogateescape"), mount.target, read_only=True)
