"""Finding the user's login for a registry: NGC_API_KEY, then enroot's file, then Docker's settings."""

import base64
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hvdctr.core import programs, report
from hvdctr.core.errors import HvdctrError
from hvdctr.core.textfiles import read_text
from hvdctr.images.sources.reference import DOCKER_HUB, NGC, RegistryImage

_HELPER_SECONDS = 60
_HUB_IN_DOCKER = "https://index.docker.io/v1/"
_HUB_NAMES = (DOCKER_HUB, "index.docker.io", "docker.io", "auth.docker.io")
IDENTITY_TOKEN_USER = "<token>"  # Docker's mark for a secret that is an OAuth refresh token


@dataclass(frozen=True)
class Login:
    user: str
    secret: str = field(repr=False)
    origin: str  # where it was found, for messages


def find(image: RegistryImage) -> Login | None:
    key = os.environ.get("NGC_API_KEY", "").strip()
    if key and image.registry == NGC:
        return Login("$oauthtoken", key, "NGC_API_KEY")
    return _from_enroot(image) or _from_docker(image)


def docker_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def _names(registry: str) -> tuple[str, ...]:
    return _HUB_NAMES if registry == DOCKER_HUB else (registry,)


def _enroot_folder() -> Path:
    """ENROOT_CONFIG_PATH, which a site may also set in enroot.conf, as a line for the shell to expand."""
    if os.environ.get("ENROOT_CONFIG_PATH"):
        return Path(os.environ["ENROOT_CONFIG_PATH"])
    named = os.environ.get("ENROOT_SYSCONF_PATH")
    for folder in map(Path, [named] if named else ["/etc/enroot", "/usr/local/etc/enroot"]):
        for path in [folder / "enroot.conf", *sorted(folder.glob("enroot.conf.d/*.conf"))]:
            text = read_text(path, "enroot configuration") if os.access(path, os.R_OK) else ""
            if found := re.search(r"(?m)^[ \t]*ENROOT_CONFIG_PATH[ \t=]+(.+)$", text):
                return Path(_expanded(found[1]))
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "enroot"


def _from_enroot(image: RegistryImage) -> Login | None:
    path = _enroot_folder() / ".credentials"
    if not path.is_file():
        return None
    hosts = (*_names(image.registry), re.sub(r":\d+$", "", image.registry))  # enroot leaves the port out
    text = re.sub(r"(?m)^[^\S\n]*#.*$", "", read_text(path, "credentials file"))
    entry = r'(?<!\S)machine\s+(\S+)\s+login\s+(\S+)\s+password\s+(?!machine\s)(\$.*|"[^"\n]*"|\S+)'
    entries = re.findall(entry, text, re.IGNORECASE)
    named = {host.lower() for host in re.findall(r"(?<!\S)machine\s+(\S+)", text, re.IGNORECASE)}
    for host in named.intersection(hosts) - {host.lower() for host, _, _ in entries}:
        report.warn(f"the entry for {host} in {path} cannot be read", f"write: machine {host} login USER password KEY")
    for host, user, secret in entries:
        if host.lower() in hosts and image.user in (None, user):
            secret = _expanded(secret) if secret.startswith("$") else re.sub(r'^"(.*)"$', r"\1", secret)
            if secret:
                return Login(user, secret, str(path))
            report.warn(f"the password for {host} in {path} expands to nothing", "set the variable that it names")
    return None


def _expanded(text: str) -> str:
    """As in enroot, a shell expands a password that starts with $, so that it can be a variable or a command."""
    return _output(["/bin/sh"], f'set -f\nset -- {text}\nprintf %s "$*"\n').stdout


def _from_docker(image: RegistryImage) -> Login | None:
    path = docker_folder() / "config.json"
    if not path.is_file():
        return None
    try:
        settings = json.loads(read_text(path, "Docker configuration").strip() or "{}")
        helper = _entry(settings.get("credHelpers"), image.registry) or settings.get("credsStore")
        login = _from_helper(helper, image.registry) if helper else None
        login = login or _from_entry(_entry(settings.get("auths"), image.registry) or {}, path)
    except json.JSONDecodeError as error:
        raise HvdctrError(
            f"{path}, line {error.lineno}: this is not JSON", "mend it, or `docker login` again"
        ) from None
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise HvdctrError(f"the login for {image.registry} in {path} is malformed", "`docker login` again") from None
    return login if login and image.user in (None, login.user) else None


def _entry(table: dict[str, Any] | None, registry: str) -> Any:
    """A registry's value in one of Docker's tables, whose keys are host names or whole URLs."""
    hosts = {re.sub(r"^https?://", "", key.lower()).partition("/")[0]: value for key, value in (table or {}).items()}
    return next((hosts[name] for name in _names(registry) if name in hosts), None)


def _from_entry(entry: dict[str, str], path: Path) -> Login | None:
    if entry.get("identitytoken"):
        return Login(IDENTITY_TOKEN_USER, entry["identitytoken"], str(path))
    if entry.get("auth"):
        user, secret = base64.b64decode(entry["auth"]).decode().rstrip("\r\n").split(":", 1)
        return Login(user, secret, str(path))
    return Login(entry.get("username", ""), entry["password"], str(path)) if entry.get("password") else None


def _from_helper(name: str, registry: str) -> Login | None:
    program = f"docker-credential-{name}"
    try:
        done = _output([program, "get"], _HUB_IN_DOCKER if registry == DOCKER_HUB else registry)
    except OSError as error:
        report.warn(f"Docker's settings name {program}, which cannot be run: {error.strerror}")
        return None
    if done.status:
        said = (done.stdout + done.stderr).strip()
        if "not found" not in said.lower():
            report.warn(f"{program} failed: {said[:200]}")
        return None
    try:
        answer = json.loads(done.stdout)
        return Login(str(answer["Username"]), str(answer["Secret"]), program) if answer["Secret"] else None
    except (ValueError, KeyError, TypeError):
        raise HvdctrError(f"{program} gave no login that can be read", "`docker login` again") from None


def _output(argv: list[str], given: str) -> programs.Finished:
    try:
        done = programs.run(argv, given, _HELPER_SECONDS)
        done.stdout.encode()  # fails on bytes that were not text
    except UnicodeEncodeError:
        raise HvdctrError(f"{argv[0]} gave a password that is not text", "try it by hand") from None
    except TimeoutError:
        raise HvdctrError(f"{argv[0]} gave no password within {_HELPER_SECONDS} s", "try it by hand") from None
    return done
