"""Submitting, describing and removing a job on Kubernetes."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import datetime

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.jobs import logs as log_lines
from hvdctr.jobs import records
from hvdctr.jobs.records import ENDED, Record
from hvdctr.jobs.schedulers.base import Instance, Status
from hvdctr.jobs.schedulers.k8s import manifests
from hvdctr.jobs.schedulers.k8s.api import Api, Refused
from hvdctr.jobs.schedulers.k8s.manifests import ID_LABEL, ROLE_LABEL, Manifest, Secrets
from hvdctr.jobs.schedulers.k8s.request import Request
from hvdctr.launch import placement
from hvdctr.remote.pod import BOARD_PORT

_STOP_SECONDS = 120
_VERSIONS = {"Job": "batch/v1", "MPIJob": "kubeflow.org/v2beta1"}


def api_of(record: Record) -> Api:
    return Api(record.details["kubeconfig"], record.details["context"], record.details["namespace"])


def _chosen(api: Api, asked: Request, kind: str) -> str:
    """One worker needs no operator, whose launcher might land on a node that cannot mount the worker's claim."""
    if kind == "job" or (kind == "auto" and asked.workers == 1):
        return "job"
    if api.has_operator():
        try:
            api.create(manifests.build(asked, "mpijob", None)[-1], trial=True)
        except Refused as error:  # any other reason is told at the real trial
            if manifests.OF_NEW_OPERATORS not in error.detail:
                return "mpijob"
        else:
            return "mpijob"
    if kind == "mpijob":
        raise UsageError("the cluster has no MPI Operator 0.5 or later that you may use", "leave out --kind mpijob")
    return "job"


def submit(api: Api, asked: Request, kind: str, kubeconfig: str | None) -> None:
    """All is tried on the server first. If anything fails even so, what was made is removed."""
    made, job, kind = Secrets.generate(), asked.job, _chosen(api, asked, kind)
    if asked.gang and kind == "job" and asked.workers > 1:
        report.warn("without the MPI Operator, --gang does nothing", "use --queue, if the cluster has Kueue")
    *parts, main = manifests.build(asked, kind, made)
    placements = placement.place([(f"worker-{at}", asked.slots) for at in range(asked.workers)], job.ranks, job.map_by)
    details = {"kubeconfig": kubeconfig, "context": api.context, "namespace": api.namespace, "kind": main["kind"]}
    record = Record(
        name=asked.name,
        backend="k8s",
        command=list(job.command),
        state="pending",
        image=asked.image,
        commit=asked.source.ref if asked.source else None,
        scheduler_id=f"{api.namespace}/{main['kind']}/{asked.name}",
        hosts=[asdict(each) for each in placements],
        workdir=job.workdir,
        logdir=job.logdir,
        details=details | {"id": asked.id, "board": made.board, "has_board": job.tensorboard},
    )
    with contextlib.ExitStack() as undo:
        undo.callback(records.create(record).remove)
        try:
            for each in (*parts, main, *_trial_pods(main)):
                api.create(each, trial=True)
            undo.callback(_remove, api, record)
            for each in (*parts, main):
                owner = api.create(each)
            for each in parts:
                api.adopt(each, owner)
        except Refused as error:
            raise HvdctrError("Kubernetes has rejected the job", error.fix, detail=error.detail) from None
        undo.pop_all()


def worker_template(main: Manifest) -> Manifest:
    spec = main["spec"]
    return dict(spec["template"] if main["kind"] == "Job" else spec["mpiReplicaSpecs"]["Worker"]["template"])


def _trial_pods(main: Manifest) -> Iterator[Manifest]:
    """An MPIJob's definition checks little of a pod, and quotas and policies apply only once a pod is made."""
    for template in (each["template"] for each in main["spec"].get("mpiReplicaSpecs", {"": main["spec"]}).values()):
        metadata = template["metadata"] | {"generateName": f"{main['metadata']['name']}-"}
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def _ours(record: Record) -> str:
    return f"{ID_LABEL}={record.details['id']}"


