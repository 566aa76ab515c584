"""What is sent to a host: the user's folder or a clone, and the results that a job is to go on from."""

import contextlib
import hashlib
import json
import os
import shutil
import socket
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from hvdctr.core import programs
from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common import folders, patterns
from hvdctr.remote.common.files import write_file
from hvdctr.remote.host import transfer
from hvdctr.remote.host.transfer import Entry

MOST_FILES = 100_000
MOST_BYTES = 10 << 30
MARK = ".hvdctr-shared-"  # starts the name of the file by which a shared folder is recognised
PARTIAL = ".hvdctr-partial"  # the folder in which results grow as they arrive
_LARGEST_FROZEN_BYTES, _MOST_FROZEN_BYTES = 1 << 20, 256 << 20
_SETTLED_NANOSECONDS = 2 * 10**9  # a file that has changed since may change again and keep its times
_hashing = threading.Lock()

Files = dict[str, tuple[Path, Entry]]  # by the name to send each under


class Copy:
    """A folder, less what git ignores. What matches `uncounted` is sent even beyond the limits."""

    def __init__(self, folder: Path, title: str | None = None, place: str = "", uncounted: Sequence[str] = ()) -> None:
        self._folder, self.title = folder, title or str(folder)
        self.place = place  # within the working folder
        self._frozen: dict[str, Path] = {}
        self._names = [name for name in dict.fromkeys(_unignored(folder)) if not _is_ours(name)]
        size, uncounted = 0, _particular(uncounted)
        for count, name in enumerate((each for each in self._names if not patterns.matches(each, uncounted)), 1):
            size += (transfer.describe(folder / name) or Entry(name)).size or 0
            if count > MOST_FILES or size > MOST_BYTES:
                raise _too_much(folder)

    def freeze(self, into: Path) -> None:
        """Keep the small files as they are now, so that a worker which starts days later runs the same code."""
        room = _MOST_FROZEN_BYTES
        for name, (path, entry) in sorted(self.files().items(), key=lambda each: each[1][1].size or 0):
            if entry.size is not None and entry.size <= min(_LARGEST_FROZEN_BYTES, room):
                with contextlib.suppress(OSError):  # sending will tell
                    self._frozen[name] = Path(shutil.copy2(path, into / str(len(self._frozen))))
                room -= entry.size

    def files(self) -> Files:
        """As they are now, unless they are frozen: a host may join an elastic job long after its start."""
        paths = {name: self._frozen.get(name) or self._folder / name for name in self._names}
        entries = (transfer.describe(path, name) for name, path in paths.items())
        return {each.name: (paths[each.name], each) for each in entries if each}


def _too_much(folder: Path) -> HvdctrError:
    return HvdctrError(
        f"{folder} holds more than the {MOST_FILES:,} files or 10 GiB that --sync copies",
        "launch from your code's own folder, list data in .gitignore, and --mount it",
    )


def _particular(collect: Sequence[str]) -> list[str]:
    """The patterns less those for everything, which would send each ignored dataset and secret."""
    return [each for each in collect if each.strip("*/.")]


def to_resume_from(folder: Path, collect: Sequence[str]) -> Files:
    """What is here of the paths that will be collected, with the folders above them and what their links lead to."""
    wanted, real = _particular(collect), folder.resolve()
    if not wanted:
        return {}
    targets = [Path(os.path.realpath(folder / each.name)) for each in transfer.find(folder, wanted) if each.target]
    wanted = _particular([*wanted, *(str(each.relative_to(real)) for each in targets if each.is_relative_to(real))])
    found = [each for each in transfer.find(folder, wanted) if is_users(each.name)]
    matching = {each.name for each in found if patterns.matches(each.name, wanted)}
    needed = matching | {str(above) for name in matching for above in Path(name).parents}
    return {each.name: (folder / each.name, _readable(folder, each)) for each in found if each.name in needed}


def key_for(folder: str, part: str) -> str:
    return hashlib.sha256(ascii((socket.gethostname(), folder, part)).encode()).hexdigest()


def with_digests(files: Files, key: str) -> list[Entry]:
    """The entries in order, under the names to send them by. Digests are remembered, under a key for the folder."""
    memo = folders.cache() / "digests" / f"{key}.v1"
    with _hashing:  # the hosts' threads would each read the same files
        known: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError):
            known = json.loads(memo.read_bytes())
        settled, entries = time.time_ns() - _SETTLED_NANOSECONDS, []
        for name, (path, entry) in sorted(files.items()):
            digest = known.get(str(entry.stamp), "") if entry.size else entry.digest
            entries.append(transfer.with_digest(path, entry._replace(name=name, digest=digest)))
        now = {str(each.stamp): each.digest for each in entries if each.size and each.ctime < settled}
        if now != known:
            write_file(memo, json.dumps(now).encode())
    return entries


def chunks(path: Path, entry: Entry) -> Iterator[bytes]:
    """A file's bytes. It may grow meanwhile, as the launch's own log does, but a mix of two versions is refused."""
    size, sent, now = entry.size or 0, 0, 0
    with path.open("rb") as stream:
        for chunk in transfer.chunks(stream, size):
            sent = zlib.crc32(chunk, sent)
            yield chunk
        after, was_read = os.fstat(stream.fileno()), stream.tell()
        if (after.st_size, after.st_mtime_ns) == (size, entry.mtime):
            return
        stream.seek(0)
        for chunk in transfer.chunks(stream, size):
            now = zlib.crc32(chunk, now)
    if (was_read, after.st_ino, now) != (size, entry.inode, sent):
        fix = "try again once nothing writes to it, or list it in .gitignore"
        raise HvdctrError(f"{path} changed while it was being copied", fix)


def _readable(folder: Path, entry: Entry) -> Entry:
    if entry.problem:
        raise HvdctrError(f"{folder / entry.name}: {entry.problem}", "make it readable, or move it elsewhere")
    return entry


def is_users(name: str) -> bool:
    return not _is_ours(name) and ".git" not in name.split("/")


def _is_ours(name: str) -> bool:
    return name.startswith(MARK) or PARTIAL in name.split("/")


def _unignored(folder: Path) -> Iterator[str]:
    """What git tracks or would track; outside a repository, everything."""
    argv = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = programs.run(argv, cwd=folder) if shutil.which("git") else programs.Finished(1, "", "git is not installed")
    if listed.status and any((each / ".git").exists() for each in (folder, *folder.parents)):
        fix = "make `git status` work there, so that --sync can leave out what git ignores"
        raise HvdctrError(
            f"{folder} is in a git repository, whose files git cannot list", fix, detail=listed.stderr.strip()
        )
    if listed.status or not listed.stdout:
        for count, entry in enumerate(transfer.scan(folder)):
            if count > 2 * MOST_FILES:  # so that a home directory is refused quickly
                raise _too_much(folder)
            yield _readable(folder, entry).name
        return
    for name in filter(None, listed.stdout.split("\0")):
        name = name.rstrip("/")
        yield name
        if not (folder / name).is_symlink() and (folder / name / ".git").exists():  # a submodule
            yield from (f"{name}/{inner}" for inner in _unignored(folder / name))
