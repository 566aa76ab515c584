"""What a request leaves to the cluster: the names that it has given to its GPU runtime and its RDMA cards."""

from dataclasses import replace

from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.jobs.schedulers.k8s.api import Api
from hvdctr.jobs.schedulers.k8s.manifests import USUAL_RDMA, Manifest, Request, gpu_count

_GPU_RUNTIME = "nvidia"


def fitted(request: Request, api: Api) -> Request:
    """Where the user may not list the nodes, the request stays as it is."""
    placement, resources = dict(request.placement), dict(request.resources)
    finds_runtime = request.finds_runtime and gpu_count(request)
    nodes = api.nodes() if finds_runtime or request.finds_rdma else []
    if finds_runtime and _run_containerd(nodes) and _GPU_RUNTIME in api.runtime_classes():
        report.note(f"the pods get the RuntimeClass {_GPU_RUNTIME}; --runtime-class names another, or none")
        placement["runtimeClassName"] = _GPU_RUNTIME
    if request.finds_rdma and nodes:
        resources[_rdma_resource(nodes)] = resources.pop(USUAL_RDMA)
    return replace(request, placement=placement, resources=resources)


def _run_containerd(nodes: list[Manifest]) -> bool:
    """With CRI-O or Docker, the GPU Operator makes the class too, but gives the nodes no handler for it."""
    return {each["status"]["nodeInfo"]["containerRuntimeVersion"].partition(":")[0] for each in nodes} == {"containerd"}


def _rdma_resource(nodes: list[Manifest]) -> str:
    offers = (each["status"].get("allocatable", {}).items() for each in nodes)
    names = sorted({name for offer in offers for name, amount in offer if name.startswith("rdma/") and amount != "0"})
    if USUAL_RDMA in names:
        return USUAL_RDMA
    if len(names) != 1:
        fact = f"the cluster has several kinds of RDMA device: {', '.join(names)}"
        fix = f"name its resource with --device, as in --device {(names or [USUAL_RDMA])[0]}=1"
        raise UsageError(fact if names else "no node offers a resource whose name starts with rdma/", fix)
    report.note(f"--rdma asks for {names[0]}, which the nodes offer")
    return str(names[0])
