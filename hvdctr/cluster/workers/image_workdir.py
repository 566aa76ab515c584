"""Making the image's working folder writable: a copy of it under the worker's ~, which is kept, is mounted over it."""

import posixpath

from hvdctr.cluster.transport.connection import Connection
from hvdctr.cluster.workers.workerplan import SYSTEM_FOLDER, Layout
from hvdctr.core import report
from hvdctr.images import startup
from hvdctr.images.store import LocalImage
from hvdctr.remote.common.files import is_within
from hvdctr.remote.host import results
from hvdctr.remote.host.transfer import Entry
from hvdctr.remote.squashfs.reader import Image

# The copy is made for each worker, so a large one is worth its time only if the ranks run in it.
_MOST_BYTES, _MOST_BYTES_IF_RUN_IN = 4 << 20, 256 << 20
_MOST_FILES = 5000


def copy(image: LocalImage, layout: Layout, connection: Connection, target: str, writable: bool) -> bool:
    """Copy the folder to `target` on the host, unless it is hidden by a mount, or too large. Returns whether it was."""
    path = posixpath.normpath(image.info.config.workdir or "/")
    mounts = [each.target for each in layout.mounts]
    if SYSTEM_FOLDER.fullmatch(path) or is_within(path, "/dev", "/proc", "/run", "/sys", "/tmp", *mounts):
        return False
    is_run_in = is_within(layout.workdir or path, path) and not is_within(layout.workdir or path, *mounts)
    with Image(str(image.path)) as opened:
        found = startup.folder(opened, path, _MOST_BYTES_IF_RUN_IN if is_run_in else _MOST_BYTES, _MOST_FILES)
        if found is None:
            if is_run_in or writable:
                fate = "what is written there is thrown away" if writable else "it is read-only"
                report.warn(f"the image's {path} is too large to copy, so {fate}", "write to ~ or to a --mount")
            return False
        # Docker would make the folders above a mount point as root.
        above = [Entry(posixpath.relpath(posixpath.dirname(each), path)) for each in mounts if is_within(each, path)]
        upload = (block for entry, node in found.files if entry.size for block in opened.content(node))
        connection.begin(results.fill, target, [entry for entry, _ in found.files] + above).result(upload)
    return True
