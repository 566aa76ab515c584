"""What differs between two versions of an image, by their listings."""

import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, chain

from hvdctr.remote.squashfs import parcel
from hvdctr.remote.squashfs.listing import Entry, Listing, entry_of
from hvdctr.remote.squashfs.reader import Image, Inode
from hvdctr.remote.squashfs.unpack import sorted_entries

_FILES_PER_TASK = 512
_MOST_THREADS = 8


def listing_of(image: Image) -> Listing:
    bare, files, links = sorted_entries(image)
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        tasks = (files[at : at + _FILES_PER_TASK] for at in range(0, len(files), _FILES_PER_TASK))
        ids = pool.map(lambda batch: [parcel.content_id(image, node) for _, node in batch], tasks)
        contents = {node.number: each for (_, node), each in zip(files, chain.from_iterable(ids), strict=True)}
    names: dict[int, set[bytes]] = defaultdict(set)
    for path, node, first in links:
        names[node.number] |= {path, first}
    groups = {number: hashlib.sha256(b"\0".join(sorted(each))).hexdigest()[:32] for number, each in names.items()}

    def line(path: bytes, node: Inode) -> bytes:
        size, content = (node.size, contents[node.number]) if stat.S_ISREG(node.mode) else (0, "")
        more = groups.get(node.number, ""), node.target, image.xattrs(node)
        return Entry(path, node.mode, node.uid, node.gid, node.mtime, size, content, *more).line()

    entries = [*bare, *files, *(each[:2] for each in links)]
    return sorted([line(b"", image.root), *(line(b"/" + path, node) for path, node in entries)])


@dataclass(frozen=True)
class Change:
    differing: Listing  # the lines that only one of the two has
    bytes: int  # in the files whose content is new


def between(old: Listing, new: Listing) -> Change | None:
    """None if they are not versions of one image: less than a fifth of the new one's bytes are in the old one."""
    if not old or len(old) > 10 * len(new):
        return None
    gone, added = set(old).difference(new), set(new).difference(old)
    had = {entry_of(line).content for line in gone}
    new_bytes = sum({each.content: each.size for each in map(entry_of, added) if each.content not in had}.values())
    enough = any(5 * new_bytes <= 4 * total for total in accumulate(entry_of(line).size for line in new))
    return Change(sorted(gone | added), new_bytes) if enough else None


def parcel_of(image: Image, wanted: Iterable[tuple[str, str]]) -> Iterator[bytes]:
    """The parcel of these files, each a content id and a path."""
    nodes = ((content, image.find(path)) for content, path in wanted)
    return parcel.write(image, ((content, node) for content, node in nodes if node))
