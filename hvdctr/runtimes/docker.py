"""Docker, through its command: nodes have no SDK."""

from dataclasses import replace

from hvdctr.remote.common.containers import DOCKER_IMAGE, GPUS, NETWORK, Command, Limit, Node, Probe
from hvdctr.runtimes.base import ContainerSpec, Runtime
from hvdctr.runtimes.common import HOOK_FAILURES, account_files, as_mount_option, csv_field, etc_mounts, nvidia_hook_env

_STACK_BYTES = 64 << 20  # what NGC images recommend
_ROOTLESS = "name=rootless"
_NO_GPUS = ("Docker cannot hand out GPUs", "have the NVIDIA Container Toolkit installed there, or pass --gpus 0")
_FAILURES = HOOK_FAILURES | dict.fromkeys(
    ("could not select device driver", "failed to discover GPU vendor from CDI"), _NO_GPUS
)
_INFO = (
    "version={{.ServerVersion}} data={{.DockerRootDir}} {{.SecurityOptions}} "
    "{{range $name, $_ := .Runtimes}}{{$name}} {{end}}"
)
_LIMITS = (
    Limit(
        r"(podman|can't evaluate field).*\nuid=[1-9]",  # podman's `info` has other fields
        "this `docker` is podman, whose rootless containers hvdctr cannot set up",
        "install bubblewrap or enroot there",
    ),
    Limit(
        r"data=/var/snap/.*\nrun=/tmp/",
        "it is the snap, which cannot mount from /tmp",
        "set HVDCTR_HOME to a folder in your home whose name starts with no dot, or use another --runtime",
    ),
    Limit(
        rf"version=(1?\d|2[0-8]|29\.[0-4])\..*{_ROOTLESS}",
        "before 29.5, rootless Docker cannot give a container the host's network",
        "upgrade it, or use another --runtime",
        NETWORK,
    ),
    Limit(
        r"\A(?![^\n]*nvidia)(?!.*\nfound=nvidia)",
        "it cannot hand out GPUs without the NVIDIA Container Toolkit",
        "have that or bubblewrap installed there, or pass --gpus 0; --runtime docker tries regardless",
        GPUS,
    ),
)


class Docker(Runtime):
    probe = Probe(
        "docker",
        test=("docker", "version", "--format", "{{.Server.Version}}"),
        fix="start the Docker daemon, and ask an administrator to add you to the docker group",
        info=("docker", "info", "--format", _INFO),
        helpers=("nvidia-container-runtime-hook", "nvidia-container-toolkit", "nvidia-cdi-hook"),
        limits=_LIMITS,
    )
    image_form = DOCKER_IMAGE
    failures = _FAILURES

    def command(self, spec: ContainerSpec, node: Node) -> Command:
        # Under rootless Docker the container's root is the user, and any other id is a stranger to the host.
        uid, gid, groups = (0, 0, ()) if _ROOTLESS in node.runtime_info else (node.uid, node.gid, node.groups)
        argv = [node.program, "run", "--rm", "--init", "--pull=never", "--no-healthcheck", "--log-driver=none"]
        argv += [f"--name={spec.name}", "--network=host", "--ipc=host", "--userns=host", "--security-opt=label=disable"]
        argv += [f"--user={uid}:{gid}", *(f"--group-add={group}" for group in groups)]
        if spec.unlimited_memlock:
            argv += ["--ulimit=memlock=-1", f"--ulimit=stack={_STACK_BYTES}"]
        if spec.owned and not spec.writable:  # or what a job writes there would be lost without a word
            taken = [mount.target for mount in spec.mounts]
            argv += ["--read-only", *(f"--tmpfs={each}:exec" for each in ("/tmp", "/var/tmp") if each not in taken)]
        if spec.gpus:
            devices = csv_field("device=" + ",".join(gpu.uuid for gpu in spec.gpus))
            argv.append("--runtime=nvidia" if spec.by_nvidia_runtime else f"--gpus={devices}")
        if node.rdma_devices:
            argv += ["--cap-add=IPC_LOCK", *(f"--device={device}" for device in node.rdma_devices)]
        argv += [f"--env={name}={value}" for name, value in {**spec.image_env, **nvidia_hook_env(spec)}.items()]
        files = account_files(node.user, uid, gid, spec.home)
        argv += [f"--mount={as_mount_option(each)}" for each in spec.ordered_mounts + etc_mounts(spec, *files)]
        argv += ["--workdir=/", f"--entrypoint={spec.command[0]}", spec.root, *spec.command[1:]]
        return Command(tuple(argv), files=files, stop=(node.program, "rm", "--force", "--volumes", spec.name))

    def runs_as_root(self, node: Node) -> bool:
        return node.uid == 0 or _ROOTLESS in node.runtime_info

    def retry(self, spec: ContainerSpec, said: str) -> ContainerSpec | None:
        if "--runtime=nvidia" in said and not spec.by_nvidia_runtime:
            return replace(spec, by_nvidia_runtime=True)
        # A rootless or nested daemon may not raise limits, and says so only when it is asked to.
        if "error setting rlimit" in said and spec.unlimited_memlock:
            return replace(spec, unlimited_memlock=False)
        return None
