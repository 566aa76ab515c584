"""A job's request and its manifests. Nothing here touches a cluster. hvdctr.remote.pod is the program that they run."""

import base64
import json
import posixpath
import secrets
import signal
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import yaml

from hvdctr.cluster.gitsource import Source
from hvdctr.launch import bundle, rdma
from hvdctr.launch.launchers import mpirun
from hvdctr.launch.placement import Placement
from hvdctr.launch.spec import JobSpec
from hvdctr.remote import pod
from hvdctr.remote.common.files import is_within
from hvdctr.remote.job import rank_script
from hvdctr.remote.job.grace import DEFAULT_SECONDS
from hvdctr.remote.monitor import stalls
from hvdctr.remote.pod.common import Settings
from hvdctr.workloads.reports.bench import rank_counts

Manifest = dict[str, Any]

JOB_LABEL, ID_LABEL, ROLE_LABEL = "hvdctr/job", "hvdctr/id", "hvdctr/role"
CONTAINER = "main"
OF_NEW_OPERATORS = "launcherCreationPolicy"
USUAL_RDMA = "rdma/hca"
_REPLACEMENTS = 3  # of a pod that is lost before the job starts
_MARGIN_SECONDS = 20  # for a pod to end, after its ranks
_WITHHELD = "(withheld)"
_BRIDGES = "lo,docker0,cni0,flannel.1,kube-ipvs0,tunl0,nodelocaldns"  # of a node, which do not lead to the others
_START = '[ -z "$BASH_ENV" ] || [ ! -x /bin/bash ] || exec /bin/bash -c \'exec "$@"\' bash "$@"; exec "$@"'
# It succeeds regardless. A pod that failed here would leave the others waiting for it, with their GPUs.
_CLONE = """\
sh -ec '
mkdir -p "$3" && cd "$3" && git init -q . && git remote add origin "$1"
git config credential.helper "$4"
git fetch -q --depth=1 origin "$2" || git fetch -q --tags origin
git checkout -q --detach "$2" --
[ ! -e .gitmodules ] || git submodule -q update --init --recursive
' sh "$@" 2>/code/.said || mv /code/.said /code/.failed
"""
_HELPER = '!f() { echo "username=$GIT_SYNC_USERNAME"; echo "password=$GIT_SYNC_PASSWORD"; }; f'
_LAUNCHERS_SHARE = {"cpu": "1", "memory": "1Gi"}  # a quota admits only containers that state theirs
_NO_GPUS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}  # NGC images ask for all
# A mesh's proxy would stand between the ranks, and outlive them.
_NO_MESH = {"sidecar.istio.io/inject": "false", "linkerd.io/inject": "disabled"}
_GIT_LOGIN = ("GIT_SYNC_USERNAME", "GIT_SYNC_PASSWORD")


@dataclass(frozen=True)
class Volume:
    kind: str  # claim, host, or file: one of this machine's, whose text is `source`
    source: str
    target: str
    read_only: bool = False


@dataclass(frozen=True)
class Request:
    """What the user asks of a job on Kubernetes."""

    name: str
    image: str
    job: JobSpec
    slots: int  # of each worker
    placements: Sequence[Placement]  # one for each worker
    id: str = field(default_factory=lambda: f"x{secrets.token_hex(8)}")  # a name may pass to a colleague's job
    kind: str = "auto"  # or job, or mpijob
    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    resources: Mapping[str, str] = field(default_factory=dict)  # of each worker
    volumes: Sequence[Volume] = ()
    source: Source | None = None
    sync_image: str | None = None
    pull_secrets: Sequence[str] = ()
    pull_policy: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    placement: Mapping[str, object] = field(default_factory=dict)  # fields of the pod's spec, such as nodeSelector
    rdma: bool = False
    finds_rdma: bool = False  # the user has not named the resource
    finds_runtime: bool = False  # nor the RuntimeClass
    gang: bool = False
    queue: str | None = None
    clean_policy: str = "All"
    retry: int = 0
    grace: int = DEFAULT_SECONDS
    start_timeout: int = 3600  # pulling an NGC image alone takes minutes
    host_timeout: int = 20

    @property
    def workers(self) -> int:
        return len(self.placements)


@dataclass(frozen=True)
class Secrets:
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    tensorboard_path: str = field(default_factory=lambda: f"/{secrets.token_hex(16)}")


