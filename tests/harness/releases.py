"""Older releases of TensorFlow and Horovod on Python 3.6, as folders to mount in the CPU image.

They have the versions of NGC 21.06. Each takes minutes to make, and is then kept.
"""

from tests.harness import needs
from tests.harness.command import hvdctr, output

RELEASES = {"1.15": ["tensorflow==1.15.5", "protobuf<3.20"], "2.5": ["tensorflow-cpu==2.5.0"]}
HOROVOD = "horovod==0.22.0"
FOLDER = needs.CACHE / "tensorflow"
_BUILD = {f"HOROVOD_WITHOUT_{name}": 1 for name in ("GLOO", "MXNET", "PYTORCH")}
_BUILD |= {"HOROVOD_WITH_TENSORFLOW": 1, "HOROVOD_WITH_MPI": 1, "MAKEFLAGS": "-j2"}
_BUILD["CXXFLAGS"] = "-include limits -include stdexcept"  # which their headers took for granted before GCC 11


def installed(release, cpu_image):
    """Its Horovod is compiled in the image, against the image's Open MPI."""
    prefix = FOLDER / release
    if not (prefix / "bin/horovodrun").exists():
        output(needs.program("micromamba"), "create", "-qy", "-p", prefix, "-c", "conda-forge", "python=3.6", "pip")
        pip = [prefix / "bin/python3", "-m", "pip", "--quiet"]
        output(*pip, "install", "--prefer-binary", *RELEASES[release], "cffi", "cloudpickle", "psutil", "pyyaml")
        output(*pip, "install", "dataclasses")
        output(*pip, "download", "--no-deps", "--dest", prefix / "source", HOROVOD)
        variables = [f"--env={name}={value}" for name, value in _BUILD.items()]
        (source,) = (prefix / "source").iterdir()
        line = f"launch --runtime bwrap --image {cpu_image} --mount {prefix}"
        hvdctr(line, *variables, *pip, "install", "--no-index", "--no-deps", source, cwd=prefix)
    return prefix
