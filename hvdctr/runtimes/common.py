"""What several runtimes set up in the same way."""

from hvdctr.remote.common.containers import Node
from hvdctr.runtimes.base import ContainerSpec, Mount

DRIVER = "/usr/local/nvidia"  # where NVIDIA's images look for the driver's files
DISABLE_REQUIRE = "NVIDIA_DISABLE_REQUIRE"  # the hook then overlooks what the image demands of the driver
HOOK_FAILURES = {
    "requirement error": (
        "its NVIDIA driver is too old for the image",
        "have it upgraded, or use an older image; --env NVIDIA_DISABLE_REQUIRE=1 tries regardless",
    ),
    "nvidia-container-cli: ": ("NVIDIA's hook has failed", "see its words above, and whether nvidia-smi works there"),
}


def account_files(user: str, uid: int, gid: int, home: str) -> dict[str, str]:
    """/etc files for a container with one user, since ssh and sshd refuse to work for a nameless one.

    The shadow file is empty because sshd turns away a user whose namesake in the image is locked, as `ubuntu` is.
    """
    users = {user: f"{uid}:{gid}::{home}:/bin/sh"}
    users.setdefault("root", "0:0::/root:/bin/sh")
    users.setdefault("sshd", "65533:65534::/run/sshd:/bin/false")
    users.setdefault("nobody", "65534:65534::/:/bin/false")
    groups = {0: "root", 65534: "nogroup"}
    groups.setdefault(gid, user)
    return {
        "passwd": "".join(f"{name}:*:{entry}\n" for name, entry in users.items()),
        "group": "".join(f"{name}:*:{number}:\n" for number, name in groups.items()),
        "shadow": "",
    }


def etc_mounts(spec: ContainerSpec, *names: str) -> list[Mount]:
    return [Mount(f"{spec.scratch}/{name}", f"/etc/{name}", read_only=True) for name in names]


def nvidia_hook_env(spec: ContainerSpec) -> dict[str, str]:
    """The variables for NVIDIA's hook. NGC images ask for all GPUs, and would fail on a host with none."""
    if not spec.gpus:
        return {"NVIDIA_VISIBLE_DEVICES": "void"}
    asked = spec.image_env.get("NVIDIA_DRIVER_CAPABILITIES", "").split(",")
    capabilities = ["all"] if "all" in asked else dict.fromkeys(filter(None, [*asked, "compute", "utility"]))
    return {
        "NVIDIA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in spec.gpus),
        "NVIDIA_DRIVER_CAPABILITIES": ",".join(capabilities),  # the checks need libcuda and nvidia-smi
        **{name: value for name, value in spec.image_env.items() if name == DISABLE_REQUIRE},
    }


def cuda_env(spec: ContainerSpec) -> dict[str, str]:
    """Tell CUDA to use only the chosen GPUs, for runtimes that do not hide the others' devices."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in spec.gpus)}


def driver_mounts(spec: ContainerSpec, node: Node) -> list[Mount]:
    """The NVIDIA driver's files, for a runtime that has no hook to bring them in."""
    files = node.driver_files.items() if spec.gpus else ()
    return [Mount(path, f"{DRIVER}/{'lib64' if '.so' in name else 'bin'}/{name}", True) for name, path in files]


def env_without_hook(spec: ContainerSpec, node: Node) -> dict[str, str]:
    """The image's variables, with those that choose the GPUs and lead to the `driver_mounts`."""
    env = dict(spec.image_env) | (cuda_env(spec) if node.gpus else {})
    for variable, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib64")) if spec.gpus else ():
        env[variable] = ":".join(filter(None, [env.get(variable), f"{DRIVER}/{folder}"]))
    return env


def as_mount_option(mount: Mount) -> str:
    """The value of Docker's --mount, which Apptainer has too."""
    fields = ["type=bind", f"source={mount.source}", f"target={mount.target}"]
    return ",".join(map(csv_field, fields + (["readonly"] if mount.read_only else [])))


def csv_field(field: str) -> str:
    return '"' + field.replace('"', '""') + '"' if any(mark in field for mark in ',"\n') else field
