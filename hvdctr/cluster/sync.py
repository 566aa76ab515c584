"""The job's folder on hosts that do not share it: copying it there, and bringing results back."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from hvdctr.cluster.transport.connection import Connection
from hvdctr.core import programs, report
from hvdctr.core.errors import HostErrors, HvdctrError
from hvdctr.remote.common.files import atomic_file, is_within
from hvdctr.remote.host import transfer
from hvdctr.workloads.reports.wording import counted

MOST_FILES = 100_000
MOST_BYTES = 10 << 30


class Copy:
    """What --sync or --sync-source sends."""

    def __init__(self, folder: Path, title: str | None = None, place: str = "") -> None:
        self._folder, self._title = folder, title or str(folder)
        self.place = place  # within the working folder
        self._entries: list[transfer.Entry] = []
        self._size = 0
        for name in dict.fromkeys(_unignored(folder)):
            if entry := os.path.lexists(folder / name) and transfer.describe(folder, name):
                self._entries.append(entry)
                self._size += entry.size or 0
            if len(self._entries) > MOST_FILES or self._size > MOST_BYTES:
                raise HvdctrError(
                    f"{folder} holds more than the {MOST_FILES:,} files or 10 GiB that --sync copies",
                    "launch from your code's own folder, list data in .gitignore, and --mount it",
                )

    def send(self, connection: Connection) -> str:
        """Copy the folder to a host. Returns where the copy is."""
        report.note(f"{connection.host}: copying {self._title} ({report.size_text(self._size)})")
        upload = (
            chunk
            for each in self._entries
            if each.size
            for chunk in transfer.chunks(self._folder / each.name, each.size)
        )
        return connection.begin(transfer.receive_folder, self._entries).result(upload)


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
        yield from transfer.walk(folder, ".")
        return
    for name in filter(None, listed.stdout.split("\0")):
        name = name.rstrip("/")
        yield name
        if not (folder / name).is_symlink() and (folder / name / ".git").exists():  # a submodule
            yield from (os.path.normpath(f"{name}/{inner}") for inner in _unignored(folder / name))


class OnHost(Protocol):
    def host_agent(self) -> Connection: ...

    @property
    def folder(self) -> str | None: ...


def collect(hosts: Sequence[OnHost], paths: Sequence[str], folder: Path, may_lose_hosts: bool = False) -> None:
    """Fetch these paths from each host. Where hosts differ on a file, a later host's gets its name appended."""
    taken: dict[str, str] = {}  # by name: the digest on the first host that has it
    failures = []
    for host in hosts:
        try:
            if paths and host.folder:
                _collect_from(host.host_agent(), host.folder, paths, folder, taken)
        except HvdctrError as error:
            failures.append(error)
    if failures and not may_lose_hosts:
        raise HostErrors(failures)
    for failure in failures:
        report.warn(f"nothing was collected from {failure}")
    for path in paths:
        if not os.path.lexists(folder / path):
            report.warn(f"no host has {path} to collect")


def _collect_from(link: Connection, root: str, paths: Sequence[str], folder: Path, taken: dict[str, str]) -> None:
    count = 0
    for entry in link.call(transfer.list_files, root, list(paths)):
        name, digest = os.path.normpath(entry.name), entry.digest
        if not is_within(os.path.normpath(folder / name), *(os.path.normpath(folder / each) for each in paths)):
            raise HvdctrError(f"it offers {name!r}, which was not asked for", None, link.host)
        path = folder / (name if taken.setdefault(name, digest) == digest else f"{name}.{link.host}")
        if not (path.is_file() and transfer.content_digest(path) == digest):  # as on a shared file system
            _fetch(link, f"{root}/{name}", entry, path)
            count += 1
    if count:
        report.note(f"{link.host}: collected {counted(count, 'file')}")


def _fetch(link: Connection, remote: str, entry: transfer.Entry, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path, entry.mode & 0o777) as stream:
        link.begin(transfer.send_file, remote, entry.size or 0).result(on_data=stream.write)
    os.utime(path, (entry.mtime, entry.mtime))