def is_gpu(resource: str) -> bool:
    return resource.endswith(("/gpu", "/gpu.shared")) or "/mig-" in resource


def gpu_count(asked: Request) -> int:
    """Of each worker; at least 1 if it has any."""
    counts = [count for name, count in asked.resources.items() if is_gpu(name)]
    return sum(int(each) if each.isdigit() else 1 for each in counts)


def secret_name(name: str) -> str:
    return f"{name}-hvdctr"


def build(asked: Request, kind: str, made: Secrets | None) -> list[Manifest]:
    """A job's manifests; the last owns the others. Without `made`, whatever is secret is withheld."""
    stem = f"{asked.name}-worker" if kind == "mpijob" else asked.name
    secret = _secret(asked, [f"{stem}-{index}.{asked.name}" for index in range(asked.workers)], made)
    return [secret, _mpijob(asked)] if kind == "mpijob" else [secret, _service(asked), _job(asked)]


def _head(asked: Request, version: str, kind: str, name: str) -> Manifest:
    labels = {**asked.labels, JOB_LABEL: asked.name, ID_LABEL: asked.id, "app.kubernetes.io/managed-by": "hvdctr"}
    if asked.queue and kind in ("Job", "MPIJob"):
        labels["kueue.x-k8s.io/queue-name"] = asked.queue
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}}


def _mpirun_options(asked: Request) -> list[str]:
    job = asked.job
    ours = {"btl_vader_single_copy_mechanism": "none"}  # which seccomp forbids
    for layer in ("oob", "btl") if asked.placement.get("hostNetwork") else ():
        if f"{layer}_tcp_if_include" not in job.mca:
            ours[f"{layer}_tcp_if_exclude"] = _BRIDGES
    return mpirun.options(job, mpirun.merged(job, ours, asked.rdma, asked.workers))


def _secret(asked: Request, workers: Sequence[str], made: Secrets | None) -> Manifest:
    job = asked.job
    ranks = job.ranks or asked.workers * asked.slots
    settings = Settings(
        workers=list(workers),
        slots=asked.slots,
        counts=rank_counts(ranks) if job.bench and job.bench.scaling else [ranks],
        mpirun=_mpirun_options(asked),
        defaults=rdma.nccl_defaults(job.env),
        max_restarts=job.max_restarts or asked.retry,
        retries_any_error=not job.max_restarts,
        launcher_recovers=job.launcher_recovers,
        grace=asked.grace,
        start_timeout=asked.start_timeout,
        host_timeout=asked.host_timeout,
        stall_timeout=job.stall_timeout,
        verbose=job.verbose,
        tensorboard=job.tensorboard,
        logdir=job.logdir,
        audit=job.audit,
        needs_workloads=job.needs_workloads,
        bench=asdict(job.bench) if job.bench else None,
        launcher="" if job.chooses_launcher else job.launcher,
        torchrun=job.torchrun or (),
        script=job.script,
        ranks=[len(each.ranks) for each in asked.placements],
        skipped=sorted(job.skipped_checks),
        oversubscribe=job.oversubscribe,
        rdma=asked.rdma,
        clone_error=f"{job.workdir}/code/.failed",
        progress_timeout=job.progress_timeout,
        stdin=job.stdin,
    )
    env = mpirun.ranks_variables(job)
    env |= {name: value for name, value in job.env.items() if name not in _GIT_LOGIN}
    if not made:
        env = dict.fromkeys(env, _WITHHELD)
    env |= {"HVDCTR_LOGDIR": job.logdir, **stalls.variables(job.stall_timeout, job.progress_timeout, job.env)}
    private = {name: job.env[name] for name in _GIT_LOGIN if name in job.env}
    private |= {f"file-{at}": each.source for at, each in enumerate(asked.volumes) if each.kind == "file"}
    private |= {
        "token": made.token if made else "",
        "tensorboard_path": made.tensorboard_path if made else "",
    }
    texts = {"settings.json": json.dumps(settings._asdict()), "env.json": json.dumps(env)}
    head = _head(asked, "v1", "Secret", secret_name(asked.name))
    programs = {pod.PROGRAM.name: bundle.pod_program(), rank_script.WORKLOADS: bundle.content(job.audit)}
    if not made:
        return head | {"stringData": texts | dict.fromkeys([*private, *programs], _WITHHELD)}
    encoded = {name: text.encode(errors="surrogateescape") for name, text in (texts | private).items()}
    return head | {"data": {name: base64.b64encode(data).decode() for name, data in (encoded | programs).items()}}


