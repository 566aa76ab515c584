"""The environment that the user has active here, for workers that have no image."""

import functools
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass

from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common import facts
from hvdctr.remote.job import container

# These describe this machine, this login or this allocation. The last line's cannot be set in a shell.
_NOT_SENT = re.compile(
    r"HOME|USER|LOGNAME|SHELL|MAIL|HOST(NAME)?|(OLD)?PWD|SHLVL|_|TMP(DIR)?|TEMP|DISPLAY|XAUTHORITY|KRB5CCNAME|STY"
    r"|(SSH|TMUX|DBUS|XDG_(RUNTIME|SESSION)|HVDCTR|SLURMD?|SRUN|PBS|LSB|SGE|PMI|OMPI_COMM|TORCHELASTIC)(_\w+)?"
    r"|(CUDA|ROCR|HIP|NVIDIA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|OMPI_MCA_(btl|oob)_tcp_if_\w+"
    r"|PMIX_(?!MCA_|(INSTALL_)?PREFIX)\w+|(LOCAL_|GROUP_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|TF_CONFIG"
    r"|E?UID|PPID|SHELLOPTS|BASHOPTS|BASH_VERSINFO|OPTIND"
)
_KINDS = {"VIRTUAL_ENV": "the virtual environment", "CONDA_PREFIX": "the conda environment"}
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


@dataclass(frozen=True)
class Environment:
    """Making one reads only variables. Its properties look at this machine's files."""

    variables: Mapping[str, str]

    @classmethod
    def active(cls) -> "Environment":
        return cls({name: value for name, value in os.environ.items() if not _NOT_SENT.fullmatch(name)})

    def _program(self, name: str) -> str | None:
        return shutil.which(name, path=self.variables.get("PATH"))

    @functools.cached_property
    def needed(self) -> dict[str, str]:
        """The paths that every host must have, each with what it is."""
        found = {path: title for name, title in _KINDS.items() if (path := self.variables.get(name))}
        folders = [each for name in _SEARCH_PATHS for each in self.variables.get(name, "").split(":")]
        for module in filter(None, self.variables.get("LOADEDMODULES", "").split(":")):
            # Nothing says which folders a module has added, but sites name them after the module and its version.
            named = (each for each in folders if all(part in each.lower() for part in module.lower().split("/")))
            found |= {each: f"the module {module}" for each in named if os.path.isdir(each)}
        for name in ("python3", "mpirun"):  # or a host would quietly run its own
            if (path := self._program(name)) and os.path.dirname(path) not in facts.SYSTEM_PATH.split(":"):
                found[os.path.abspath(path)] = f"your {name}"
        return found

    def require(self, missing: list[str]) -> None:
        """Refuse a host that lacks these paths, if one is needed."""
        if path := next((each for each in self.needed if each in missing), None):
            fix = "make it at that path there, or keep it in a folder that the hosts share; or use an --image"
            raise HvdctrError(f"it lacks {self.needed[path]}: there is no {path}", fix)

    @functools.cached_property
    def versions(self) -> dict[str, str] | None:
        """Those of Python and its packages. None for the system's Python, which the hosts need not have alike."""
        python = self._program("python3")
        if not python or not any(python.startswith(f"{self.variables.get(name)}/") for name in _KINDS):
            return None
        return container.installed(self.variables)
