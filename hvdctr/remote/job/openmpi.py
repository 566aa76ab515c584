"""What a container's Open MPI is like. Asking its programs would cost every launch a tenth of a second."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any, Dict, Mapping


def survey(environment: Mapping[str, str]) -> Dict[str, Any]:
    """Its major version, and the layers (oob, btl) to which its settings files give a list of excluded interfaces."""
    mpirun = Path(os.path.realpath(shutil.which("mpirun") or "/bin/mpirun"))
    prefix = environment.get("OPAL_PREFIX") or str(mpirun.parent.parent)
    files = [f"{folder}/openmpi-mca-params.conf" for folder in (f"{prefix}/etc", "/etc/openmpi")]
    excluding = set()
    for path in [*files, f"{environment.get('HOME', '')}/.openmpi/mca-params.conf"]:
        with contextlib.suppress(OSError):
            text = os.fsdecode(Path(path).read_bytes())
            excluding.update(re.findall(r"(?m)^\s*(oob|btl)_tcp_if_exclude\s*=", text))
    return {"open_mpi": 4 if mpirun.with_name("orted").exists() else 5, "excluding": sorted(excluding)}
