"""enroot, on a tree that we unpacked. The site's hook brings in the NVIDIA driver."""

import posixpath
import re
import shlex
from collections.abc import Iterable

from hvdctr.remote.common.containers import GPUS, TREE, Command, Limit, Node, Probe
from hvdctr.remote.common.facts import USER_NAMESPACES_FIX
from hvdctr.remote.common.shell import exports
from hvdctr.runtimes.base import ContainerSpec, Mount, Runtime
from hvdctr.runtimes.common import HOOK_FAILURES, account_files, cuda_env, nvidia_hook_env

_TREE_LOCKED = "Could not acquire rootfs lock"
_FAILURES = HOOK_FAILURES | {
    "Command not found: nvidia-container-cli": (
        "enroot cannot hand out GPUs",
        "have libnvidia-container-tools installed there, or pass --runtime bwrap or --gpus 0",
    ),
    _TREE_LOCKED: (
        "enroot cannot lock the image's folder: too many hosts share it, or its file system has no locks",
        "set HVDCTR_HOME to a folder on the hosts' own disks, or raise --start-timeout",
    ),
}
_NO_HOOK = Limit(
    r"\nfound=\Z",
    "it cannot hand out GPUs without nvidia-container-cli",
    "have libnvidia-container-tools or bubblewrap installed there, or pass --gpus 0",
    GPUS,
)
_BUILD_MOUNTS = """\
/proc /proc none x-create=dir,rbind
/sys /sys none x-create=dir,rbind
/dev /dev none x-create=dir,rbind
/etc/hosts /etc/hosts none x-create=file,bind,ro,nofail,silent
/etc/resolv.conf /etc/resolv.conf none x-create=file,bind,ro,nofail,silent
"""


class Enroot(Runtime):
    probe = Probe(
        "enroot",
        ("enroot-nsenter", "--user", "--mount", "true"),
        USER_NAMESPACES_FIX,
        skipped_by_root=True,
        helpers=("nvidia-container-cli",),
        limits=(_NO_HOOK,),
    )
    image_form = TREE
    failures = _FAILURES

    def command(self, spec: ContainerSpec, node: Node) -> Command:
        trees, name = posixpath.split(spec.root)
        own_folder, prefix = f"{spec.scratch}/enroot", []
        if re.search(r"[\s\\]", spec.root + spec.scratch):  # enroot writes these paths into fstab lines as they are
            trees, name = f"/tmp/hvdctr-enroot-{node.uid}", "root"
            own_folder, prefix = f"{trees}/enroot", _showing_at(spec.root, trees, name, node)
        # Unless the site has set ENROOT_RESTRICT_DEV, the container has all of /dev, whatever the hook is told.
        hooks = nvidia_hook_env(spec) | (cuda_env(spec) if node.gpus else {})
        env = hooks | {  # a hook prefers the host's value of a variable to the container's
            "ENROOT_DATA_PATH": trees,
            "ENROOT_RUNTIME_PATH": own_folder,  # the default needs a login session
            "ENROOT_CACHE_PATH": own_folder,
            "ENROOT_LOGIN_SHELL": "n",  # a login shell would reset the image's PATH
            "ENROOT_REMAP_ROOT": "n",  # sshd drops every login under a pretended root
            "ENROOT_ALLOW_SUPERUSER": "y" if node.uid == 0 and not spec.building else "n",
            "ENROOT_ROOTFS_WRITABLE": "n",  # many sites turn it on, and all of a user's jobs share the tree
            "ENROOT_MOUNT_HOME": "n",
        }
        env |= {f"ENROOT_UNSHARE_{kind}": "n" for kind in ("NET", "PID", "IPC", "UTS")}
        # enroot takes an image's variables from /etc/environment, and Apptainer's images keep them elsewhere.
        theirs = exports({name: value for name, value in spec.image_env.items() if name not in hooks})
        files = {"rc": f'if [ -d /.singularity.d/env ]; then :\n{theirs}fi\nexec "$@"\n', "conf": ""}
        argv = [node.program, "start", "--rc", f"{spec.scratch}/rc", "--conf", f"{spec.scratch}/conf"]
        if spec.building:
            # No hooks: they would rewrite /etc/passwd, and leave other marks of this machine in the image.
            env |= {"ENROOT_SYSCONF_PATH": own_folder, "ENROOT_CONFIG_PATH": f"{spec.scratch}/config"}
            files["config/mounts.d/build.fstab"] = _BUILD_MOUNTS
            argv += ["--root", "--rw"]
        else:
            accounts = account_files(node.user, node.uid, node.gid, spec.home)
            files |= accounts | {"conf": _replace_accounts(spec.scratch, accounts)}
            argv += ["--rw"] if spec.writable else []
        for variable, value in hooks.items():
            argv += ["--env", f"{variable}={value}"]
        # Not through the Mellanox hook, which hides other makers' cards, and fails where ib_umad is not loaded.
        mounts = spec.ordered_mounts + ([Mount("/dev/infiniband", "/dev/infiniband")] if node.rdma_devices else [])
        entries = [_fstab_fields(mount) for mount in mounts]
        if any(":" in mount.source + mount.target for mount in mounts):  # which --mount would take for a separator
            files["conf"] += f"mounts() {{ printf '%s\\n' {shlex.join(map(' '.join, entries))}; }}\n"
        else:
            argv += [word for fields in entries for word in ("--mount", ":".join(fields))]
        return Command((*prefix, *argv, name, *spec.command), env, files=files)

    def retry(self, spec: ContainerSpec, said: str) -> ContainerSpec | None:
        """Try again if the tree is locked: hosts that share it start in turn, and enroot waits only 30 s."""
        return spec if _TREE_LOCKED in said else None


def _replace_accounts(scratch: str, names: Iterable[str]) -> str:
    """A hook that puts our /etc/passwd in place of enroot's, which would bring in the host's .bashrc.

    Mounting our files would not last: each start of the tree renames new ones over them.
    """
    return f"""\
hooks() {{
    for name in {" ".join(names)}; do
        new=$(mktemp "$ENROOT_ROOTFS/etc/.new.XXXXXX")
        cat {shlex.quote(scratch)}/"$name" >"$new"
        chmod 644 "$new"
        mv "$new" "$ENROOT_ROOTFS/etc/$name"
    done
}}
"""


def _showing_at(tree: str, folder: str, name: str, node: Node) -> list[str]:
    """The words that run a command in a mount namespace in which an empty folder of the host's holds the tree."""
    lines = f"tmpfs {folder} tmpfs mode=700\n{_escaped(tree)} {folder}/{name} none x-create=dir,rbind"
    script = 'mkdir -p "$0" && [ ! -L "$0" ] && printf "%s\\n" "$1" | enroot-mount - && shift && exec "$@"'
    return ["enroot-nsenter", *(["--user"] if node.uid else []), "--mount", "/bin/sh", "-c", script, folder, lines]


def _escaped(path: str) -> str:
    return re.sub(r"[ \t\n\\]", lambda mark: f"\\{ord(mark[0]):03o}", path)


def _fstab_fields(mount: Mount) -> tuple[str, ...]:
    options = "x-create=auto,rbind,ro" if mount.read_only else "x-create=auto,rbind"
    return _escaped(mount.source), _escaped(mount.target), "none", options