def _service(asked: Request) -> Manifest:
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {ID_LABEL: asked.id}}
    return _head(asked, "v1", "Service", asked.name) | {"spec": spec}


def _job(asked: Request) -> Manifest:
    template = _template(asked, "indexed")
    template["spec"]["subdomain"] = asked.name
    spec = {"completionMode": "Indexed", "completions": asked.workers, "parallelism": asked.workers}
    # A pod that is evicted or killed is replaced, since the job may not have started. Any other failure is the
    # launcher's, or follows its loss, and ends the Job: that deletes the pods that still wait, and keeps its log.
    # Under a plain backoffLimit, a worker's failure would delete the launcher.
    codes = {"containerName": CONTAINER, "operator": "NotIn", "values": [128 + signal.SIGKILL, pod.REPLACE_ME]}
    replacements = _REPLACEMENTS + asked.job.max_restarts if asked.workers > 1 else 0
    spec |= {"backoffLimitPerIndex": replacements, "maxFailedIndexes": 0}
    spec |= {"podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": codes}]}, "template": template}
    return _head(asked, "batch/v1", "Job", asked.name) | {"spec": spec}


def _mpijob(asked: Request) -> Manifest:
    policy: Manifest = {"cleanPodPolicy": asked.clean_policy, "backoffLimit": 0}
    if asked.gang:
        policy["schedulingPolicy"] = {"minAvailable": asked.workers + 1}
    replicas = {
        role: {"replicas": count, "restartPolicy": "Never", "template": _template(asked, role.lower())}
        for role, count in (("Launcher", 1), ("Worker", asked.workers))
    }
    spec = {"slotsPerWorker": asked.slots, "runPolicy": policy, "mpiReplicaSpecs": replicas}
    # A launcher that waited for its workers would never come under a gang scheduler, nor after one has failed.
    # Operators before 0.5, whose pods have other names, lack this field and so refuse the job.
    spec[OF_NEW_OPERATORS] = "AtStartup"
    return _head(asked, "kubeflow.org/v2beta1", "MPIJob", asked.name) | {"spec": spec}


def _verbatim(words: Sequence[str]) -> list[str]:
    """Escape a command's words: Kubernetes expands $(NAME) in them, and makes $ of $$."""
    return [word.replace("$", "$$") for word in words]


def _volumes(asked: Request) -> tuple[list[Manifest], list[Manifest]]:
    """A pod's volumes, and its container's mounts."""
    secret = {"secret": {"secretName": secret_name(asked.name)}}
    found: list[tuple[str, Manifest, Manifest]] = [
        ("hvdctr", secret, {"mountPath": str(pod.GIVEN), "readOnly": True}),
        ("shm", {"emptyDir": {"medium": "Memory"}}, {"mountPath": "/dev/shm"}),
    ]
    if asked.source:
        found.append(("code", {"emptyDir": {}}, {"mountPath": f"{asked.job.workdir}/code".replace("//", "/")}))
    is_kept = is_within(asked.job.logdir, *(each.target for each in asked.volumes))
    if asked.job.tensorboard and posixpath.isabs(asked.job.logdir) and not is_kept:
        found.append(("logs", {"emptyDir": {}}, {"mountPath": asked.job.logdir}))
    for at, each in enumerate(asked.volumes):
        sources: Manifest = {
            "claim": {"persistentVolumeClaim": {"claimName": each.source}},
            "host": {"hostPath": {"path": each.source}},
            "file": secret,
        }
        mount = {"mountPath": each.target, "readOnly": each.read_only}
        if each.kind == "file":
            mount["subPath"] = f"file-{at}"
        found.append((f"volume-{at}", sources[each.kind], mount))
    volumes = [{"name": name, **source} for name, source, _ in found]
    return volumes, [{"name": name, **mount} for name, _, mount in found]


