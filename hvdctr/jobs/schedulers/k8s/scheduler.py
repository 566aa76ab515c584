"""Submitting a job to Kubernetes, reading its log, reaching its TensorBoard, and removing it."""

import contextlib
import itertools
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.jobs import logs as log_lines
from hvdctr.jobs import records
from hvdctr.jobs.records import ENDED, Record
from hvdctr.jobs.schedulers.base import Scheduler, Status
from hvdctr.jobs.schedulers.k8s import manifests, site, status
from hvdctr.jobs.schedulers.k8s.api import Api, Refused, reference_to
from hvdctr.jobs.schedulers.k8s.manifests import Manifest, Request, Secrets
from hvdctr.remote.common.files import atomic_file, is_within
from hvdctr.remote.monitor import restarts
from hvdctr.remote.monitor.restarts import STOPPED, Attempt, Restarts
from hvdctr.remote.pod import ATTEMPTS, HANG, PROGRAM, TENSORBOARD_PORT

_STOP_SECONDS = 120


class Kubernetes(Scheduler[Request]):
    def submit(self, request: Request) -> None:
        api = Api(request.kubeconfig, request.context, request.namespace)
        request = site.fitted(replace(request, source=request.source and request.source.pinned()), api)
        for kind in _kinds(api, request):
            try:
                _create(api, request, kind)
                break
            except Refused as error:
                if kind == "job" or manifests.OF_NEW_OPERATORS not in error.detail:
                    raise HvdctrError("Kubernetes has rejected the job", error.fix, detail=error.detail) from None
        else:
            raise UsageError("the cluster has no MPI Operator 0.5 or later that you may use", "leave out --kind mpijob")
        report.note(f"it is in the namespace {api.namespace}; `hvdctr logs -f {request.name}` follows it")

    def describe(self, record: Record) -> Status:
        return status.describe(record)

    def logs(self, record: Record, rank: int | None, tail: int | None, follow: bool) -> Iterator[bytes]:
        if record.details.get("settled"):
            yield from log_lines.read(record.log, rank, tail, lambda: False)
            return
        api = status.api_of(record)
        while True:
            launcher = status.launcher_among(status.pods(api, record))
            if launcher and status.has_log(launcher):
                break
            if not follow or status.describe(record).record.state in ENDED:
                return
            time.sleep(1)
        name = launcher["metadata"]["name"]
        yield from _read_log(api, name, rank, tail, follow)
        while follow and not _has_ended(api, name):
            report.warn("the connection to the log was cut and is made again, so some lines may be missing")
            yield from _read_log(api, name, rank, 0, follow)

    def stop(self, record: Record) -> None:
        """The pods go, and with them the log, so that is first copied to the job's folder."""
        if record.details.get("settled"):
            return
        record = status.describe(record).record
        api, attempts = status.api_of(record), Restarts(0, record.attempts_file)
        attempts.attempts = self.attempts(record)
        launcher = status.launcher_among(status.pods(api, record))
        if launcher and status.has_log(launcher):
            _remove_and_keep_log(api, record, launcher["metadata"]["name"])
        else:
            _remove(api, record)
        if record.state not in ENDED:
            attempts.end(STOPPED)
            record = replace(record, state="stopped", ended=time.time(), tensorboard=None)
        record.save()
        self._wait_until_gone(api, record)
        record.save(details=record.details | {"settled": True})

    def discard(self, record: Record) -> None:
        if not record.details.get("settled"):
            api = status.api_of(record)
            _remove(api, record)
            self._wait_until_gone(api, record)

    def attempts(self, record: Record) -> list[Attempt]:
        if record.state in ENDED or not record.details.get("restarts"):
            return super().attempts(record)
        return restarts.parse(_in_launchers_file(record, ATTEMPTS))

    def _wait_until_gone(self, api: Api, record: Record) -> None:
        ours, deadline = status.selector(record), time.monotonic() + _STOP_SECONDS + record.details.get("grace", 0)
        while left := api.select("Pod", label_selector=ours):
            if time.monotonic() > deadline:
                fact = f"the pod {left[0]['metadata']['name']} has not ended within {_STOP_SECONDS} s"
                raise HvdctrError(fact, "see that its node is up, and try again", left[0]["spec"].get("nodeName"))
            time.sleep(0.3)

    def connect(self, record: Record) -> socket.socket:
        if not record.details.get("can_be_entered"):
            return super().connect(record)
        return _in_launchers_pod(record, ["python3", str(PROGRAM), "connect"])

    def hang(self, record: Record) -> str:
        return _in_launchers_file(record, HANG).decode(errors="replace")

    def tensorboard(self, record: Record, logdir: str | None, port: int) -> None:
        api = status.api_of(record)
        with contextlib.ExitStack() as undo:
            server = undo.enter_context(socket.create_server(("127.0.0.1", port)))
            if record.details["has_board"] and not logdir and _is_pending(record):
                report.note(f"waiting for {record.name} to start; `hvdctr get {record.name}` tells why it has not")
                while _is_pending(record):
                    time.sleep(1)
            first = status.first_worker_among(status.pods(api, record))
            if first and not logdir and status.describe(record).record.tensorboard:
                pod = first["metadata"]["name"]
            else:
                pod = _start_tensorboard(api, record, logdir or record.logdir or ".", undo)
            print(f"http://127.0.0.1:{server.getsockname()[1]}{record.details['board']}/", flush=True)
            report.note(f"this leads to {pod}, through the API server; Ctrl-C ends it")
            while True:
                threading.Thread(target=_carry, args=(api, pod, server.accept()[0]), daemon=True).start()


