"""enroot, on a tree that we unpacked. The site's hooks bring in the GPUs and the RDMA devices."""

import posixpath
import re

from hvdctr.runtimes.common import etc_mounts, nvidia_hook_env
from hvdctr.runtimes.spec import Command, ContainerSpec, Mount, Node

_BUILD_MOUNTS = """\
/proc /proc none x-create=dir,rbind
/sys /sys none x-create=dir,rbind
/dev /dev none x-create=dir,rbind
/etc/hosts /etc/hosts none x-create=file,bind,ro,nofail,silent
/etc/resolv.conf /etc/resolv.conf none x-create=file,bind,ro,nofail,silent
"""


def command(spec: ContainerSpec, node: Node) -> Command:
    trees, name = posixpath.split(spec.root)
    hooks = nvidia_hook_env(spec) | ({"MELLANOX_VISIBLE_DEVICES": "all"} if node.mellanox else {})
    env = hooks | {  # a hook prefers the host's value of a variable to the container's
        "ENROOT_DATA_PATH": trees,
        "ENROOT_RUNTIME_PATH": f"{spec.scratch}/enroot",  # the default needs a login session
        "ENROOT_CACHE_PATH": f"{spec.scratch}/enroot",
        "ENROOT_LOGIN_SHELL": "n",  # a login shell would reset the image's PATH
        "ENROOT_REMAP_ROOT": "n",  # sshd drops every login under a pretended root
        "ENROOT_ALLOW_SUPERUSER": "y" if node.uid == 0 and not spec.building else "n",
        "ENROOT_UNSHARE_NET": "n",
    }
    files = {"rc": 'exec "$@"\n'}
    argv = [node.program, "start", "--rc", f"{spec.scratch}/rc"]
    mounts = spec.ordered_mounts
    if spec.building:
        # No hooks: they would rewrite /etc/passwd, and leave other marks of this machine in the image.
        env |= {"ENROOT_SYSCONF_PATH": f"{spec.scratch}/enroot", "ENROOT_CONFIG_PATH": f"{spec.scratch}/config"}
        files["config/mounts.d/build.fstab"] = _BUILD_MOUNTS
        argv += ["--root", "--rw"]
    else:
        # enroot's hook writes the user into /etc/passwd. On the shadow file, see common.account_files.
        files["shadow"] = ""
        mounts += etc_mounts(spec, "shadow")
    for variable, value in hooks.items():
        argv += ["--env", f"{variable}={value}"]
    for mount in mounts:
        argv += ["--mount", _fstab_entry(mount)]
    return Command((*argv, name, *spec.command), env, files=files)


def _fstab_entry(mount: Mount) -> str:
    def escaped(path: str) -> str:
        return re.sub(r"[\s:\\]", lambda mark: "".join(f"\\{byte:03o}" for byte in mark[0].encode()), path)

    return f"{escaped(mount.source)}:{escaped(mount.target)}:none:x-create=auto,rbind" + ",ro" * mount.read_only
