"""Runs in the image's Python: installs packages into a folder of their own, beside the image's.

    install_packages.py REQUEST.json

pip runs in a virtual environment that sees the image's packages. So it fetches none of them again, and removes none.
What is left is that environment's folders, a .pth file that puts them first, and REQUEST.json with the outcome.
"""

import glob
import json
import os
import re
import site
import subprocess
import sys
import venv
from email.parser import HeaderParser
from typing import Dict, Iterable, List, Optional

NO_PIP = 100  # an exit status
# What is built for the image's CUDA, or against what is.
_KEPT = re.compile(
    r"(nvidia-|intel-)?(tensorflow(-cpu|-gpu|-cpu-aws)?|horovod|torch(vision|audio)?|jax(lib)?)|nvidia-.*"
)
_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-gpu", "nvidia-tensorflow", "intel-tensorflow")
_NCCLS = ("nvidia-nccl-cu11", "nvidia-nccl-cu12", "nvidia-nccl-cu13")


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _installed(folders: Iterable[str]) -> Dict[str, str]:
    """The version of each package. The first folder that has it counts."""
    found: Dict[str, str] = {}
    for folder in map(glob.escape, folders):
        for path in glob.glob(folder + "/*.dist-info/METADATA") + glob.glob(folder + "/*.egg-info/PKG-INFO"):
            with open(path, encoding="utf-8", errors="replace") as stream:
                fields = HeaderParser().parse(stream)
            found.setdefault(canonical(fields["Name"] or ""), fields["Version"])
    return found


def _other_names(have: Dict[str, str]) -> Dict[str, str]:
    """The names under which a package may ask for the image's TensorFlow or NCCL, and pip would not know them."""
    nccl: Optional[str] = re.split("[-+]", os.environ.get("NCCL_VERSION", ""))[0]
    found = {}
    for names, otherwise in ((_TENSORFLOWS, None), (_NCCLS, nccl)):
        version = next((have[name] for name in names if name in have), otherwise)
        found.update({name: version for name in names if version and name not in have})
    return found


def _write(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w", encoding="utf-8") as stream:
        stream.write(text)


def _leave_only_packages(prefix: str, scaffolding: List[str]) -> None:
    for path in scaffolding:
        os.unlink(path)
    for path in filter(os.path.isfile, glob.glob(prefix + "/bin/*")):
        with open(path, "rb") as stream:
            first, rest = stream.readline(), stream.read()
        if first.startswith(os.fsencode(f"#!{prefix}/bin/python")):
            with open(path, "wb") as stream:
                stream.write(os.fsencode(f"#!{sys.executable}\n") + rest)


def main(request_path: str) -> int:
    with open(request_path, encoding="utf-8") as stream:
        request = json.load(stream)
    prefix, scratch = request["prefix"], os.path.dirname(request_path)
    images = [each for each in sys.path[1:] if os.path.isdir(each)]
    if not any(os.path.isdir(each + "/pip") for each in images):
        return NO_PIP
    have, asked = _installed(images), set(request["asked"])
    if asked.intersection(_TENSORFLOWS):
        asked.update(_TENSORFLOWS)
    others = {name: version for name, version in _other_names(have).items() if name not in asked}
    for name, version in others.items():
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        _write(f"{scratch}/others/{name.replace('-', '_')}-{version}.dist-info/METADATA", metadata)
    kept = {
        name: version for name, version in {**have, **others}.items() if _KEPT.fullmatch(name) and name not in asked
    }
    _write(scratch + "/kept.txt", "".join(f"{name}=={version}\n" for name, version in kept.items()))

    venv.EnvBuilder(symlinks=True).create(prefix)
    (packages,) = glob.glob(prefix + "/lib/*/site-packages")
    _write(packages + "/image.pth", "\n".join([*images, scratch + "/others"]))
    scaffolding = [*glob.glob(prefix + "/bin/*"), prefix + "/pyvenv.cfg", packages + "/image.pth"]
    pip = [prefix + "/bin/python", "-m", "pip", "install", "--constraint", scratch + "/kept.txt"]
    status = subprocess.call([*pip, *request["arguments"]])
    _leave_only_packages(prefix, scaffolding)

    first = next(each for each in images if each in site.getsitepackages())
    add = f"import site, sys; n = len(sys.path); site.addsitedir({packages!a}); new = sys.path[n:]; del sys.path[n:]"
    _write(f"{prefix}/{request['pth']}", f"{add}; n = (sys.path + [{first!a}]).index({first!a}); sys.path[n:n] = new\n")
    added = _installed([packages])
    hidden = {name: have[name] for name in added if name in have}
    _write(request_path, json.dumps({"site": os.path.realpath(first), "added": added, "hidden": hidden, "kept": kept}))
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
