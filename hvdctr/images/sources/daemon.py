"""The Docker daemon, through its SDK."""

import contextlib
import json
import os
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import docker
import docker.errors
import docker.utils
import requests.exceptions

from hvdctr.core.errors import HvdctrError
from hvdctr.images import limits
from hvdctr.images.source import CHUNK, Layer, Source
from hvdctr.images.sources import archive, credentials, manifests
from hvdctr.images.sources.manifests import Configuration, Platform
from hvdctr.images.sources.reference import DaemonImage, RegistryImage

_SILENT_SECONDS = 3600  # the daemon says nothing while it saves or commits a large image


class NoDaemon(HvdctrError):
    """There is no Docker daemon that this user can reach."""


@contextlib.contextmanager
def connected() -> Iterator[docker.APIClient]:
    """Connect to the daemon. Inside the `with` block, the SDK's exceptions become our errors."""
    try:
        api = docker.APIClient(version="auto", timeout=20, **_endpoint())
    except docker.errors.DockerException as error:
        denied = "Permission denied" in str(error)
        raise NoDaemon(
            "you may not use the Docker daemon" if denied else "cannot reach the Docker daemon",
            "ask an administrator to add you to the docker group" if denied else "start Docker, or check DOCKER_HOST",
        ) from None
    api.timeout = _SILENT_SECONDS
    try:
        with api:
            yield api
    except docker.errors.APIError as error:
        raise HvdctrError(f"Docker refused: {error.explanation or error}") from None
    except (docker.errors.DockerException, requests.exceptions.RequestException) as error:
        raise HvdctrError("talking to the Docker daemon failed", "see that it still runs", detail=str(error)) from None


def _endpoint() -> dict[str, Any]:
    """The daemon that the docker command would use: DOCKER_HOST's, or else the current context's."""
    given: dict[str, Any] = dict(docker.utils.kwargs_from_env())
    if "base_url" in given:
        return given
    context = docker.ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT"))
    if context is None or context.Name == "default":
        return {}
    return {"base_url": context.Host, "tls": context.TLSConfig or False}


def inspect(api: docker.APIClient, name: str) -> dict[str, Any] | None:
    with contextlib.suppress(docker.errors.NotFound):
        return dict(api.inspect_image(name))
    return None


def has_image(name: str) -> bool:
    with contextlib.suppress(HvdctrError), connected() as api:
        return inspect(api, name) is not None
    return False


def existing(api: docker.APIClient, name: str) -> dict[str, Any]:
    found = inspect(api, name)
    if found is None:
        raise HvdctrError(f"Docker has no image {name}", "`docker images` lists the ones that it has")
    return found


def pull(api: docker.APIClient, image: RegistryImage) -> None:
    login = credentials.find(image)
    auth = None
    if login and login.user == credentials.IDENTITY_TOKEN_USER:
        auth = {"identitytoken": login.secret}
    elif login:
        auth = {"username": login.user, "password": login.secret}
    repository = str(image).partition("/")[0] + "/" + image.repository
    fix = "check the name and the tag, your login, and the daemon's own proxy settings"
    try:
        for _ in checked(api.pull(repository, image.version, stream=True, decode=True, auth_config=auth), "pull", fix):
            pass
    except docker.errors.APIError as error:
        raise HvdctrError(f"Docker could not pull {image}", fix, detail=str(error.explanation)) from None


def checked(events: Iterable[dict[str, Any]], action: str, fix: str) -> Iterator[dict[str, Any]]:
    """The daemon reports a late failure as one more event."""
    for event in events:
        if "error" in event:
            raise HvdctrError(f"Docker's {action} failed: {event['error'].strip()}", fix)
        yield event


@contextlib.contextmanager
def opened(image: DaemonImage, platform: Platform | None) -> Iterator[Source]:
    """`docker save` is slow, so the image is saved only when a layer turns out not to be cached."""
    with connected() as api, contextlib.ExitStack() as stack:
        found = existing(api, image.name)
        diff_ids = found["RootFS"].get("Layers") or []
        document = {"os": found["Os"], "architecture": found["Architecture"], "config": found["Config"]}
        raw = json.dumps(document | {"rootfs": {"diff_ids": diff_ids}}).encode()
        configuration = manifests.decode(Configuration, raw, f"the configuration of {image}")
        saved: dict[str, Layer] = {}
        saving = threading.Lock()

        def save() -> Iterator[bytes]:
            yield from api.get_image(found["Id"], CHUNK)

        def read(diff_id: str) -> Iterator[bytes]:
            with saving:
                if not saved:
                    files = stack.enter_context(archive.spooled(save(), str(image), found["Size"], limits.STREAM_BYTES))
                    saved.update({layer.key: layer for layer in archive.read(files, str(image), None, None).layers})
            return saved[diff_id].read()

        share = found["Size"] // max(len(diff_ids), 1)  # the daemon does not tell each layer's size
        layers = (Layer(each, share, partial(read, each), None, each, compressed=False) for each in diff_ids)
        yield Source(configuration.info(str(image), found["Id"], platform), tuple(layers))