def main_object(api: Api, record: Record) -> Manifest | None:
    kind = record.details["kind"]
    return next(
        (
            each | {"kind": kind, "apiVersion": _VERSIONS[kind]}
            for each in api.select(kind, label_selector=_ours(record))
        ),
        None,
    )


def _role(pod: Manifest) -> str:
    return str(pod["metadata"]["labels"][ROLE_LABEL])


def _index(pod: Manifest) -> int:
    names = pod["metadata"].get("annotations", {}) | pod["metadata"]["labels"]
    return int(
        names.get("batch.kubernetes.io/job-completion-index") or names.get("training.kubeflow.org/replica-index", 0)
    )


def pods(api: Api, record: Record) -> list[Manifest]:
    found = api.select("Pod", label_selector=f"{_ours(record)},{ROLE_LABEL}!=board")
    return sorted(found, key=lambda pod: (_role(pod) != "launcher", _index(pod)))


def launcher_among(found: list[Manifest]) -> Manifest | None:
    return next((pod for pod in found if _role(pod) == "launcher" or (_role(pod), _index(pod)) == ("indexed", 0)), None)


def first_worker_among(found: list[Manifest]) -> Manifest | None:
    return next((pod for pod in found if _role(pod) != "launcher" and _index(pod) == 0), None)


def _main_status(pod: Manifest) -> Manifest:
    return dict(next(iter(pod["status"].get("containerStatuses", [])), {"state": {}}))


def trouble(pod: Manifest) -> str | None:
    """Why a pod does not run, in Kubernetes' words."""
    status = pod["status"]
    states = [each["state"] for each in status.get("initContainerStatuses", []) + status.get("containerStatuses", [])]
    found = [status, *(each for each in status.get("conditions", []) if each.get("reason") == "Unschedulable")]
    found += [state.get("waiting") or state.get("terminated") or {} for state in states]
    for each in found:
        if each.get("message") or each.get("exitCode"):
            own = each.get("message", "").strip() if each.get("reason") == "Error" else ""
            said = ": ".join(filter(None, (each.get("reason"), each.get("message", "").strip())))
            return own if own and states[-1].get("terminated") is each else f"{pod['metadata']['name']}: {own or said}"
    return None


def _latest_warning(api: Api, names: list[str]) -> str | None:
    events = [
        each
        for name in names
        for each in api.select("Event", field_selector=f"type=Warning,involvedObject.name={name}")
    ]
    return str(max(events, key=lambda each: each.get("lastTimestamp") or "")["message"]) if events else None


def _instances(record: Record, found: list[Manifest]) -> Iterator[Instance]:
    for pod in found:
        name, node, phase = pod["metadata"]["name"], pod["spec"].get("nodeName"), pod["status"]["phase"].lower()
        if pod is launcher_among(found):
            yield Instance(name, "launcher", node, phase)
        if _role(pod) != "launcher":
            yield Instance(name, "worker", node, phase, tuple(record.hosts[_index(pod)]["ranks"]))


def describe(record: Record) -> Status:
    api = api_of(record)
    found = pods(api, record)
    launcher, reason = launcher_among(found), None
    phases = [pod["status"]["phase"] for pod in found]
    if launcher and launcher["status"]["phase"] in ("Succeeded", "Failed"):
        end = _main_status(launcher)["state"].get("terminated", {})
        at = end.get("finishedAt")
        ended = datetime.fromisoformat(at.replace("Z", "+00:00")).timestamp() if at else None
        state, error = launcher["status"]["phase"].lower(), trouble(launcher)
        record = replace(record, state=state, exit_status=end.get("exitCode"), ended=ended, error=error)
    elif record.state in ENDED:
        pass
    elif "Failed" in phases:
        record = replace(record, state="failed", error=trouble(found[phases.index("Failed")]))
    elif launcher and len(found) >= len(record.hosts) + (_role(launcher) == "launcher") and "Pending" not in phases:
        record = replace(record, state="running")
    else:
        record, reason = _by_the_job_itself(api, record, found)
    if first := first_worker_among(found):
        record = replace(record, digest=_main_status(first).get("imageID", "").rpartition("@")[2] or record.digest)
    if record.state in ENDED and record != records.load(record.name):  # the cluster will forget it
        record.save()
    if first and record.details["has_board"] and record.state == "running":
        url = f"http://{first['status']['podIP']}:{BOARD_PORT}{record.details['board']}/"
        record = replace(record, tensorboard=url)
    return Status(record, tuple(_instances(record, found)), reason)


