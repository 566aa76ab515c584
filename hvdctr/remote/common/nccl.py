"""NCCL's configuration files. It reads the user's and then the system's, and a variable beats both."""

import contextlib
import os
from pathlib import Path
from typing import Dict, Mapping

USERS_FILE = ".nccl.conf"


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
