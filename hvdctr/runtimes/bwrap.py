"""bubblewrap, on a tree that we unpacked. It has no hooks, so the NVIDIA driver's files are mounted here."""

import os
import struct

from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common.containers import TREE, Command, Node, Probe
from hvdctr.remote.common.facts import USER_NAMESPACES_FIX
from hvdctr.runtimes.base import ContainerSpec, Runtime
from hvdctr.runtimes.common import DRIVER, account_files, driver_mounts, env_without_hook, etc_mounts

# For seccomp: the audit architecture, then the numbers of chown, setuid, setgid, setgroups and their relatives.
_CALLS = {
    "x86_64": (0xC000003E, (92, 93, 94, 260, 105, 106, 113, 114, 116, 117, 119)),
    "aarch64": (0xC00000B7, (54, 55, 143, 144, 145, 146, 147, 149, 159)),
}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_FIELD, _ARCHITECTURE_FIELD = 0, 4
_ALLOW, _ERRNO_ZERO = 0x7FFF0000, 0x00050000


class Bubblewrap(Runtime):
    probe = Probe("bwrap", ("bwrap", "--ro-bind", "/", "/", "true"), USER_NAMESPACES_FIX)
    image_form = TREE

    def command(self, spec: ContainerSpec, node: Node) -> Command:
        # The host's /dev brings its GPUs, RDMA devices and shared memory.
        argv = [node.program, "--bind", spec.root, "/", "--dev-bind", "/dev", "/dev", "--bind", "/proc", "/proc"]
        argv += ["--ro-bind", "/sys", "/sys", "--chdir", "/"]
        for path in ("/etc/hosts", "/etc/resolv.conf"):
            argv += ["--ro-bind-try", path, path]
        env = dict(spec.image_env)
        mounts = spec.ordered_mounts
        if spec.building:
            files = {"seccomp": os.fsdecode(_pretend_root_filter(node.architecture))}
            argv = ["/bin/sh", "-c", 'exec "$@" 9<"$0"', f"{spec.scratch}/seccomp", *argv, "--seccomp", "9"]
            argv += ["--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "ALL"]
        else:
            files = account_files(node.user, node.uid, node.gid, spec.home)
            mounts += etc_mounts(spec, *files) + driver_mounts(spec, node)
            argv += ["--tmpfs", "/tmp", "--tmpfs", "/run", *(["--tmpfs", DRIVER] if spec.gpus else [])]
            env = env_without_hook(spec, node)
        for mount in mounts:
            argv += ["--ro-bind" if mount.read_only else "--bind", mount.source, mount.target]
        if not spec.building and not spec.writable:
            argv += ["--remount-ro", "/"]  # only now, since bwrap has had to make the mount points
        for variable, value in env.items():
            argv += ["--setenv", variable, value]
        return Command((*argv, "--", *spec.command), inherit_env=False, files=files)


def _pretend_root_filter(architecture: str) -> bytes:
    """A seccomp filter under which package managers believe that they are root.

    A user namespace without subordinate ids has one user, so chown to any other fails. The filter makes those calls
    succeed and do nothing, which loses nothing: every file of a finished image is root's.
    """
    if architecture not in _CALLS:
        raise HvdctrError(f"bwrap cannot build images on {architecture}", "build with Docker or enroot")
    audit, calls = _CALLS[architecture]
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_FIELD),
        (_JUMP_IF_EQUAL, 0, len(calls) + 1, audit),
        (_LOAD, 0, 0, _NUMBER_FIELD),
        *((_JUMP_IF_EQUAL, len(calls) - index, 0, number) for index, number in enumerate(calls)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _ERRNO_ZERO),
    ]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
