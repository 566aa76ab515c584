"""Apptainer or Singularity, on a tree that we unpacked: a "sandbox", which needs neither FUSE nor a loop device."""

from hvdctr.remote.common.containers import TREE, Command, Node, Probe
from hvdctr.remote.common.facts import USER_NAMESPACES_FIX
from hvdctr.runtimes.base import ContainerSpec, Mount, Runtime, outer_first
from hvdctr.runtimes.common import DRIVER, account_files, as_mount_option, driver_mounts, env_without_hook, etc_mounts

_NO_NAMESPACE = ("Apptainer cannot make a user namespace", USER_NAMESPACES_FIX)
_FAILURES = {
    "disallows users from running sandbox": (
        "this site's Apptainer does not run unpacked images",
        "ask for `allow container dir = yes` in apptainer.conf, or use another --runtime",
    ),
    "user bind control disabled": (
        "this site's Apptainer lets users mount nothing",
        "ask for `user bind control = yes` in apptainer.conf, or use another --runtime",
    ),
    "Failed to create user namespace": _NO_NAMESPACE,
    "Could not write info to setgroups": _NO_NAMESPACE,
}
# A user's own defaults for these options would cut the worker off from its host, or change who and where it is.
_OVERRIDDEN = (
    "COMPAT CONTAINALL FAKEROOT HOME HOSTNAME IPC NET NV NVCCLI OVERLAY PID UNSHARE_IPC UNSHARE_NET UNSHARE_PID "
    "WRITABLE WRITABLE_TMPFS"
)
_PRIVATE = ("/tmp", "/var/tmp", "/run")


class Apptainer(Runtime):
    probe = Probe("apptainer", other_name="singularity")
    image_form = TREE
    has_own_overlay = True
    failures = _FAILURES

    def command(self, spec: ContainerSpec, node: Node) -> Command:
        files = account_files(node.user, node.uid, node.gid, spec.home)
        mounts = [*spec.mounts, *etc_mounts(spec, *files)]
        taken = [mount.target for mount in mounts]
        # The driver is mounted as under bwrap, so that a job finds it in one place under every runtime.
        for folder in (each for each in (*_PRIVATE, *([DRIVER] if spec.gpus else [])) if each not in taken):
            files[f"private{folder}/"] = ""
            mounts.append(Mount(f"{spec.scratch}/private{folder}", folder))
        mounts = outer_first(mounts + driver_mounts(spec, node))
        argv = [node.program, "exec", "--cleanenv", "--no-home", "--no-mount", "cwd,tmp", "--pwd", "/"]
        # These two together give the host's /dev, with its GPUs, RDMA devices and shared memory, at any site.
        argv += ["--contain", "--bind", "/dev"]
        if spec.writable:  # a set-user-id Apptainer keeps overlays for root, unless it is told to do without that
            files["overlay/"] = ""
            argv += ["--overlay", f"{spec.scratch}/overlay", *(["--userns"] if node.uid else [])]
        argv += [word for mount in mounts for word in ("--mount", as_mount_option(mount))]
        # Not --env, whose values Apptainer evaluates as a shell would. This also drops those of APPTAINERENV_*.
        variables = [f"{name}={value}" for name, value in env_without_hook(spec, node).items()]
        return Command(
            (*argv, spec.root, "env", "-i", *variables, *spec.command),
            {f"{prefix}_{name}": "" for prefix in ("APPTAINER", "SINGULARITY") for name in _OVERRIDDEN.split()},
            files=files,
            mount_points=tuple((mount.source, mount.target) for mount in mounts),
        )
