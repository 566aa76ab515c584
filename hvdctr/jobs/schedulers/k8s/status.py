"""Finding a job's objects on the cluster, and reading its status from them."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from hvdctr.jobs import records
from hvdctr.jobs.records import ENDED, Record
from hvdctr.jobs.schedulers.base import Instance, Status
from hvdctr.jobs.schedulers.k8s.api import Api
from hvdctr.jobs.schedulers.k8s.manifests import CONTAINER, ID_LABEL, ROLE_LABEL, Manifest
from hvdctr.remote.common.files import write_file
from hvdctr.remote.monitor import restarts
from hvdctr.remote.pod import REPLACE_ME, TENSORBOARD_PORT, ending

_VERSIONS = {"Job": "batch/v1", "MPIJob": "kubeflow.org/v2beta1"}


def api_of(record: Record) -> Api:
    return Api(record.details["kubeconfig"], record.details["context"], record.details["namespace"])


def selector(record: Record) -> str:
    return f"{ID_LABEL}={record.details['id']}"


def main_object(api: Api, record: Record) -> Manifest | None:
    kind = record.details["kind"]
    found = api.select(kind, label_selector=selector(record))
    return found[0] | {"kind": kind, "apiVersion": _VERSIONS[kind]} if found else None


def _role(pod: Manifest) -> str:
    return str(pod["metadata"]["labels"][ROLE_LABEL])


def _index(pod: Manifest) -> int:
    names = pod["metadata"].get("annotations", {}) | pod["metadata"]["labels"]
    return int(
        names.get("batch.kubernetes.io/job-completion-index") or names.get("training.kubeflow.org/replica-index", 0)
    )


def pods(api: Api, record: Record) -> list[Manifest]:
    found = api.select("Pod", label_selector=f"{selector(record)},{ROLE_LABEL}!=board")
    if record.details.get("replaces_pods"):
        found = [pod for pod in found if not _was_lost(pod)]
    if record.details.get("restarts"):  # then the launcher's pod alone tells whether the job has failed
        found = [pod for pod in found if phase(pod) != "Failed" or launcher_among([pod])]
    places: dict[tuple[bool, int], Manifest] = {}
    for pod in sorted(found, key=lambda pod: pod["metadata"]["creationTimestamp"]):  # the first has had the job
        places.setdefault((_role(pod) != "launcher", _index(pod)), pod)
    return [places[each] for each in sorted(places)]


def _was_lost(pod: Manifest) -> bool:
    """Whether it has failed without a part in the job, or was taken from it. The Job then makes another."""
    end = container_status(pod)["state"].get("terminated", {})
    never_ran = not end or end.get("reason") == "ContainerStatusUnknown"
    return phase(pod) == "Failed" and (never_ran or (end["exitCode"] == REPLACE_ME and not end.get("message")))


def launcher_among(found: list[Manifest]) -> Manifest | None:
    return next((pod for pod in found if _role(pod) == "launcher" or (_role(pod), _index(pod)) == ("indexed", 0)), None)


def first_worker_among(found: list[Manifest]) -> Manifest | None:
    return next((pod for pod in found if _role(pod) != "launcher" and _index(pod) == 0), None)


def container_status(pod: Manifest) -> Manifest:
    """That of our own container: a cluster may add others."""
    listed = pod["status"].get("containerStatuses", [])
    return dict(next((each for each in listed if each["name"] == CONTAINER), {"state": {}}))


def has_log(pod: Manifest) -> bool:
    """Whether our container has started."""
    return bool(container_status(pod)["state"].keys() & {"running", "terminated"})


def phase(pod: Manifest) -> str:
    """As Kubernetes' own, but a pod has ended once our container has, even if a sidecar goes on."""
    if end := container_status(pod)["state"].get("terminated"):
        return "Failed" if end["exitCode"] else "Succeeded"
    return str(pod["status"]["phase"])


