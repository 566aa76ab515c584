"""Files that appear whole or not at all, locks, and the removal of trees."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO, Iterator, Mapping

from .errors import HvdctrError

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def atomic_file(path: Path, mode: int = 0o666, replace: bool = True) -> Iterator[BinaryIO]:
    """Write a file that takes its name only if the block ends well. Without `replace`, that name must be free then.

    Where the file system allows it the file has no name until then, so even SIGKILL leaves nothing behind.
    """
    temporary = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        fd, named = os.open(str(path.parent), os.O_TMPFILE | os.O_RDWR, mode), False
    except (OSError, AttributeError):
        fd, named = os.open(str(temporary), os.O_CREAT | os.O_EXCL | os.O_RDWR, mode), True
    try:
        with os.fdopen(fd, "w+b") as stream:
            yield stream
            stream.flush()
            if not named:
                # The unused src_dir_fd makes Python call linkat, which alone can follow the /proc link.
                os.link(f"/proc/self/fd/{fd}", str(temporary), src_dir_fd=fd, follow_symlinks=True)
        if replace:
            temporary.replace(path)
        else:
            rename_new(temporary, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT) and not error.filename:
            error.filename = str(path)
        raise


def rename_new(source: Path, path: Path) -> None:
    """Rename, or raise FileExistsError if the name is taken."""
    try:
        os.link(str(source), str(path), follow_symlinks=False)
    except OSError:  # the name is taken, or this file system has no hard links
        if os.path.lexists(str(path)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
        source.rename(path)
    else:
        source.unlink()


def sync_to_disk(*paths: Path) -> None:
    """Wait until these files and folders would survive a power cut."""
    for path in paths:
        fd = os.open(str(path), os.O_RDONLY)
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which some file systems answer for a folder
                raise
        finally:
            os.close(fd)


def write_file(path: Path, content: bytes, mode: int = 0o600, durable: bool = False) -> None:
    """Replace a file. After a power cut, a `durable` one has its old content or its new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path, mode) as stream:
        stream.write(content)
        if durable:
            stream.flush()
            os.fsync(stream.fileno())


def write_private(folder: Path, files: Mapping[str, str]) -> None:
    """Write texts that only the user can read. A name that ends in / makes an empty folder, and in | a FIFO."""
    for name, text in files.items():
        if name.endswith("/"):
            (folder / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        elif name.endswith("|"):
            os.mkfifo(str(folder / name[:-1]), 0o600)
        else:
            write_file(folder / name, os.fsencode(text))


@contextlib.contextmanager
def locked(path: Path, shared: bool = False) -> Iterator[int]:
    """Hold a lock file. A child that inherits the descriptor goes on holding it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as stream:
        _lock(stream.fileno(), fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield stream.fileno()


@contextlib.contextmanager
def unless_locked(path: Path) -> Iterator[bool]:
    """Hold a lock file if nobody else does, and say whether we do."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as stream:
        try:
            _lock(stream.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            free = True
        except BlockingIOError:
            free = False
        yield free


def has_locks(folder: Path) -> bool:
    with tempfile.TemporaryFile(dir=str(folder)) as stream:
        return _lock(stream.fileno(), fcntl.LOCK_EX)


def _lock(fd: int, how: int) -> bool:
    """Take a lock if the file system has them. Lustre without flock has not, and renames must do there."""
    try:
        fcntl.flock(fd, how)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


def hold_folder(folder: Path) -> int:
    """A descriptor that locks a folder. systemd-tmpfiles ages old files out of /tmp, but spares a locked folder."""
    fd = os.open(str(folder), os.O_RDONLY)
    with contextlib.suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_SH)
    return fd


def is_within(path: str, *folders: str) -> bool:
    """Whether a path is one of these folders or lies below one, by name alone: they may be another machine's."""
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def remove_tree(path: Path) -> None:
    """Remove a folder of ours if it is there, read-only folders inside it too."""
    shutil.rmtree(str(path), ignore_errors=True)
    if not path.exists():
        return
    path.chmod(0o700)
    for parent, names, _ in os.walk(str(path)):
        for folder in (os.path.join(parent, name) for name in names):
            if not os.path.islink(folder):
                os.chmod(folder, 0o700)
    shutil.rmtree(str(path))


def require_space(folder: Path, needed: int, purpose: str) -> None:
    free = shutil.disk_usage(str(folder)).free
    if free < needed:
        raise HvdctrError(
            f"{folder} has {free / 1e6:,.0f} MB free, and {purpose} needs about {needed / 1e6:,.0f} MB",
            "free some space there, or use a larger disk (HVDCTR_HOME moves the store and the caches)",
        )
