"""Describing a tree so that two can be compared, and reading an image's tree with outside programs."""

import contextlib
import hashlib
import os
import stat
import subprocess
from typing import NamedTuple

from hvdctr.remote.squashfs.reader import Image
from tests.harness import needs
from tests.harness.command import output

ENROOT_FILES = ("etc/environment", "etc/fstab", "etc/rc", "etc/rc.local")


class Described(NamedTuple):
    mode: int
    owner: tuple
    mtime: int
    content: str
    xattrs: dict
    names: tuple  # all the names of its inode


def describe(root):
    found, names = {}, {}
    paths = [os.path.join(parent, name) for parent, folders, files in os.walk(root) for name in folders + files]
    for whole in [str(root), *sorted(paths)]:
        path, state = os.path.relpath(whole, root), os.lstat(whole)
        names.setdefault(state.st_ino, []).append(path)
        found[path] = state, _content(whole, state), _xattrs(whole)
    return {
        path: Described(s.st_mode, (s.st_uid, s.st_gid), int(s.st_mtime), content, xattrs, tuple(names[s.st_ino]))
        for path, (s, content, xattrs) in found.items()
    }


def _content(path, state):
    if not stat.S_ISREG(state.st_mode):
        return os.readlink(path) if stat.S_ISLNK(state.st_mode) else ""
    digest = hashlib.sha256()
    with open(path, "rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _xattrs(path):
    with contextlib.suppress(OSError):
        names = os.listxattr(path, follow_symlinks=False)
        return {name: os.getxattr(path, name, follow_symlinks=False) for name in names if name != "security.selinux"}
    return {}


def unsquashed(image, folder):
    output(needs.program("unsquashfs"), "-quiet", "-no-progress", "-dest", folder, image)
    return folder


@contextlib.contextmanager
def mounted(image, folder, *program):
    """The image, mounted by a program in a mount namespace that ends with the block."""
    needs.root("mounting an image")
    folder.mkdir()
    script = '"$@" && echo mounted && cat; umount "$0"'
    argv = ["unshare", "--mount", "sh", "-c", script, folder, *program, image, folder]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield f"/proc/{holder.pid}/root{folder}"


def contents(image):
    """The files of an image, less the four that enroot expects, as our own reader sees them."""
    with Image(str(image)) as opened:
        files = {os.fsdecode(path): node for path, node in opened.walk() if stat.S_ISREG(node.mode)}
        return {path: b"".join(opened.content(node)) for path, node in files.items() if path not in ENROOT_FILES}


def text(image, path):
    with Image(str(image)) as opened:
        return opened.text(path)
