"""The first process of a test host. It runs as root in new namespaces, and the host ends when its input does."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC = 1, 32, 4096, 16384
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind=None, flags=0, data=None):
    source, target, kind, data = (each and os.fsencode(each) for each in (source, target, kind, data))
    if libc.mount(source, target, kind, ctypes.c_ulong(flags), data):
        raise OSError(ctypes.get_errno(), f"cannot mount {source} on {target}: {os.strerror(ctypes.get_errno())}")


def bind(source, target, read_only=False):
    mount(source, target, flags=MS_BIND | MS_REC)
    if read_only:
        mount(None, target, flags=MS_BIND | MS_REMOUNT | MS_RDONLY)


def handle(path):
    """A name for a folder that keeps working after something is mounted over it."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def make_private(own):
    resolver = Path("/etc/resolv.conf").read_text() if os.path.exists("/etc/resolv.conf") else ""
    mount("overlay", "/etc", "overlay", data=f"lowerdir=/etc,upperdir={own}/etc,workdir={own}/etc-work")
    Path("/etc/resolv.conf").unlink(missing_ok=True)  # it may be a link into /run
    Path("/etc/resolv.conf").write_text(resolver)
    for name in ("home", "root", "tmp"):
        bind(f"{own}/{name}", f"/{name}")
    mount("tmpfs", "/run", "tmpfs", data="mode=755")
    mount("tmpfs", "/dev/shm", "tmpfs")
    for name in ("sshd", "lock", "host"):
        os.mkdir(f"/run/{name}")
    bind(own, "/run/host")


def expose(source, path, read_only):
    """Show a folder of the machine at a path, to every user, even if it lies in a folder that only root may enter."""
    for above in reversed(Path(path).parents):
        if above.exists() and not above.stat().st_mode & 0o001:
            mount("tmpfs", above, "tmpfs", data="mode=755")
    os.makedirs(path, exist_ok=True)
    bind(source, path, read_only)


def write_accounts(user, uid):
    for name, lines in {
        "passwd": [f"{user}:*:{uid}:{uid}::/home/{user}:/bin/bash"],
        "group": [f"{user}:*:{uid}:"],
        "subuid": [f"{user}:900000:65536"],
        "subgid": [f"{user}:900000:65536"],
    }.items():
        with open(f"/etc/{name}", "a") as stream:
            stream.writelines(line + "\n" for line in lines)


def main():
    settings = json.loads(sys.argv[1])
    os.umask(0o022)
    exposed = [(handle(source), path, read_only) for source, path, read_only in settings["exposed"]]
    cgroups = handle("/sys/fs/cgroup")
    make_private(handle(settings["folder"]))
    for each in sorted(exposed, key=lambda each: each[1]):
        expose(*each)
    write_accounts(settings["user"], settings["uid"])
    socket.sethostname(settings["name"])
    Path("/etc/hostname").write_text(settings["name"] + "\n")
    if settings["hosts"]:
        Path("/etc/hosts").write_text(settings["hosts"])
        Path("/etc/resolv.conf").write_text("nameserver 127.0.0.1\n")  # nobody is there, so look-ups fail at once
        mount("sysfs", "/sys", "sysfs")
        bind(cgroups, "/sys/fs/cgroup")
        for name in ("kernel", "vm"):  # these are the whole machine's, and dockerd would write to them
            bind(f"/proc/sys/{name}", f"/proc/sys/{name}", read_only=True)
    daemons = []
    for name, argv in settings["daemons"].items():
        with open(f"/run/host/{name}.log", "w") as log:
            daemons.append(subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # orphans come to us
    print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)


main()
