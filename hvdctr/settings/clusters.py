"""Named clusters: job files without a command, which lie beneath a job's own settings."""

import os
import re
from pathlib import Path

from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.remote.common import folders
from hvdctr.settings import job_files
from hvdctr.settings.flags import Parsed, SchedulerFlags

PATH_VARIABLE = "HVDCTR_CLUSTER_PATH"
OF_ONE_JOB = ("name", "detach", "cluster")  # settings that a cluster cannot have
_ENDINGS = (".yaml", ".yml")


def own_file(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII) or name.lower().endswith(_ENDINGS):
        raise UsageError(f"{name!r} cannot name a cluster", "use up to 64 letters, digits and . _ -")
    return folders.config() / "clusters" / f"{name}.yaml"


def known() -> dict[str, Path]:
    """Each cluster's file. The user's own hide those in a team's folders."""
    shared = [Path(os.path.expanduser(each)) for each in os.environ.get(PATH_VARIABLE, "").split(":") if each]
    found: dict[str, Path] = {}
    for folder in (folders.config() / "clusters", *shared):
        for path in sorted(each for ending in _ENDINGS for each in folder.glob(f"[!.]*{ending}")):
            found.setdefault(path.stem, path)
    return found


def file_of(name: str) -> Path:
    """A name that has a / in it, or ends in .yaml, is the file's path."""
    if "/" in name or name.lower().endswith(_ENDINGS):
        return Path(os.path.expanduser(name))
    found = known()
    if path := found.get(name) or next((path for each, path in found.items() if each.lower() == name.lower()), None):
        return path
    fix = f"choose one of: {', '.join(found)}" if found else f"make it with `hvdctr clusters add {name} -H HOSTS`"
    raise HvdctrError(f"there is no cluster named {name!r}", fix)


def load(name: str, scheduler: SchedulerFlags | None = None) -> Parsed:
    path = file_of(name)
    settings = job_files.job_file(path, scheduler, "cluster file", "docs/clusters.md")
    if wrong := ["command"] if settings.command else [key for key in OF_ONE_JOB if key in settings]:
        raise HvdctrError(f"{path}: a cluster cannot have {wrong[0]}", "move it to a job file, or to the command line")
    return settings
