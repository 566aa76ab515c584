"""Older frameworks with Horovod, as folders to mount in the CPU image.

The TensorFlows have the versions of NGC 21.06, on Python 3.6. The PyTorch is one that Horovod can still be built for.
Each takes minutes to make, and is then kept.
"""

import shutil

from hvdctr.remote.common.files import locked
from tests.harness import needs
from tests.harness.command import hvdctr, output

RELEASES = {"1.15": ["tensorflow==1.15.5", "protobuf<3.20", "keras==2.2.4", "h5py<3"], "2.5": ["tensorflow-cpu==2.5.0"]}
FOLDER = needs.CACHE / "tensorflow"
_BUILD = {f"HOROVOD_WITHOUT_{name}": 1 for name in ("GLOO", "MXNET")} | {"HOROVOD_WITH_MPI": 1, "MAKEFLAGS": "-j2"}
# Their headers took these two for granted before GCC 11. The last leaves out the debugging information.
_BUILD["CXXFLAGS"] = "-include limits -include stdexcept -gtoggle"


def installed(release, cpu_image):
    """Its Horovod is compiled in the image, against the image's Open MPI. `release` may also be `pytorch`."""
    prefix = FOLDER / release
    with locked(FOLDER / f"installing-{release}"):
        if not (prefix / "bin/horovodrun").exists():
            shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted run has left
            _install(release, prefix, cpu_image)
    return prefix


def _install(release, prefix, cpu_image):
    is_pytorch = release == "pytorch"
    wanted = ["python=3.10", "pytorch=1.13=cpu*", "numpy<2", "setuptools<70"] if is_pytorch else ["python=3.6"]
    output(needs.program("micromamba"), "create", "-qy", "-p", prefix, "-c", "conda-forge", *wanted, "pip", "wheel")
    pip, plainly = [prefix / "bin/python3", "-m", "pip", "--quiet"], ["--no-deps", "--no-build-isolation"]
    needed = ["cffi", "cloudpickle", "psutil", "pyyaml", "packaging"]
    output(*pip, "install", "--prefer-binary", *needed, *([] if is_pytorch else ["dataclasses", *RELEASES[release]]))
    output(*pip, "download", *plainly, "--dest", prefix / "source", f"horovod=={'0.28.1' if is_pytorch else '0.22.0'}")
    kinds = ("PYTORCH", "TENSORFLOW") if is_pytorch else ("TENSORFLOW", "PYTORCH")
    settings = _BUILD | {f"HOROVOD_WITH_{kinds[0]}": 1, f"HOROVOD_WITHOUT_{kinds[1]}": 1}
    variables = [f"--env={name}={value}" for name, value in settings.items()]
    (source,) = (prefix / "source").iterdir()
    line = f"launch --runtime bwrap --image {cpu_image} --mount {prefix}"
    hvdctr(line, *variables, *pip, "install", "--no-index", *plainly, source, cwd=prefix)


def with_channels_first(cpu_image):
    """A folder with Intel's build of TensorFlow 1.15, to put before the other. It can convolve NCHW on a CPU."""
    folder, python = FOLDER / "1.15-mkl", installed("1.15", cpu_image) / "bin/python3"
    with locked(FOLDER / "installing-mkl"):
        if not folder.exists():
            output(python, "-m", "pip", "install", "-q", "--no-deps", f"--target={folder}", "intel-tensorflow==1.15.2")
    return folder