def _by_the_job_itself(api: Api, record: Record, found: list[Manifest]) -> tuple[Record, str | None]:
    """Its pods have yet to run, or have gone. Also gives the reason for which it waits."""
    if not (main := main_object(api, record)):
        return replace(record, state="lost", error="it is no longer on the cluster"), None
    status = main.get("status", {})
    holding = {each["type"]: each.get("message") for each in status.get("conditions", []) if each["status"] == "True"}
    if holding.keys() & {"Complete", "Succeeded"}:
        return replace(record, state="succeeded", exit_status=0), None
    if "Failed" in holding or (status.get("failed") and not launcher_among(found)):
        return replace(record, state="failed", error=holding.get("Failed") or "its launcher's pod has gone"), None
    if "Suspended" in holding:
        return record, "it is suspended, as a queue does until it admits a job"
    waiting = [pod["metadata"]["name"] for pod in found if pod["status"]["phase"] == "Pending"]
    names = [record.name, f"{record.name}-launcher", *waiting[:1]]
    return record, next(filter(None, map(trouble, found)), None) or _latest_warning(api, names)


def logs(record: Record, rank: int | None, tail: int | None, follow: bool) -> Iterator[bytes]:
    api = api_of(record)
    while True:
        launcher = launcher_among(pods(api, record))
        if launcher and _main_status(launcher)["state"].keys() & {"running", "terminated"}:
            break
        if not follow or describe(record).record.state in ENDED:
            return
        time.sleep(1)
    name = launcher["metadata"]["name"]
    yield from _read_log(api, name, rank, tail, follow)
    while follow and not _has_ended(api, name):
        report.warn("the connection to the log was cut and is made again, so some lines may be missing")
        yield from _read_log(api, name, rank, 0, follow)


def _has_ended(api: Api, name: str) -> bool:
    """A pod's status lags behind the end of its log."""
    for _ in range(20):
        if not (pod := api.read("Pod", name)) or pod["status"]["phase"] != "Running":
            return True
        time.sleep(0.3)
    return False


def _read_log(api: Api, name: str, rank: int | None, tail: int | None, follow: bool) -> Iterator[bytes]:
    if rank is None or not tail:
        yield from log_lines.of_rank(api.log(name, tail, follow), rank)
        return
    last: deque[bytes] = deque(maxlen=tail)  # the server cannot count one rank's lines
    size, rest = 0, b""
    for chunk in log_lines.of_rank(api.log(name, None, False), rank):
        *lines, rest = (rest + chunk).split(b"\n")
        last.extend(line + b"\n" for line in lines)
        size += len(chunk)
    yield b"".join(last) + rest
    for chunk in log_lines.of_rank(api.log(name, None, True), rank) if follow else ():
        yield chunk[size:]
        size = max(size - len(chunk), 0)


def _remove(api: Api, record: Record) -> None:
    for kind in (record.details["kind"], "Service", "Secret", "Pod"):
        for each in api.select(kind, label_selector=_ours(record)):
            api.delete(kind, each["metadata"]["name"])


def stop(record: Record) -> None:
    api, ours = api_of(record), _ours(record)
    _remove(api, record)
    deadline = time.monotonic() + _STOP_SECONDS
    while left := api.select("Pod", label_selector=ours):
        if time.monotonic() > deadline:
            fact = f"the pod {left[0]['metadata']['name']} has not ended within {_STOP_SECONDS} s"
            raise HvdctrError(fact, "see that its node is up, and try again", left[0]["spec"].get("nodeName"))
        time.sleep(0.3)
