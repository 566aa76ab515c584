"""Files on their way here. They grow in a hidden folder, from which a later try resumes, and are then renamed."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from hvdctr.cluster.copies import PARTIAL
from hvdctr.cluster.results.records import HostResults
from hvdctr.cluster.transport.connection import Connection
from hvdctr.remote.common.files import remove_tree, sync_to_disk
from hvdctr.remote.host import sending, transfer


def _root(top: Path, host: HostResults) -> Path:
    return top / PARTIAL / f"{host.host}-{os.path.basename(host.path)}"


def path_for(name: str, parent: Path, folder: Path, host: HostResults) -> Path:
    """Where to stage a file that is to go into `parent`. A rename cannot leave a file system, nor a mount."""
    top = parent
    while top != folder and not top.is_symlink() and not os.path.ismount(top):
        top = top.parent
    root = _root(top, host)
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    if str(root) not in host.staging:
        host.staging.append(str(root))
    if not (top / PARTIAL / ".gitignore").exists():
        (top / PARTIAL / ".gitignore").write_text("*\n")
    return root / name


def keep_only(names: Collection[str], folder: Path, host: HostResults) -> None:
    """Remove a host's staged files but for these, and the folders that this empties."""
    for root in {*map(Path, host.staging), _root(folder, host)}:
        with contextlib.suppress(OSError):
            for each in reversed(list(transfer.scan(root))):
                if each.is_folder and not any((root / each.name).iterdir()):
                    (root / each.name).rmdir()
                elif not each.is_folder and not (each.size and each.name in names):
                    (root / each.name).unlink()
            root.rmdir()
            if os.listdir(root.parent) in ([], [".gitignore"]):
                remove_tree(root.parent)
    host.staging = [each for each in host.staging if os.path.isdir(each)]


def download(
    connection: Connection, request: sending.Request, staged: Path, advance: Callable[[int], None]
) -> sending.Sent:
    """Bring a file into `staged`, after what is there of it. A fault on this side is raised as an OSError."""
    failures: list[OSError] = []
    if staged.exists():
        staged.chmod(0o600)  # it has its own mode if only the renaming failed
    with staged.open("a+b", buffering=0) as stream:

        def write(data: bytes) -> None:
            """Never raises, since the rest of the file has to be taken off the connection."""
            try:
                while data and not failures:
                    data = data[(written := stream.write(data)) :]
                    advance(written)
            except OSError as error:
                failures.append(error)

        while True:
            offset = stream.seek(0, os.SEEK_END)
            if not request.known and (request.listed.size or 0) - offset > shutil.disk_usage(staged).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            stream.seek(0)
            start = request._replace(offset=offset, offset_digest=transfer.hashed(stream, offset).hexdigest())
            sent = connection.begin(sending.send_file, start).result(on_data=write)
            if not sent.start_again or not offset:
                break
            stream.truncate(0)
        if failures:
            stream.truncate(offset)  # so that smaller files still have room
            raise failures[0]
    return sent


def finish(staged: Path, entry: transfer.Entry) -> None:
    """Make a link; or check a file against the host's digest, put it on the disk, and set its mode and time."""
    if entry.target:
        staged.unlink(missing_ok=True)
        staged.symlink_to(entry.target)
        return
    if transfer.with_digest(staged, transfer.from_status("", staged.stat())).digest != entry.digest:
        staged.unlink()
        raise OSError(errno.EIO, "it does not read back as it was sent")
    sync_to_disk(staged)
    os.utime(staged, ns=(entry.mtime, entry.mtime))
    staged.chmod(entry.mode)
