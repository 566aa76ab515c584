"""What a request leaves to the cluster: the names that it has given to its GPU runtime and its RDMA cards."""

from dataclasses import replace

from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.jobs.schedulers.k8s.api import Api
from hvdctr.jobs.schedulers.k8s.manifests import USUAL_RDMA, Request, gpu_count

_GPU_RUNTIME = "nvidia"


def fitted(request: Request, api: Api) -> Request:
    """Where the user may not look these up, the request stays as it is."""
    placement, resources = dict(request.placement), dict(request.resources)
    if gpu_count(request) and "runtimeClassName" not in placement and _GPU_RUNTIME in api.runtime_classes():
        placement["runtimeClassName"] = _GPU_RUNTIME
    if request.finds_rdma and (names := sorted(x for x in api.node_resources() if x.startswith("rdma/"))):
        if USUAL_RDMA not in names and names[1:]:
            fix = f"choose with --device, as in --device {names[0]}=1"
            raise UsageError(f"the cluster has several kinds of RDMA device: {', '.join(names)}", fix)
        if USUAL_RDMA not in names:
            report.note(f"--rdma asks for {names[0]}, which the nodes offer")
            resources[names[0]] = resources.pop(USUAL_RDMA)
    return replace(request, placement=placement, resources=resources)
