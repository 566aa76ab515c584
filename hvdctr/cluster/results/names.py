"""A result has three names: in the job's own folder on its host, as a path there, and in the folder here."""

import posixpath

from hvdctr.cluster.results.records import HostResults, JobResults
from hvdctr.core.report import printable
from hvdctr.remote.common.files import is_within
from hvdctr.remote.host.jobfolder import CODE, HOME, WORK, is_cache

HOME_FOLDER = "container-home"  # where the container's ~ arrives


def is_sound(name: str) -> bool:
    """Whether a name that a host has given stays inside the job's folder."""
    return is_within(name, WORK, CODE, HOME) and {"", ".", ".."}.isdisjoint(name.split("/")) and "\0" not in name


def local(name: str, job: JobResults) -> str:
    part, _, rest = name.partition("/")
    return posixpath.normpath(posixpath.join({WORK: "", CODE: job.code, HOME: HOME_FOLDER}[part], rest))


def on_host(name: str, job: JobResults, host: HostResults) -> str:
    is_watched = host.watched and is_within(name, WORK)
    return job.folder + name.removeprefix(WORK) if is_watched else f"{host.path}/{name}"


def shown(local_name: str) -> str:
    """A result as its job knew it, in a form that cannot steer the terminal."""
    return printable("~" + local_name.removeprefix(HOME_FOLDER) if is_within(local_name, HOME_FOLDER) else local_name)


def pattern(text: str, folder: str) -> str:
    """Read a path of --collect or --path. Raises ValueError, which says what is wanted."""
    if is_within(text, "~"):
        text = HOME_FOLDER + text[1:]
    path = posixpath.normpath(posixpath.join(folder, text))
    if not text or not is_within(path, posixpath.normpath(folder)):
        raise ValueError("a path inside the job's folder, or '~/PATH' in quotes for the container's home")
    name = posixpath.relpath(path, folder)
    if is_cache(HOME + name.removeprefix(HOME_FOLDER) if is_within(name, HOME_FOLDER) else f"{WORK}/{name}"):
        raise ValueError("a path outside the caches, such as ~/.cache and ~/.keras, which are not kept")
    return name
