"""An image's settings, and what it records about itself."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from hvdctr.images import limits

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OCI_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def oci_architecture(machine: str | None = None) -> str:
    """The name that images use for a kind of processor, by default this machine's."""
    machine = machine or os.uname().machine
    return _OCI_ARCHITECTURES.get(machine, machine)


class ImageConfig(BaseModel, frozen=True):
    architecture: str = ""
    env: dict[str, str] = {}
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    workdir: str = ""
    volumes: tuple[str, ...] = ()
    labels: dict[str, str] = {}
    user: str = ""

    @classmethod
    def from_oci(cls, settings: Mapping[str, Any] | None, architecture: str) -> "ImageConfig":
        """From the `config` member of an OCI or Docker image configuration. Raises ValueError on a malformed one."""
        given = {key: value for key, value in (settings or {}).items() if value}
        try:
            if "\0" in (workdir := given.get("WorkingDir", "")) or len(workdir) > limits.PATH_BYTES:
                raise ValueError("no folder can have that name")
            return cls(
                architecture=architecture,
                env=dict(entry.split("=", 1) for entry in given.get("Env", ()) if "=" in entry[1:]),
                entrypoint=given.get("Entrypoint", ()),
                cmd=given.get("Cmd", ()),
                workdir=workdir,
                volumes=tuple(sorted(given.get("Volumes", ()))),
                labels=given.get("Labels", {}),
                user=given.get("User", ""),
            )
        except (TypeError, AttributeError) as error:
            raise ValueError(error) from None

    @property
    def environment(self) -> dict[str, str]:
        """The variables that a container starts with."""
        return {"PATH": DEFAULT_PATH, **self.env}

    @property
    def exec_lines(self) -> str:
        """The end of a shell script that runs the entrypoint on its arguments, or else on the default command."""
        default = self.cmd if self.entrypoint or self.cmd else ("/bin/sh",)
        return f'[ $# -gt 0 ] || set -- {shlex.join(default)}\nexec {shlex.join(self.entrypoint)} "$@"'


class ImageInfo(BaseModel, frozen=True):
    source: str = ""
    digest: str = ""  # of the manifest where there is one, else of the configuration
    config: ImageConfig = ImageConfig()