def _in_launchers_pod(record: Record, command: list[str]) -> socket.socket:
    api = status.api_of(record)
    if not (launcher := status.launcher_among(status.pods(api, record))):
        raise HvdctrError("the launcher's pod has gone", f"see `hvdctr get {record.name}`")
    return api.execute(launcher["metadata"]["name"], command)


def _in_launchers_file(record: Record, path: Path) -> bytes:
    with contextlib.suppress(HvdctrError), _in_launchers_pod(record, ["cat", str(path)]) as link:
        return b"".join(iter(lambda: link.recv(1 << 16), b""))
    return b""


def _remove_and_keep_log(api: Api, record: Record, pod: str) -> None:
    """The log is followed through the pod's end, for what the ranks print in their grace."""
    with atomic_file(record.log, 0o600) as stream:
        stream.writelines(api.log(pod, None, False))
    kept = record.log.stat().st_size
    again = api.log(pod, None, True)
    with record.log.open("ab") as stream, contextlib.suppress(HvdctrError):
        try:
            first = next(again, b"") if kept else b""  # which opens it while the pod is there
        finally:
            _remove(api, record)
        for chunk in itertools.chain([first], again):
            stream.write(chunk[kept:])
            kept = max(kept - len(chunk), 0)


def _kinds(api: Api, request: Request) -> list[str]:
    """The forms to try, in order. One worker gets a Job: an MPIJob's launcher may land where its claim cannot mount."""
    if request.kind == "job" or (request.kind == "auto" and request.workers == 1):
        return ["job"]
    return (["mpijob"] if api.has_operator() else []) + (["job"] if request.kind == "auto" else [])


