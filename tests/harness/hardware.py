"""Stand-ins for the hardware that a test machine lacks."""

import contextlib
import subprocess

from tests.harness import needs
from tests.harness.images import DATA

H100 = "NVIDIA H100 80GB HBM3"
DRIVER_LIBRARIES = (
    *("libcuda.so.1", "libnvidia-ml.so.1", "libnvcuvid.so.1", "libnvoptix.so.1"),
    *("libEGL_nvidia.so.0", "libGLX_nvidia.so.0", "libvdpau_nvidia.so.1"),
)


def driver(folder, seen_at, name, count, used=0, model=H100, driver="570.86.10", status=0, version=12080, seconds=0):
    """Builds a libcuda whose cuInit gives this status, or with None none.

    Returns an ldconfig that lists it, and an nvidia-smi that answers our questions and refuses all else.
    """
    settings = [f"-DSTATUS={status or 0}", f"-DVERSION={version}", f"-DDEVICES={count}"]
    build = [needs.program("gcc"), "-shared", "-fPIC", *settings, "-o", folder / "libcuda.so.1", DATA / "libcuda.c"]
    subprocess.run(build, check=True)
    listed = [*(DRIVER_LIBRARIES if status is not None else ()), "libEGL.so.1"]
    ldconfig = "".join(f"echo '\t{each} (libc6,x86-64) => {seen_at}/libcuda.so.1'\n" for each in listed)
    rows = "".join(f'echo "{index}, GPU-{name}{index}$more"\n' for index in range(count))
    smi = f"""#!/bin/sh
{f"sleep {seconds}" if seconds else ""}
case $* in
"--query-gpu=index,uuid --format=csv,noheader") more= ;;
"--query-gpu=index,uuid,memory.used,memory.total,driver_version,name --format=csv,noheader,nounits")
    more=", {used}, 81559, {driver}, {model}" ;;
"--query-gpu=index,memory.used --format=csv,noheader,nounits") echo 0, {used}; exit ;;
"--query-gpu=index,uuid,utilization.gpu,memory.used --format=csv,noheader,nounits") more=", 87, {used}" ;;
*) exit 2 ;;
esac
{rows}"""
    return {"ldconfig": f"#!/bin/sh\n{ldconfig}", "nvidia-smi": smi}


@contextlib.contextmanager
def gpus(host, count, **more):
    programs = driver(host.folder, "/run/host", host.name, count, **more)
    with host.having("ldconfig", programs["ldconfig"]), host.having("nvidia-smi", programs["nvidia-smi"]):
        yield


def nvidia_driver(host, version):
    module = (
        f"mount -t tmpfs tmpfs /sys/module && mkdir /sys/module/nvidia && echo {version} >/sys/module/nvidia/version"
    )
    return host.changed(module, "umount --lazy /sys/module")


def device(host, path):
    """A /dev of the host's own, with this device file in it."""
    private_dev = f"""
        mkdir -p /run/dev && mount -t tmpfs -o mode=755 tmpfs /run/dev && cd /run/dev &&
        mkdir -p pts shm $(dirname {path}) && cp -a /dev/null {path} &&
        cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx /dev/fd /dev/std* . &&
        mount --bind /dev/pts pts && mount --bind /dev/shm shm && mount --rbind /run/dev /dev && umount --lazy /run/dev
    """
    return host.changed(private_dev, "umount --lazy /dev")


@contextlib.contextmanager
def rdma(host, with_device):
    """A card in /sys whose first port is up, and perhaps its file in /dev."""
    card = """
        mount -t tmpfs tmpfs /sys/class && mkdir -p /sys/class/infiniband/mlx5_0/ports && cd /sys/class/*/*/ports &&
        mkdir 1 2 && echo 4: ACTIVE >1/state && echo 1: DOWN >2/state
    """
    with (
        host.changed(card, "umount --lazy /sys/class"),
        device(host, "infiniband/uverbs0") if with_device else contextlib.nullcontext(),
    ):
        yield
