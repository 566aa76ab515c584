"""A job's own folder on a host: what the job was given, and what it has made of that.

    DATA/results/ID/work    the copy that --sync made
                    code    the clone of --sync-source
                    home    the container's ~
                    given.json    what these held as the job began
    DATA/results/ID.lock    held until the job's worker has ended

Only what given.json lists as it still is, caches, and what the controller has confirmed are ever deleted.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Collection, Dict, Iterator, List, NamedTuple, Optional

from ..common import folders
from ..common.errors import HvdctrError
from ..common.files import is_within, remove_tree, unless_locked, write_file
from . import transfer
from .transfer import Entry

FORMAT = 1
WORK, CODE, HOME = "work", "code", "home"
WORKDIR = "workdir"  # in HOME: the copy of the image's working folder
_CACHES = frozenset(("__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"))
# What frameworks download or compile under ~. These link to DOWNLOADED, which is mounted beside ~.
DOWNLOADED = "downloads"
DOWNLOADS = (".cache", ".cupy", ".keras", ".nv", ".triton", "tensorflow_datasets")
_HOME_CACHES = [f"{HOME}/{name}" for name in (*DOWNLOADS, ".horovod", ".local/bin", ".local/lib")]


class Change(NamedTuple):
    entry: Entry  # its name starts with WORK, CODE or HOME
    before: Optional[Entry]  # what the job found under that name


class Watched(NamedTuple):
    """A folder of the host's own that the job runs in, in place of a copy. Nothing in it is ever deleted."""

    folder: str
    patterns: List[str]  # only these are looked at


def parent() -> Path:
    return folders.data() / "results"


def downloads() -> Path:
    """Where the DOWNLOADS of all this user's jobs are."""
    return folders.cache() / DOWNLOADED


def is_cache(name: str) -> bool:
    return not _CACHES.isdisjoint(name.split("/")) or is_within(name, *_HOME_CACHES)


class JobFolder:
    def __init__(self, path: Path) -> None:
        """Without a readable given.json, everything counts as the job's."""
        self.path, self.lock = path, path.with_name(f"{path.name}.lock")
        self.given: Dict[str, Entry] = {}
        self.watched: Optional[Watched] = None
        with contextlib.suppress(FileNotFoundError, ValueError):
            stored = json.loads(os.fsdecode((path / "given.json").read_bytes()))
            if stored["format"] > FORMAT:
                raise HvdctrError(f"{path} was made by a newer hvdctr", "upgrade hvdctr")
            self.given = {each[0]: Entry(*each) for each in stored["given"]}
            self.watched = stored["watched"] and Watched(*stored["watched"])

    def save(self) -> None:
        stored = {"format": FORMAT, "watched": self.watched, "given": list(self.given.values())}
        write_file(self.path / "given.json", os.fsencode(json.dumps(stored, ensure_ascii=False)), durable=True)

    def is_in_use(self) -> bool:
        if not self.lock.exists():
            return False
        with unless_locked(self.lock) as free:
            return not free

    def locate(self, name: str) -> Path:
        if self.watched and is_within(name, WORK):
            return Path(self.watched.folder + name[len(WORK) :])
        return self.path / name

    def entries(self) -> Iterator[Entry]:
        """All that is there now, but for caches."""
        entries = transfer.scan(self.path, lambda name: is_within(name, WORK, CODE, HOME) and not is_cache(name))
        yield from (each for each in entries if "/" in each.name or each.problem)
        if self.watched and os.path.isdir(self.watched.folder):
            for each in transfer.find(Path(self.watched.folder), self.watched.patterns):
                if not is_cache(f"{WORK}/{each.name}"):
                    yield each._replace(name=f"{WORK}/{each.name}")

    def changes(self, also: Collection[str] = ()) -> List[Change]:
        """What the job has made or changed; and `also`, even if the job has since put back what it found."""
        return [
            Change(each, self.given.get(each.name))
            for each in self.entries()
            if each.name in also or self._has_changed(each)
        ]

    def _has_changed(self, entry: Entry) -> bool:
        before = self.given.get(entry.name)
        if entry.is_folder:
            if before and before.is_folder:
                return bool(entry.problem and not before.problem)
            return bool(entry.problem) or not is_within(entry.name, HOME)  # libraries leave many empty folders there
        if not before or (before.size, before.mode) != (entry.size, entry.mode):
            return True
        if before.stamp == entry.stamp:
            return False
        return not before.digest or transfer.with_digest(self.locate(entry.name), entry).digest != before.digest

    def forget(self, collected: List[Entry]) -> None:
        """Delete these, which the controller has, unless they have changed since. A watched folder keeps them."""
        current = {each.name: each for each in self.entries()}
        same = [each for each in collected if each.name in current]
        same = [each for each in same if each.is_folder or each.stamp == current[each.name].stamp]
        self._delete([each for each in self._own_entries() if is_cache(each.name)] + same)
        if self.watched and same:
            self.given.update({each.name: each for each in same if is_within(each.name, WORK)})
            self.save()

    def tidy(self) -> List[Change]:
        """Delete all but the job's changes, which are returned. If there are none, the folder goes too."""
        changes = self.changes()
        if not changes:
            self.remove()
            return []
        self._delete([each for each in self._own_entries() if is_cache(each.name) or not self._has_changed(each)])
        return changes

    def _own_entries(self) -> Iterator[Entry]:
        return transfer.scan(self.path, lambda name: is_within(name, WORK, CODE, HOME))

    def _delete(self, entries: List[Entry]) -> None:
        """One by one, and a folder only if it is empty, so that nothing that is not listed can go."""
        for entry in sorted(entries, key=lambda each: each.name, reverse=True):
            path = self.path / entry.name
            with contextlib.suppress(OSError):
                if not os.access(str(path.parent), os.W_OK):
                    path.parent.chmod(0o700)
                if entry.is_folder:
                    path.rmdir()
                else:
                    path.unlink()

    def remove(self) -> None:
        remove_tree(self.path)
        with contextlib.suppress(FileNotFoundError):
            self.lock.unlink()
