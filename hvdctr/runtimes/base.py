"""What goes into a runtime, and what comes out."""

import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hvdctr.core.errors import UsageError


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str


@dataclass(frozen=True)
class Node:
    """A machine, as hvdctr.remote.common.facts found it."""

    runtime: str
    program: str
    user: str
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    architecture: str = "x86_64"
    rootless_docker: bool = False
    gpus: tuple[Gpu, ...] = ()
    gpu_problem: str | None = None
    cuda_visible_devices: str | None = None
    driver_files: Mapping[str, str] = field(default_factory=dict)
    rdma_devices: tuple[str, ...] = ()

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> "Node":
        fields = {name: tuple(value) if isinstance(value, list) else value for name, value in facts.items()}
        fields["gpus"] = tuple(Gpu(**gpu) for gpu in facts["gpus"])
        return cls(**fields)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> "Mount":
        source, *rest = text.split(":")
        mode = rest.pop().lower() if rest and rest[-1].lower() in ("ro", "rw") else "rw"
        if not source or len(rest) > 1 or (rest and not rest[0].startswith("/")):
            raise UsageError(f"{text!r} is not a mount", "write SRC, SRC:/DST or SRC:/DST:ro")
        source = os.path.abspath(os.path.expanduser(source))
        target = "/" + posixpath.normpath(rest[0] if rest else source).lstrip("/")
        if target == "/":
            raise UsageError(f"the mount {text!r} would hide the whole image", "mount it on a folder, as in /:/host")
        return cls(source, target, mode == "ro")

    def __str__(self) -> str:
        return f"{self.source}:{self.target}" + (":ro" if self.read_only else "")


@dataclass(frozen=True)
class ContainerSpec:
    """A container on the host's network that runs one command, without the image's entrypoint."""

    name: str
    root: str  # a Docker image, or the folder of an unpacked tree
    command: tuple[str, ...]
    scratch: str  # the private folder on the host in which Command.files will be
    image_env: Mapping[str, str] = field(default_factory=dict)  # may reach argv, so no secrets
    home: str = "/"
    mounts: tuple[Mount, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    building: bool = False  # a writable tree, a pretended root, and nothing of the site's set-up
    unlimited_memlock: bool = True
    by_nvidia_runtime: bool = False  # in place of Docker's --gpus, which a toolkit in CDI mode refuses

    @property
    def ordered_mounts(self) -> list[Mount]:
        """Outer folders first, so that no mount hides another."""
        return sorted(self.mounts, key=lambda mount: mount.target.count("/"))


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    inherit_env: bool = True
    files: Mapping[str, str] = field(default_factory=dict)  # to be written into the spec's scratch folder
    stop: tuple[str, ...] = ()  # ends the container, where killing the command's descendants does not
