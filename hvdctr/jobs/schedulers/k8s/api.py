"""The API server, through the official client: plain manifests in and out, and its refusals as our errors."""

import contextlib
import json
import select
import socket
import ssl
import threading
from collections.abc import Iterator
from typing import Any

from hvdctr.core.errors import HvdctrError
from hvdctr.jobs.schedulers.k8s.manifests import CONTAINER, Manifest

try:
    from kubernetes import client, config, stream
    from urllib3.exceptions import HTTPError
    from websocket import ABNF, WebSocketException
except ImportError:
    raise HvdctrError("the Kubernetes client is not installed", "pip install 'hvdctr[k8s]'") from None

_SECONDS = (10, 60)  # to connect, and to be answered
_MPIJOB = {"group": "kubeflow.org", "version": "v2beta1", "plural": "mpijobs"}


class Refused(HvdctrError):
    def __init__(self, status: int, said: str) -> None:
        fix = "see its words above" if status not in (401, 403) else "see that kubectl may do this in the namespace"
        super().__init__("Kubernetes has refused the request", fix, detail=said)
        self.status = status


class _NotFound(Refused):
    """A refusal with the status 404."""


class Api:
    def __init__(self, kubeconfig: str | None, context: str | None, namespace: str | None) -> None:
        settings, own = client.Configuration(), "default"
        try:
            try:
                contexts, current = config.list_kube_config_contexts(kubeconfig)
            except config.ConfigException:
                if kubeconfig or context:
                    raise
                config.load_incluster_config(settings)
                with open("/var/run/secrets/kubernetes.io/serviceaccount/namespace") as file:
                    own = file.read()
            else:
                context = context or current["name"]
                config.load_kube_config(kubeconfig, context, settings)
                own = next(each for each in contexts if each["name"] == context)["context"].get("namespace", own)
        except Exception as error:  # a damaged file can make the client raise anything
            fix = "see that `kubectl get pods` works here, or name a file with --kubeconfig"
            raise HvdctrError("there is no usable Kubernetes configuration", fix, detail=str(error)) from None
        settings.retries = 1
        self.context, self.namespace = context, namespace or own
        self._client = client.ApiClient(settings)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        """Turn the client's exceptions into our errors."""
        try:
            yield
        except client.ApiException as error:
            said = error.body or error.reason
            with contextlib.suppress(ValueError, KeyError, TypeError):
                said = json.loads(said)["message"]
            kind = _NotFound if error.status == 404 else Refused
            raise kind(error.status, str(said)) from None
        except HTTPError as error:
            fact = f"the API server at {self._client.configuration.host} does not answer"
            raise HvdctrError(fact, "see that `kubectl get pods` works here", detail=str(error)) from None

    def _request(self, verb: str, kind: str, timeout: tuple[int, int] | None = _SECONDS, **arguments: Any) -> Any:
        """Call the client's VERB_namespaced_KIND method, and return its HTTP response unread."""
        group: Any
        if kind == "MPIJob":
            group, noun, arguments = client.CustomObjectsApi, "custom_object", arguments | _MPIJOB
            verb = "get" if verb == "read" else verb
        else:
            group, noun = client.BatchV1Api if kind == "Job" else client.CoreV1Api, kind.lower()
        method = getattr(group(self._client), f"{verb}_namespaced_{noun}")
        answer = method(namespace=self.namespace, _preload_content=False, _request_timeout=timeout, **arguments)
        if answer.status >= 400:
            raise client.ApiException(http_resp=answer)
        return answer

    def _call(self, verb: str, kind: str, **arguments: Any) -> Manifest:
        with self._translated():
            return dict(json.loads(self._request(verb, kind, **arguments).data))

    def create(self, manifest: Manifest, trial: bool = False) -> Manifest:
        dry_run = "All" if trial else None
        return self._call("create", manifest["kind"], body=manifest, field_validation="Strict", dry_run=dry_run)

    def read(self, kind: str, name: str) -> Manifest | None:
        with contextlib.suppress(_NotFound):
            return self._call("read", kind, name=name)
        return None

    def select(self, kind: str, **selectors: str) -> list[Manifest]:
        return list(self._call("list", kind, **selectors)["items"])

    def adopt(self, manifest: Manifest, owner: Manifest) -> None:
        """Give an object an owner, so that `kubectl delete` of the owner removes it too."""
        patch = [{"op": "add", "path": "/metadata/ownerReferences", "value": [reference_to(owner)]}]
        self._call("patch", manifest["kind"], name=manifest["metadata"]["name"], body=patch)

    def delete(self, kind: str, name: str) -> None:
        with contextlib.suppress(_NotFound):
            self._call("delete", kind, name=name, propagation_policy="Background")

    def has_operator(self) -> bool:
        """Whether the MPI Operator is installed, and the user may list its jobs."""
        try:
            self._call("list", "MPIJob", limit=1)
        except Refused as error:
            if error.status not in (403, 404):
                raise
            return False
        return True

    def runtime_classes(self) -> list[str]:
        return [each["metadata"]["name"] for each in self._list_of_the_cluster(client.NodeV1Api, "runtime_class")]

    def nodes(self) -> list[Manifest]:
        return self._list_of_the_cluster(client.CoreV1Api, "node")

    def _list_of_the_cluster(self, group: Any, noun: str) -> list[Manifest]:
        """Nothing, if the user may not list these."""
        with contextlib.suppress(Refused), self._translated():
            answer = getattr(group(self._client), f"list_{noun}")(_preload_content=False, _request_timeout=_SECONDS)
            return list(json.loads(answer.data).get("items", []))
        return []

    def log(self, pod: str, tail: int | None, follow: bool) -> Iterator[bytes]:
        timeout = None if follow else _SECONDS
        with self._translated():
            answer = self._request(
                "read", "pod_log", timeout, name=pod, container=CONTAINER, follow=follow, tail_lines=tail
            )
            yield from answer.stream(1 << 16)

    def connect(self, pod: str, port: int) -> socket.socket:
        """Connect to a pod's port through the API server. portforward modifies its client, so it gets a new one."""
        core = client.CoreV1Api(client.ApiClient(self._client.configuration))
        with self._translated():
            forward = stream.portforward(
                core.connect_get_namespaced_pod_portforward, pod, self.namespace, ports=str(port)
            )
        link: socket.socket = forward.socket(port)
        return link

    def execute(self, pod: str, command: list[str]) -> socket.socket:
        """Run a command in a pod. The returned socket is its stdin and stdout."""
        core = client.CoreV1Api(client.ApiClient(self._client.configuration))
        how = {"container": CONTAINER, "command": command, "stdin": True, "stdout": True, "_preload_content": False}
        try:
            far = stream.stream(core.connect_get_namespaced_pod_exec, pod, self.namespace, **how).sock
        except client.ApiException as error:
            fix = f"see that `kubectl exec {pod} -- true` works: it needs the right to create pods/exec"
            said = str(error.reason).partition(" -+-+- ")[0]
            raise HvdctrError("Kubernetes has refused to enter the pod", fix, pod, said) from None
        ours, theirs = socket.socketpair()
        threading.Thread(target=_carry, args=(ours, far), daemon=True).start()
        return theirs


def _carry(near: socket.socket, far: Any) -> None:
    """Each message on the WebSocket starts with its channel's number: 0 for stdin, and 1 for stdout."""
    with near, contextlib.closing(far), contextlib.suppress(OSError, WebSocketException):
        while far.connected:
            is_buffered = isinstance(far.sock, ssl.SSLSocket) and far.sock.pending()
            if is_buffered or far.sock in select.select([near, far.sock], [], [])[0]:
                kind, data = far.recv_data(control_frame=True)
                if kind == ABNF.OPCODE_BINARY and data[:1] == b"\1":
                    near.sendall(data[1:])
            elif data := near.recv(1 << 15):
                far.send_binary(b"\0" + data)
            else:
                return


def reference_to(owner: Manifest) -> Manifest:
    metadata = owner["metadata"]
    return {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"]}
