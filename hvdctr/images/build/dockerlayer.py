"""A step's layer, read from its container. Docker gives layers only with `docker save`, which writes all of them."""

import contextlib
import os
import posixpath
import tarfile
from collections.abc import Iterator
from typing import IO

import docker

from hvdctr.remote.common.files import is_within

_CHANGED, _ADDED, _DELETED = range(3)
_MOST_REQUESTS = 300  # beyond that, saving the image is quicker
# Mounted into the container, so that what is read there is not the layer's.
_MOUNTED = ("/dev", "/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")


def write(api: docker.APIClient, container: str, committed: str, stream: IO[bytes]) -> bool:
    """Write what has changed in a stopped container, as a layer. Returns whether that is the committed image's last.

    `docker diff` overlooks a file that has kept its size, and the second of its time. The layer's size shows that.
    """
    changes = {each["Path"]: each["Kind"] for each in api.diff(container) or []}
    tops = sorted(path for path in changes if changes.get(posixpath.dirname(path)) not in (_ADDED, _DELETED))
    if len(tops) > _MOST_REQUESTS or api.inspect_container(container)["Mounts"]:
        return False
    size = 0
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.PAX_FORMAT) as layer:
        for path in (each for each in tops if not is_within(each, *_MOUNTED)):
            above, name = posixpath.split(path[1:])
            if changes[path] == _DELETED:
                layer.addfile(tarfile.TarInfo(posixpath.join(above, f".wh.{name}")))
                continue
            with _archive(api, container, path) as archive:
                for member in archive:
                    content = archive.extractfile(member) if member.isreg() else None
                    member.name = posixpath.join(above, member.name)
                    member.linkname = posixpath.join(above, member.linkname) if member.islnk() else member.linkname
                    member.pax_headers = {key: value for key, value in member.pax_headers.items() if "xattr" in key}
                    layer.addfile(member, content)
                    size += len(os.fsencode(member.linkname)) if member.issym() else member.size
                    if changes[path] == _CHANGED:  # of a folder, only itself
                        break
    return bool(size == api.history(committed)[0]["Size"])


@contextlib.contextmanager
def _archive(api: docker.APIClient, container: str, path: str) -> Iterator[tarfile.TarFile]:
    """The SDK's get_archive cannot be closed early, and the daemon holds the container until the answer is read."""
    url = f"{api.base_url}/v{api.api_version}/containers/{container}/archive"
    with api.get(url, params={"path": path}, stream=True, headers={"Accept-Encoding": "identity"}) as response:
        response.raise_for_status()
        with tarfile.open(fileobj=response.raw, mode="r|") as archive:
            yield archive
