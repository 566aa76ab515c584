"""What a container's Open MPI is like. Asking its programs would cost every launch a tenth of a second."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import List, Mapping


def _mpirun() -> Path:
    return Path(os.path.realpath(shutil.which("mpirun") or "/bin/mpirun"))


def major_version() -> int:
    return 4 if _mpirun().with_name("orted").exists() else 5


def excluding(environment: Mapping[str, str]) -> List[str]:
    """The layers (oob, btl) to which the settings files give a list of excluded interfaces."""
    prefix = environment.get("OPAL_PREFIX") or str(_mpirun().parent.parent)
    files = [f"{folder}/openmpi-mca-params.conf" for folder in (f"{prefix}/etc", "/etc/openmpi")]
    layers = set()
    for path in [*files, f"{environment.get('HOME', '')}/.openmpi/mca-params.conf"]:
        with contextlib.suppress(OSError):
            text = os.fsdecode(Path(path).read_bytes())
            layers.update(re.findall(r"(?m)^\s*(oob|btl)_tcp_if_exclude\s*=", text))
    return sorted(layers)
