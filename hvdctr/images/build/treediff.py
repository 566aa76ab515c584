"""What a build step changed in a tree, as a layer."""

import os
import posixpath
import stat
import tarfile
from collections.abc import Collection
from typing import IO

_State = tuple[int, int, int, int]
Snapshot = dict[str, _State]


def snapshot(tree: str, ignored: Collection[str]) -> Snapshot:
    """Each path's mode, inode, size and change time. No program can set the last, so every change shows."""
    found: Snapshot = {}
    pending = [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(f"{tree}/{prefix}") as entries:
            for entry in entries:
                path, state = prefix + entry.name, entry.stat(follow_symlinks=False)
                if path in ignored:
                    continue
                needed = 0o700 if stat.S_ISDIR(state.st_mode) else 0o400
                if state.st_mode & needed != needed:  # make it readable, as it will be in the image
                    os.chmod(entry.path, state.st_mode | needed)
                    state = os.lstat(entry.path)
                found[path] = (state.st_mode, state.st_ino, state.st_size, state.st_ctime_ns)
                if stat.S_ISDIR(state.st_mode):
                    pending.append(path + "/")
    return found


def write_layer(tree: str, before: Snapshot, after: Snapshot, stream: IO[bytes]) -> None:
    with tarfile.open(fileobj=stream, mode="w|", bufsize=1 << 20, copybufsize=1 << 20) as tar:  # type: ignore[call-overload]
        for path in sorted(before.keys() - after.keys()):
            parent, name = posixpath.split(path)
            if not parent or (parent in after and stat.S_ISDIR(after[parent][0])):
                tar.addfile(tarfile.TarInfo(posixpath.join(parent, ".wh." + name)))
        for path in sorted(path for path, state in after.items() if before.get(path) != state):
            whole = f"{tree}/{path}"
            member = tar.gettarinfo(whole, path)
            if member is None:  # a socket
                continue
            member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", int(member.mtime)
            if member.isreg():
                member.pax_headers = _xattrs(whole)
                with open(whole, "rb") as content:
                    tar.addfile(member, content)
            else:
                tar.addfile(member)


def _xattrs(path: str) -> dict[str, str]:
    try:
        names = [name for name in os.listxattr(path) if name.startswith("user.")]
    except OSError:
        return {}
    return {f"SCHILY.xattr.{name}": os.fsdecode(os.getxattr(path, name)) for name in names}