def _template(asked: Request, role: str) -> Manifest:
    volumes, mounts = _volumes(asked)
    container: Manifest = {
        "name": CONTAINER,
        "image": asked.image,
        # Through bash, where there is one: NGC images choose their CUDA compatibility library in BASH_ENV.
        "command": _verbatim(["/bin/sh", "-c", _START, "sh", "python3", str(pod.PROGRAM), role]),
        "args": _verbatim(asked.job.ranks_command),
        "volumeMounts": mounts,
    }
    container |= {"securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}} if asked.rdma else {}
    if role == "launcher":
        container["resources"] = {"limits": {k: v for k, v in _LAUNCHERS_SHARE.items() if k in asked.resources}}
    else:
        container["resources"] = {"limits": dict(asked.resources)}
        container["ports"] = [{"containerPort": pod.CONTROL_PORT}]
    gpus = 0 if role == "launcher" else gpu_count(asked)
    container["env"] = [] if gpus else [_NO_GPUS]
    if gpus and any(name.startswith("nvidia.com/") for name in asked.resources):
        container["env"] = [{"name": "HVDCTR_GPUS", "value": str(gpus)}]
    container |= {"workingDir": asked.job.workdir} if asked.job.workdir else {}
    container |= {"imagePullPolicy": asked.pull_policy} if asked.pull_policy else {}
    spec: Manifest = {"automountServiceAccountToken": False, **asked.placement}
    spec |= {"restartPolicy": "Never"} if role != "launcher" else {}  # the operator sets that one, and warns of ours
    spec |= {"terminationGracePeriodSeconds": asked.grace + _MARGIN_SECONDS}
    spec |= {"containers": [container], "volumes": volumes}
    spec |= {"imagePullSecrets": [{"name": name} for name in asked.pull_secrets]} if asked.pull_secrets else {}
    spec |= {"initContainers": [_clone(asked, container)]} if asked.source and role != "launcher" else {}
    labels = {**asked.labels, JOB_LABEL: asked.name, ID_LABEL: asked.id, ROLE_LABEL: role}
    return {"metadata": {"labels": labels, "annotations": {**_NO_MESH, **asked.annotations}}, "spec": spec}


def _clone(asked: Request, main: Manifest) -> Manifest:
    assert asked.source
    login = [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": secret_name(asked.name), "key": name}}}
        for name in _GIT_LOGIN
        if name in asked.job.env
    ]
    return {
        "name": "clone",
        "image": asked.sync_image or asked.image,
        "command": _verbatim(
            ["/bin/sh", "-c", _CLONE, "sh", asked.source.url, asked.source.ref, f"/code/{asked.source.name}", _HELPER]
        ),
        "env": [_NO_GPUS, *login],
        "volumeMounts": [{"name": "code", "mountPath": "/code"}],
        "resources": {"limits": {key: asked.resources[key] for key in _LAUNCHERS_SHARE if key in asked.resources}},
        **{key: main[key] for key in ("imagePullPolicy",) if key in main},
    }


def tensorboard_pod(name: str, template: Manifest, logdir: str) -> Manifest:
    """A TensorBoard that sees the volumes of a job's pods."""
    spec, main = template["spec"], template["spec"]["containers"][0]
    container = {key: value for key, value in main.items() if key not in ("resources", "ports", "securityContext")}
    container |= {"command": [*main["command"][-3:-1], "board"], "args": _verbatim([logdir])}
    container["env"] = [_NO_GPUS]
    kept = (
        "volumes",
        "imagePullSecrets",
        "nodeSelector",
        "tolerations",
        "restartPolicy",
        "automountServiceAccountToken",
    )
    # Not all of the template's: the Job would take the pod for one of its own, and delete it.
    labels = {key: template["metadata"]["labels"][key] for key in (JOB_LABEL, ID_LABEL)}
    metadata = {
        "generateName": f"{name}-tensorboard-",
        "labels": labels | {ROLE_LABEL: "board"},
    }
    spec = {key: spec[key] for key in kept if key in spec} | {"containers": [container]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def as_yaml(asked: Request) -> str:
    """The manifests as --dry-run prints them, with whatever is secret withheld."""
    documents, namespace = build(asked, asked.kind, None), asked.namespace

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    Dumper.add_representer(
        str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)
    )
    for each in documents if namespace else ():
        each["metadata"]["namespace"] = namespace
    return str(yaml.dump_all(documents, Dumper=Dumper, sort_keys=False, width=120))
