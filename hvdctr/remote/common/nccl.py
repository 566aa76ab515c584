"""NCCL's configuration files. It reads the user's and then the system's, and a variable beats both."""

import contextlib
import os
from pathlib import Path
from typing import Dict, Mapping, NamedTuple

USERS_FILE = ".nccl.conf"
_NAMING_A_FILE = ("NCCL_TOPO_FILE", "NCCL_GRAPH_FILE")


def configured(environment: Mapping[str, str]) -> Dict[str, str]:
    """What the files set here. The first value of a name counts."""
    users = environment.get("NCCL_CONF_FILE") or os.path.join(environment.get("HOME", "/"), USERS_FILE)
    found: Dict[str, str] = {}
    for path in (users, "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            for line in os.fsdecode(Path(path).read_bytes()).splitlines():
                name, equals, value = line.partition("=")
                if equals and not name.startswith("#"):
                    found.setdefault(name, value)
    return found


class OfHost(NamedTuple):
    """A host's settings, as far as they can hold in a container."""

    settings: Mapping[str, str] = {}
    files: Mapping[str, str] = {}  # the text of each file that NCCL is to read, by the setting that names it


def of_host() -> OfHost:
    """Without the host's plugins and paths, since NCCL fails to start if they are missing."""
    settings, files = {}, {}
    for name, value in configured(os.environ).items():
        is_plugin = name.endswith("_PLUGIN") or (name == "NCCL_NET" and value.lower() not in ("ib", "socket"))
        if name in _NAMING_A_FILE:
            with contextlib.suppress(OSError):
                files[name] = os.fsdecode(Path(value).read_bytes())
        elif not is_plugin and not value.startswith("/"):
            settings[name] = value
    return OfHost(settings, files)
