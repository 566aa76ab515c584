"""The ways to name an image's source."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from hvdctr.core.errors import HvdctrError, UsageError

DOCKER_HUB = "registry-1.docker.io"
NGC = "nvcr.io"
_FORMS = (
    "write REGISTRY/NAME:TAG, docker://REGISTRY#NAME:TAG, ngc:23.03-tf1, dockerd://NAME:TAG, "
    "or the path of a SIF file, an archive or an OCI folder"
)
_LONGEST = 4096
_IN_NO_PATH = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")  # the surrogates between these stand for raw bytes
_HOST = re.compile(r"(?:[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?|\[[0-9a-f:]+\])(?::(?P<port>[0-9]{1,5}))?")
_COMPONENT = re.compile(r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*")
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
_FILE_ENDING = re.compile(r"\.(sqsh|squashfs|sif|simg|tar|tgz|tzst|txz|gz|zst|xz|bz2)$", re.IGNORECASE)


@dataclass(frozen=True)
class RegistryImage:
    registry: str
    repository: str
    tag: str | None = None
    digest: str | None = None
    user: str | None = None

    @property
    def version(self) -> str:
        return self.digest or self.tag or "latest"

    @property
    def file_name(self) -> str:
        """The name that `enroot import` gives."""
        short = self.repository.removeprefix("library/") if self.registry == DOCKER_HUB else self.repository
        return f"{short.replace('/', '+')}+{self.version}.sqsh"

    def __str__(self) -> str:
        """As Docker writes it."""
        registry = "docker.io" if self.registry == DOCKER_HUB else self.registry
        tag = f":{self.tag or 'latest'}" if self.tag or not self.digest else ""
        return f"{registry}/{self.repository}{tag}" + (f"@{self.digest}" if self.digest else "")


@dataclass(frozen=True)
class DaemonImage:
    name: str

    @property
    def file_name(self) -> str:
        return re.sub("[:/]", "+", self.name) + ".sqsh"

    def __str__(self) -> str:
        return f"dockerd://{self.name}"


@dataclass(frozen=True)
class FileImage:
    """An archive, an OCI folder, a squashfs file or a SIF file. `name` chooses among several images in it."""

    path: Path
    name: str | None = None

    @property
    def file_name(self) -> str:
        stem = _FILE_ENDING.sub("", _FILE_ENDING.sub("", os.path.basename(os.path.abspath(self.path))))
        return re.sub("[:/]", "+", self.name or stem) + ".sqsh"

    def __str__(self) -> str:
        return os.path.basename(os.path.abspath(self.path)) + (f":{self.name}" if self.name else "")


Reference = RegistryImage | DaemonImage | FileImage


def parse(text: str, folder: Path = Path()) -> Reference:
    """The source that a user's text names. Paths are relative to `folder`."""
    text = text.strip()
    if not text or len(text) > _LONGEST:
        raise UsageError("the image's name is empty, or far too long", _FORMS)
    if _IN_NO_PATH.search(text):
        raise UsageError("the image's name holds a NUL, or half a character", _FORMS)
    scheme, _, rest = text.partition(":")
    scheme = scheme.lower()
    if scheme == "docker" and rest.startswith("//"):
        return parse_registry(rest[2:])
    if scheme in ("dockerd", "docker-daemon") and rest:
        name = rest.removeprefix("//")
        if not re.fullmatch(r"\w[\w./:@-]*", name, re.ASCII) or ".." in name:
            raise UsageError(f"{name!r} is not the name of a Docker image", "`docker images` lists them")
        return DaemonImage(name)
    if scheme in ("docker-archive", "oci", "oci-archive") and rest:
        return _file(rest.removeprefix("//"), folder)
    if scheme == "ngc" and rest:
        if found := re.fullmatch(r"(\d\d\.\d\d)-(pytorch|jax)(?:-py3)?(.*)", rest.lower()):
            return parse_registry(f"{NGC}/nvidia/{found[2]}:{found[1]}-py3{found[3]}")
        tag = re.sub(r"^(\d\d\.\d\d-tf[12])$", r"\1-py3", rest.lower())
        return parse_registry(f"{NGC}/nvidia/tensorflow:{tag}")
    if os.path.exists(folder / os.path.expanduser(text)) or text.startswith((".", "/", "~")):
        return _file(text, folder)
    if rest.startswith("//"):
        raise UsageError(f"{scheme}:// is not a kind of image source", _FORMS)
    return _file(text, folder) if _FILE_ENDING.search(text.partition(":")[0]) else parse_registry(text)


def _file(text: str, folder: Path) -> FileImage:
    """PATH or PATH:NAME. Both may hold colons, so the longest path that exists decides."""
    text = os.path.expanduser(text)
    colons = [at for at, character in enumerate(text) if character == ":"]
    for end in [len(text), *reversed(colons)]:
        if end and os.path.exists(folder / text[:end]):
            return FileImage(folder / text[:end], text[end + 1 :] or None)
    fix = "check the path; `hvdctr images list` shows stored images"
    raise HvdctrError(f"there is no image at {folder / text}", fix)


def parse_registry(text: str) -> RegistryImage:
    """[USER@][REGISTRY# or REGISTRY/]NAME[:TAG][@DIGEST]"""

    def refuse(problem: str) -> UsageError:
        return UsageError(f"{rest!r} is not an image's name: {problem}", _FORMS)

    rest, digest = text, None
    if found := re.search(r"@(sha\d+:[^@/#]*)$", rest):
        rest, digest = rest[: found.start()], found[1]
    user, _, rest = rest.rpartition("@")
    if ":" in user:
        raise UsageError("a password has no place in an image's name", "use `docker login`, or set NGC_API_KEY")
    if digest and not DIGEST.fullmatch(digest):
        raise refuse("a digest is sha256: and 64 hexadecimal digits")
    registry, separator, name = rest.partition("#" if "#" in rest else "/")
    if not separator or (separator == "/" and not re.search(r"[.:]|^localhost$", registry, re.IGNORECASE)):
        registry, name = DOCKER_HUB, rest
    registry = registry.lower()
    host = _HOST.fullmatch(registry)
    if not host or ".." in registry or not 0 < int(host["port"] or 1) < 65536:
        raise refuse(f"{registry!r} is not a registry's address")
    repository, colon, tag = name.partition(":")
    if len(repository) > 255 or not all(map(_COMPONENT.fullmatch, repository.split("/"))):
        raise refuse("a name is made of lower-case letters and digits, joined by . _ - or /")
    if not digest and DIGEST.fullmatch(tag):  # enroot takes NAME:sha256:…, and writes it so in /etc/rc
        tag, digest = "", tag
    elif colon and not _TAG.fullmatch(tag):
        raise refuse("a tag is made of letters, digits, . _ and -")
    if registry in ("docker.io", "index.docker.io", DOCKER_HUB):
        registry, repository = DOCKER_HUB, repository if "/" in repository else f"library/{repository}"
    return RegistryImage(registry, repository, tag or None, digest, user or None)
