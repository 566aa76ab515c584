"""A throw-away writable root, over an unpacked tree that all of a user's workers share."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import List

from ..common.errors import HvdctrError
from ..common.files import write_private

ROOT = "root"  # in the worker's folder

# Mounts an overlay in namespaces of its own, in which the user keeps their ids, and runs its arguments there.
# The paths are relative, since overlayfs would take a comma or a colon in one for a separator.
_OVERLAY = f"""\
import ctypes, os, sys
libc, uid, gid = ctypes.CDLL(None, use_errno=True), os.getuid(), os.getgid()
def check(result):
    if result:
        sys.exit("cannot mount an overlay: " + os.strerror(ctypes.get_errno()))
os.chdir(os.path.dirname(sys.argv[0]))
check(libc.unshare(0x20000 | (0x10000000 if uid else 0)))  # CLONE_NEWNS, CLONE_NEWUSER
for name, text in [("setgroups", "deny"), ("uid_map", "%d %d 1" % (uid, uid)), ("gid_map", "%d %d 1" % (gid, gid))]:
    if uid:
        with open("/proc/self/" + name, "w") as stream:
            stream.write(text)
check(libc.mount(None, b"/", None, ctypes.c_ulong(0x84000), None))  # MS_REC, MS_SLAVE
options = b"lowerdir=lower,upperdir=upper,workdir=work" + (b",userxattr" if uid else b"")
check(libc.mount(b"overlay", b"{ROOT}", b"overlay", ctypes.c_ulong(0), options))
os.chmod("work/work", 0o700)  # so that it can be removed
os.chdir("/")
os.execvp(sys.argv[1], sys.argv[1:])
"""


def prepare(tree: str, folder: Path) -> List[str]:
    """Make `folder`/ROOT show the tree. Returns the words to put before the command that uses it.

    An ordinary user can mount an overlay from Linux 5.11 on. Where that fails, the tree is copied.
    """
    write_private(folder, {"overlay.py": _OVERLAY, f"{ROOT}/": "", "upper/": "", "work/": ""})
    (folder / "upper").chmod(0o755)
    (folder / "lower").symlink_to(tree)
    words = [sys.executable, "-I", "-S", str(folder / "overlay.py")]
    if not subprocess.call([*words, "true"], stderr=subprocess.DEVNULL):
        return words
    done = subprocess.run(["cp", "-a", "--reflink=auto", f"{tree}/.", str(folder / ROOT)], stderr=subprocess.PIPE)
    said = done.stderr.decode(errors="replace").splitlines()
    said = [line for line in said if "Permission denied" not in line]  # enroot's mount points have mode 0
    if said:
        fact = f"--writable needs a copy of the image on this host, in {folder}, and that failed"
        fix = f"it has {shutil.disk_usage(str(folder)).free / 1e6:,.0f} MB free: make room there, or use Docker"
        raise HvdctrError(fact, fix, detail="\n".join(said[:3]))
    return []
