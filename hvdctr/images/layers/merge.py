"""Applying layers, bottom to top, to a tree in memory. No path in a layer is ever a path on this machine.

Where the OCI specification leaves a case open, the result is that of `umoci raw unpack`.
"""

import posixpath
from collections.abc import Iterable

from hvdctr.images import limits
from hvdctr.images.layers.inflate import Damaged
from hvdctr.images.layers.segment import Entry, Segment
from hvdctr.images.layers.tarstream import DIRECTORY, HARD_LINK, SYMLINK, shown

_WHITEOUT = b".wh."
_OPAQUE = b".wh..wh..opq"
_MOST_SYMLINKS = 255
_NO_CHILDREN: dict[bytes, "Node"] = {}


class Node:
    """An inode. Hard links are one Node under several names."""

    __slots__ = (
        *("kind", "mode", "mtime", "size", "target", "xattrs", "children"),
        *("segment", "place", "offset"),  # where the content is; the writer changes these to its place in the image
        *("links", "number", "reference"),  # for the writer
    )

    def __init__(self, entry: Entry, segment: Segment | None) -> None:
        _, self.kind, self.mode, self.mtime, self.size, self.target, self.xattrs, self.place, self.offset = entry
        self.segment = segment
        self.children: dict[bytes, Node] = {} if self.kind == DIRECTORY else _NO_CHILDREN
        self.links = self.number = 0
        self.reference = -1


def _implied_directory() -> Node:
    return Node(Entry(b"", DIRECTORY, 0o755, 0, 0, b"", (), 0, 0), None)


class Tree:
    def __init__(self) -> None:
        self.root = _implied_directory()
        self._tally = limits.Tally()  # counts cached layers too, and folders that have no entry of their own
        self._own: dict[Node, set[bytes]] = {}  # the names that the current layer made: its whiteouts spare them
        self._parents: dict[bytes, Node] = {}  # resolved paths, until something happens that could change one

    def apply(self, entries: Iterable[Entry], segment: Segment) -> None:
        self._own, self._parents = {}, {}
        for entry in entries:
            self._tally.add(len(entry.path))
            parent, name = _split(entry.path)
            if name.startswith(_WHITEOUT):
                self._white_out(parent, name)
            elif name:
                self._add(self._parents.get(parent) or self.make_directory(parent), name, entry, segment)
            elif entry.kind == DIRECTORY:
                self.root.mode, self.root.mtime, self.root.xattrs = entry.mode, entry.mtime, entry.xattrs
            else:
                raise Damaged("it replaces the root folder with something that is not a folder")

    def _add(self, directory: Node, name: bytes, entry: Entry, segment: Segment) -> None:
        old = directory.children.get(name)
        if old and old.kind == entry.kind == DIRECTORY:
            old.mode, old.mtime, old.xattrs = entry.mode, entry.mtime, entry.xattrs
        else:
            if entry.kind == SYMLINK and not entry.target:
                raise Damaged(f"the symbolic link {shown(entry.path)} has no target")
            node = self._link_target(entry) if entry.kind == HARD_LINK else Node(entry, segment)
            directory.children[_checked(name)] = node
            if node.kind == SYMLINK or (old and old.kind in (DIRECTORY, SYMLINK)):
                self._parents.clear()
        self._own.setdefault(directory, set()).add(name)

    def _link_target(self, entry: Entry) -> Node:
        parent, name = _split(entry.target)
        directory = self._find_directory(parent)
        node = directory.children.get(name) if directory else None
        if node is None or node.kind == DIRECTORY:
            raise Damaged(f"the hard link {shown(entry.path)} points to {shown(entry.target)}, which is no file")
        return node

    def _white_out(self, parent: bytes, marker: bytes) -> None:
        name = marker[len(_WHITEOUT) :]
        if name in (b"", b".", b".."):
            raise Damaged(f"the whiteout {shown(posixpath.join(parent, marker))} names no entry")
        directory = self._find_directory(parent)
        if directory is None:
            return
        self._parents.clear()
        pending = [(directory, each) for each in (directory.children if marker == _OPAQUE else [name])]
        while pending:
            directory, name = pending.pop()
            if name not in self._own.get(directory, ()):
                directory.children.pop(name, None)
            elif node := directory.children.get(name):
                pending += [(node, each) for each in node.children]

    def _resolve(self, path: bytes) -> list[tuple[bytes, Node | None]]:
        """The names from the root down to a path, with what is at each. Links and `..` cannot leave the root."""
        trail: list[tuple[bytes, Node | None]] = []
        names = path.split(b"/")[::-1]
        followed = 0
        while names:
            name = names.pop()
            if name == b"..":
                del trail[-1:]
            elif name not in (b"", b"."):
                above = trail[-1][1] if trail else self.root
                node = above.children.get(name) if above else None
                if node is None or node.kind != SYMLINK:
                    trail.append((name, node))
                    continue
                followed += 1
                if followed > _MOST_SYMLINKS:
                    raise Damaged(f"{shown(path)} leads through a loop of symbolic links")
                if node.target.startswith(b"/"):
                    trail.clear()
                names += node.target.split(b"/")[::-1]
        return trail

    def _find_directory(self, path: bytes) -> Node | None:
        trail = self._resolve(path)
        node = trail[-1][1] if trail else self.root
        return node if node and node.kind == DIRECTORY else None

    def make_directory(self, path: bytes) -> Node:
        directory = self.root
        for name, node in self._resolve(path):
            if node is None or node.kind != DIRECTORY:
                self._tally.add(len(name))
                node = directory.children[_checked(name)] = _implied_directory()
            self._own.setdefault(directory, set()).add(name)
            directory = node
        self._parents[path] = directory
        return directory


def _split(path: bytes) -> tuple[bytes, bytes]:
    parent, _, name = posixpath.normpath(b"/" + path).rpartition(b"/")
    return parent, name


def _checked(name: bytes) -> bytes:
    if len(name) > limits.NAME_BYTES:
        raise limits.exceeded(f"the name {shown(name[:40])}…", limits.NAME_BYTES, "bytes")
    return name