def _create(api: Api, request: Request, kind: str) -> None:
    """Create the job, after a dry run on the server. If anything fails even so, what was made is removed."""
    if request.gang and kind == "job" and request.workers > 1:
        report.warn("without the MPI Operator, --gang does nothing", "use --queue, if the cluster has Kueue")
    made, job = Secrets(), request.job
    *parts, main = manifests.build(request, kind, made)
    details: dict[str, object] = {"kubeconfig": request.kubeconfig, "context": api.context, "namespace": api.namespace}
    details |= {"kind": main["kind"], "id": request.id, "board": made.tensorboard_path, "has_board": job.tensorboard}
    details["replaces_pods"] = bool(main["spec"].get("backoffLimitPerIndex"))
    details |= {"grace": request.grace, "restarts": job.max_restarts or request.retry}
    details["can_be_entered"] = True  # the pods of earlier releases cannot
    record = Record(
        name=request.name,
        backend="k8s",
        command=list(job.command),
        state="pending",
        image=request.image,
        commit=request.source.ref if request.source else None,
        scheduler_id=f"{api.namespace}/{main['kind']}/{request.name}",
        hosts=[asdict(each) for each in request.placements],
        workdir=job.workdir,
        logdir=job.logdir,
        details=details,
    )
    with contextlib.ExitStack() as undo:
        undo.callback(records.create(record).remove)
        for each in (*parts, main, *_trial_pods(main)):
            api.create(each, trial=True)
        undo.callback(_remove, api, record)
        for each in (*parts, main):
            owner = api.create(each)
        for each in parts:
            api.adopt(each, owner)
        undo.pop_all()


def _trial_pods(main: Manifest) -> Iterator[Manifest]:
    """The job's pods, to try on the server: quotas and policies apply only once a pod is made."""
    for template in (each["template"] for each in main["spec"].get("mpiReplicaSpecs", {"": main["spec"]}).values()):
        metadata = template["metadata"] | {"generateName": f"{main['metadata']['name']}-"}
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def _has_ended(api: Api, name: str) -> bool:
    """Whether a pod ends within a few seconds. Its status lags behind the end of its log."""
    for _ in range(20):
        if not (pod := api.read("Pod", name)) or status.phase(pod) != "Running":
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
        for each in api.select(kind, label_selector=status.selector(record)):
            api.delete(kind, each["metadata"]["name"])


def _is_pending(record: Record) -> bool:
    return status.describe(record).record.state == "pending"


def _start_tensorboard(api: Api, record: Record, logdir: str, undo: contextlib.ExitStack) -> str:
    if not (main := status.main_object(api, record)):
        raise HvdctrError(
            f"{record.name} is no longer on the cluster", f"remove its record: hvdctr delete {record.name}"
        )
    template = (main["spec"] if main["kind"] == "Job" else main["spec"]["mpiReplicaSpecs"]["Worker"])["template"]
    lasting = {each["name"] for each in template["spec"]["volumes"] if not each.keys() & {"emptyDir", "secret"}}
    mounts = [
        each["mountPath"] for each in template["spec"]["containers"][0]["volumeMounts"] if each["name"] in lasting
    ]
    path = logdir if logdir.startswith("/") else f"{record.workdir}/{logdir}"
    if not is_within(path, *mounts):
        fix = "submit it with --tensorboard, or with a --logdir on a volume (--data CLAIM:PATH)"
        raise HvdctrError(f"{logdir} is on none of the job's volumes, so no other pod can see it", fix)
    manifest = manifests.tensorboard_pod(record.name, template, logdir)
    manifest["metadata"]["ownerReferences"] = [reference_to(main)]
    name = str(api.create(manifest)["metadata"]["name"])
    undo.callback(api.delete, "Pod", name)
    told = None
    while (pod := api.read("Pod", name)) and pod["status"]["phase"] == "Pending":
        if (said := status.trouble(pod) or f"waiting for {name}") != told:
            report.note(told := said)
        time.sleep(0.5)
    if not pod or pod["status"]["phase"] != "Running":
        raise HvdctrError("TensorBoard's pod has ended", "see that the image has tensorboard")
    return name


def _carry(api: Api, pod: str, near: socket.socket) -> None:
    with near, contextlib.suppress(OSError, HvdctrError), contextlib.closing(api.connect(pod, TENSORBOARD_PORT)) as far:
        far.setblocking(True)
        while True:
            for ready in select.select([near, far], [], [])[0]:
                if not (data := ready.recv(1 << 16)):
                    return
                (far if ready is near else near).sendall(data)
