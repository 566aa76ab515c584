"""`hvdctr tensorboard`, for a job on Kubernetes."""

import contextlib
import select
import socket
import threading
import time

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.jobs.records import Record
from hvdctr.jobs.schedulers.k8s import manifests, status
from hvdctr.jobs.schedulers.k8s.api import Api, reference_to
from hvdctr.remote.common.files import is_within
from hvdctr.remote.pod import TENSORBOARD_PORT


def reach(record: Record, logdir: str | None, port: int) -> None:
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
            pod = _start_another(api, record, logdir or record.logdir or ".", undo)
        print(f"http://127.0.0.1:{server.getsockname()[1]}{record.details['board']}/", flush=True)
        report.note(f"this leads to {pod}, through the API server; Ctrl-C ends it")
        while True:
            threading.Thread(target=_carry, args=(api, pod, server.accept()[0]), daemon=True).start()


def _is_pending(record: Record) -> bool:
    return status.describe(record).record.state == "pending"


def _start_another(api: Api, record: Record, logdir: str, undo: contextlib.ExitStack) -> str:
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
