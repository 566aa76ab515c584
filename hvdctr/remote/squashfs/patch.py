"""Making a version of an image from another that is here already, and a parcel of the files that this one lacks."""

import contextlib
import os
import stat
import tarfile
from pathlib import Path
from typing import BinaryIO, Callable, Dict, Iterable, Iterator, Optional, Set, Tuple

from ..common.files import require_space
from . import unpack
from .listing import Entry, Listing, entry_of

Contents = Callable[[str], Iterable[bytes]]  # a file's bytes, by its content id

_BLOCK = 4096
# Docker puts its own in every container, so what it exports under these names is not the image's.
_DOCKERS_OWN = (b"/.dockerenv", b"/dev/", b"/etc/hostname", b"/etc/hosts", b"/etc/mtab", b"/etc/resolv.conf")
_WORTH_AN_EXPORT = 4 << 20


def _first_of_each(entries: Iterable[Entry]) -> Dict[str, Entry]:
    return {each.content: each for each in reversed(list(entries)) if each.content}


class TreePatch:
    """A new tree, whose unchanged files are hard links into the old one. That is only read."""

    def __init__(self, base: Path, old: Listing, new: Listing) -> None:
        self._base, had = os.fsencode(str(base)), set(old)
        self._entries = [entry_of(line) for line in new]
        kept = [each for each, line in zip(self._entries, new) if each.content and line in had]
        self._intact = {each.path for each in kept if self._is_intact(each)}
        to_write = [each for each in self._entries if each.content and each.path not in self._intact]
        needed = _first_of_each(to_write)
        sources = (each for each in (*kept, *map(entry_of, had.difference(new))) if each.content in needed)
        self._sources = _first_of_each(filter(self._is_intact, sources))
        self.wanted = [each for content, each in needed.items() if content not in self._sources]
        others = sum(not each.content for each in self._entries)
        self.bytes = sum(each.size for each in to_write) + _BLOCK * (len(to_write) + others)

    def _is_intact(self, entry: Entry) -> bool:
        """enroot and its hooks replace some files of a tree, such as /etc/passwd."""
        try:
            found = os.lstat(self._base + entry.path)
        except OSError:
            return False
        expected = unpack.owners_mode(entry.mode), entry.size, entry.mtime * 10**9
        return (found.st_mode, found.st_size, found.st_mtime_ns) == expected

    def apply(self, folder: Path, contents: Contents, check: Callable[[], None] = lambda: None) -> None:
        """Fill an empty folder."""
        require_space(folder, self.bytes, "the changed image")
        root = os.fsencode(str(folder))
        first_names: Dict[str, bytes] = {}
        for count, entry in enumerate(self._entries[1:]):
            path = root + entry.path
            if entry.links and first_names.setdefault(entry.links, path) != path:
                os.link(first_names[entry.links], path, follow_symlinks=False)
            elif not entry.content:
                unpack.make_bare(path, entry)
            elif not (entry.path in self._intact and _link(self._base + entry.path, path)):
                with open(path, "xb") as stream:
                    stream.writelines(self._content(entry, contents))
                unpack.set_attributes(path, entry, entry.xattrs)
            if count % 1024 == 0:
                check()
        for entry in self._entries:
            if not entry.content:
                unpack.set_attributes(root + entry.path, entry, entry.xattrs)

    def _content(self, entry: Entry, contents: Contents) -> Iterator[bytes]:
        source = entry if entry.path in self._intact else self._sources.get(entry.content)
        if not source:
            yield from contents(entry.content)
            return
        with open(self._base + source.path, "rb") as stream:
            yield from iter(lambda: stream.read(1 << 20), b"")


def _link(source: bytes, path: bytes) -> bool:
    with contextlib.suppress(OSError):  # the file system has no hard links, or this file has too many
        os.link(source, path)
        return True
    return False


class LayerPatch:
    """A layer that turns the old Docker image into the new one."""

    def __init__(self, old: Listing, new: Listing) -> None:
        self._new = {line.rsplit(b" ", 9)[0]: line for line in new}
        self._added = [entry_of(line) for line in sorted(set(new).difference(old))]
        self._gone = [entry_of(line) for line in sorted(set(old).difference(new))]
        needed = _first_of_each(self._added)
        reusable = (each for each in self._gone if each.content in needed and not each.path.startswith(_DOCKERS_OWN))
        # What has only moved, or has a new time. Taking it out of the old image means reading all of that.
        self.reused = {each.path: each for each in reusable}
        if sum(each.size for each in self.reused.values()) < _WORTH_AN_EXPORT:
            self.reused = {}
        at_hand = {each.content for each in self.reused.values()}
        self.wanted = [each for content, each in needed.items() if content not in at_hand]
        self.bytes = sum(_BLOCK + each.size for each in self._added)

    def with_reused(self, old: tarfile.TarFile, spool: BinaryIO, contents: Contents) -> Contents:
        """Copy the reused files from the old image's tar stream to `spool`. Returns the contents with those."""
        places: Dict[str, Tuple[int, int]] = {}
        for member in old:
            entry = self.reused.get(b"/" + member.name.encode("utf-8", "surrogateescape"))
            stream = entry and member.isfile() and entry.content not in places and old.extractfile(member)
            if entry and stream:
                places[entry.content] = spool.tell(), entry.size
                spool.writelines(_chunks(stream.read, entry.size))

        def content(name: str) -> Iterable[bytes]:
            if name not in places:
                return contents(name)
            spool.seek(places[name][0])
            return _chunks(spool.read, places[name][1])

        return content

    def tar(self, contents: Contents, owner: Optional[int]) -> Iterator[bytes]:
        removed = [each.path for each in self._gone if each.path not in self._new and self._has_folder_for(each.path)]
        paths: Set[bytes] = set()
        for path in [*removed, *(each.path for each in self._added)]:
            while path and path not in paths:  # or Docker would make up the attributes of the folders above it
                paths.add(path)
                path = path.rpartition(b"/")[0]
        first_names: Dict[str, bytes] = {}
        for path in sorted(paths):
            if path not in self._new:
                folder, _, name = path.rpartition(b"/")
                yield unpack.tar_header((folder + b"/.wh." + name)[1:], Entry(b"", stat.S_IFREG, 0, 0, 0), {}, None)
                continue
            entry = entry_of(self._new[path])
            first = first_names.setdefault(entry.links, path) if entry.links else path
            yield unpack.tar_header(path[1:], entry, entry.xattrs, owner, b"" if first == path else first[1:])
            if entry.content and first == path:
                yield from contents(entry.content)
                yield unpack.tar_padding(entry.size)
        yield unpack.TAR_END

    def _has_folder_for(self, path: bytes) -> bool:
        above = self._new.get(path.rpartition(b"/")[0])
        return above is not None and stat.S_ISDIR(entry_of(above).mode)


def _chunks(read: Callable[[int], bytes], size: int) -> Iterator[bytes]:
    while size:
        chunk = read(min(size, 1 << 20))
        if not chunk:
            raise ValueError("a file of the old image is cut short")
        size -= len(chunk)
        yield chunk
