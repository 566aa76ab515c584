"""Finding out what an image has installed, without starting it.

Files are read first and the variables of NGC images second, since a later layer may have upgraded a package.
"""

import fnmatch
import posixpath
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass

from hvdctr.images.config import ImageConfig
from hvdctr.remote.squashfs.reader import Image


@dataclass(frozen=True)
class Software:
    tensorflow: str | None
    horovod: str | None
    pytorch: str | None
    jax: str | None
    cuda: str | None
    open_mpi: str | None
    sshd: bool
    ssh: bool


def survey(image: Image, config: ImageConfig) -> Software:
    env = config.environment
    path = _program_folders(config)
    prefixes = list(dict.fromkeys([*(posixpath.dirname(each.rstrip("/")) for each in path), "/usr/local", "/usr"]))
    libraries = env.get("PYTHONPATH", "").split(":")
    libraries += _matches(image, prefixes, "lib*", "python*", "*-packages")
    packages = [name for folder in filter(None, libraries) for name in image.names_in(folder)]
    missing = missing_ssh_programs(image, config)
    return Software(
        tensorflow=_package(packages, r"(?:nvidia_|intel_)?tensorflow(?:_cpu|_gpu|_cpu_aws)?")
        or env.get("TENSORFLOW_VERSION"),
        horovod=_package(packages, "(?:nvidia_)?horovod") or env.get("HOROVOD_VERSION"),
        pytorch=_package(packages, "torch") or env.get("PYTORCH_VERSION"),
        jax=_package(packages, "jax"),
        cuda=env.get("CUDA_VERSION")
        or _search(image, ["/usr/local/cuda/version.json"], r'"cuda"\s*:\s*\{[^}]*"version"\s*:\s*"([\w.]+)"')
        or _search(image, ["/usr/local/cuda/version.txt"], r"CUDA Version ([\w.]+)"),
        open_mpi=_open_mpi(image, [env.get("OPAL_PREFIX", "/nonexistent"), *prefixes]) or env.get("OPENMPI_VERSION"),
        sshd="sshd" not in missing,
        ssh="ssh" not in missing,
    )


def missing_ssh_programs(image: Image, config: ImageConfig) -> list[str]:
    path = _program_folders(config)
    places = {"sshd": [*path, "/usr/local/sbin", "/usr/sbin", "/sbin"], "ssh": path}
    return [name for name, folders in places.items() if not _has_program(image, folders, name)]


def has_mpirun(image: Image, config: ImageConfig) -> bool:
    return _has_program(image, _program_folders(config), "mpirun")


def _program_folders(config: ImageConfig) -> list[str]:
    return [folder for folder in config.environment["PATH"].split(":") if folder.startswith("/")]


def _matches(image: Image, folders: list[str], *patterns: str) -> list[str]:
    """The paths below these folders that have one name for each pattern."""
    for pattern in patterns:
        folders = [f"{each}/{name}" for each in folders for name in fnmatch.filter(image.names_in(each), pattern)]
    return folders


def _package(names: Iterable[str], project: str) -> str | None:
    pattern = re.compile(project + r"-(\d[\w.+!]*?)(?:-py[\w.-]+)?\.(?:dist-info|egg-info|egg)", re.IGNORECASE)
    return next((found[1] for name in names if (found := pattern.fullmatch(name))), None)


def _search(image: Image, paths: Iterable[str], pattern: str) -> str | None:
    for path in paths:
        if found := re.search(pattern, image.text(path) or ""):
            return ".".join(found.groups())
    return None


def _open_mpi(image: Image, prefixes: list[str]) -> str | None:
    header = r"OMPI_MAJOR_VERSION\s+(\d+)[\s\S]*?OMPI_MINOR_VERSION\s+(\d+)[\s\S]*?OMPI_RELEASE_VERSION\s+(\d+)"
    debian = r"(?m)^Package: openmpi-bin\nStatus: install ok installed\n(?:.+\n)*?Version: (?:\d+:)?([\d.]+)"
    headers = [f"{each}/include/mpi.h" for each in prefixes]
    return _search(image, headers, header) or _search(image, ["/var/lib/dpkg/status"], debian)


def _has_program(image: Image, folders: Iterable[str], name: str) -> bool:
    found = (image.find(f"{folder}/{name}") for folder in folders)
    return any(node and stat.S_ISREG(node.mode) and node.mode & 0o111 for node in found)
