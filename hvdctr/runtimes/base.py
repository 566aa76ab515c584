"""The Runtime interface, and the description of a container that it is given."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from hvdctr.core.errors import UsageError
from hvdctr.remote.common.containers import Command, Node, Probe
from hvdctr.remote.common.facts import Gpu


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


def outer_first(mounts: Iterable[Mount]) -> list[Mount]:
    """The mounts in an order in which none hides another."""
    return sorted(mounts, key=lambda mount: mount.target.count("/"))


@dataclass(frozen=True)
class ContainerSpec:
    """A container on the host's network that runs one command, without the image's entrypoint."""

    name: str
    root: str  # a Docker image, or the folder of an unpacked tree
    command: tuple[str, ...]
    scratch: str  # the private folder on the host that will hold the command's files
    image_env: Mapping[str, str] = field(default_factory=dict)  # may reach argv, so no secrets
    home: str = "/"
    mounts: tuple[Mount, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    writable: bool = False  # its changes are thrown away
    owned: bool = False  # a Docker image whose files are the user's, as a tree's always are
    building: bool = False  # a writable tree, a pretended root, and nothing of the site's set-up
    unlimited_memlock: bool = True
    by_nvidia_runtime: bool = False  # in place of Docker's --gpus, which a toolkit in CDI mode refuses

    @property
    def ordered_mounts(self) -> list[Mount]:
        return outer_first(self.mounts)


class Runtime(Protocol):
    probe: Probe  # whether a host can use it
    image_form: str | None  # TREE or DOCKER_IMAGE; None if it starts no image
    has_own_overlay: bool = False  # for --writable; a TREE runtime that has none is given a throw-away tree
    takes_environment: bool = False  # in place of an image, its workers get what the user has active
    failures: Mapping[str, tuple[str, str]] = {}  # by words that it prints as it fails: their meaning, and the fix

    def command(self, spec: ContainerSpec, node: Node) -> Command: ...

    def runs_as_root(self, node: Node) -> bool:
        """Whether the user is root inside the container."""
        return node.uid == 0

    def retry(self, spec: ContainerSpec, said: str) -> ContainerSpec | None:
        """What to start instead of a container that failed with these words, if anything may do better."""
        return None
