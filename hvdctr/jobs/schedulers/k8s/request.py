"""What the user asks of a job on Kubernetes."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hvdctr.cluster.gitsource import Source
from hvdctr.launch.placement import Placement
from hvdctr.launch.spec import JobSpec


@dataclass(frozen=True)
class Volume:
    kind: str  # claim, host, or file: one of this machine's, whose text is `source`
    source: str
    target: str
    read_only: bool = False


@dataclass(frozen=True)
class Request:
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
    gang: bool = False
    queue: str | None = None
    clean_policy: str = "All"
    retry: int = 0
    start_timeout: int = 3600  # pulling an NGC image alone takes minutes
    host_timeout: int = 20

    @property
    def workers(self) -> int:
        return len(self.placements)