def trouble(pod: Manifest) -> str | None:
    """Why a pod does not run, in Kubernetes' words."""
    status = pod["status"]
    states = [each["state"] for each in [*status.get("initContainerStatuses", []), container_status(pod)]]
    states = states[-1:] if "terminated" in states[-1] else states
    found = [status, *(each for each in status.get("conditions", []) if each.get("reason") == "Unschedulable")]
    found += [state.get("waiting") or state.get("terminated") or {} for state in states]
    for each in found:
        if (message := ending.read_message(each.get("message", ""))[0].strip()) or each.get("exitCode"):
            own = message if each.get("reason") == "Error" else ""
            said = ": ".join(filter(None, (each.get("reason"), message)))
            return own if own and states[-1].get("terminated") is each else f"{pod['metadata']['name']}: {own or said}"
    return None


def _latest_warning(api: Api, names: list[str]) -> str | None:
    events = []
    for name in names:
        events += api.select("Event", field_selector=f"type=Warning,involvedObject.name={name}")
    return str(max(events, key=lambda each: each.get("lastTimestamp") or "")["message"]) if events else None


def _instances(record: Record, found: list[Manifest]) -> Iterator[Instance]:
    for pod in found:
        name, node, state = pod["metadata"]["name"], pod["spec"].get("nodeName"), phase(pod).lower()
        if pod is launcher_among(found):
            yield Instance(name, "launcher", node, state)
        if _role(pod) != "launcher":
            yield Instance(name, "worker", node, state, tuple(record.hosts[_index(pod)]["ranks"]))


def describe(record: Record) -> Status:
    if record.details.get("settled"):  # `hvdctr stop` has taken it off the cluster
        return Status(record)
    api = api_of(record)
    found = pods(api, record)
    launcher, reason = launcher_among(found), None
    phases = [phase(pod) for pod in found]
    if launcher and phase(launcher) in ("Succeeded", "Failed"):
        end = container_status(launcher)["state"].get("terminated", {})
        at = end.get("finishedAt")
        ended = datetime.fromisoformat(at.replace("Z", "+00:00")).timestamp() if at else None
        state, error = phase(launcher).lower(), trouble(launcher)
        record = replace(record, state=state, exit_status=end.get("exitCode"), ended=ended, error=error)
        if (attempts := ending.read_message(end.get("message", ""))[1]) and not record.attempts_file.exists():
            write_file(record.attempts_file, restarts.dump(attempts))
    elif record.state in ENDED:
        pass
    elif "Failed" in phases:
        record = replace(record, state="failed", error=trouble(found[phases.index("Failed")]))
    elif launcher and len(found) >= len(record.hosts) + (_role(launcher) == "launcher") and "Pending" not in phases:
        record = replace(record, state="running")
    else:
        record, reason = _by_the_job_itself(api, record, found)
    if first := first_worker_among(found):
        record = replace(record, digest=container_status(first).get("imageID", "").rpartition("@")[2] or record.digest)
    if record.state in ENDED and record != records.load(record.name):  # the cluster will forget it
        record.save()
    if first and record.details["has_board"] and record.state == "running":
        url = f"http://{first['status']['podIP']}:{TENSORBOARD_PORT}{record.details['board']}/"
        record = replace(record, tensorboard=url)
    return Status(record, tuple(_instances(record, found)), reason)


def _by_the_job_itself(api: Api, record: Record, found: list[Manifest]) -> tuple[Record, str | None]:
    """The state of a job whose pods have yet to run or have gone, and the reason for which it waits."""
    if not (main := main_object(api, record)):
        return replace(record, state="lost", error="it is no longer on the cluster"), None
    status = main.get("status", {})
    holding = {each["type"]: each.get("message") for each in status.get("conditions", []) if each["status"] == "True"}
    if holding.keys() & {"Complete", "Succeeded"}:
        return replace(record, state="succeeded", exit_status=0), None
    is_final = status.get("failed") and not record.details.get("replaces_pods")
    if "Failed" in holding or (is_final and not launcher_among(found)):
        return replace(record, state="failed", error=holding.get("Failed") or "its launcher's pod has gone"), None
    if "Suspended" in holding:
        return record, "it is suspended, as a queue does until it admits a job"
    waiting = [pod["metadata"]["name"] for pod in found if pod["status"]["phase"] == "Pending"]
    names = [record.name, f"{record.name}-launcher", *waiting[:1]]
    return record, next(filter(None, map(trouble, found)), None) or _latest_warning(api, names)
