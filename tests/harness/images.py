"""The images that tests run. They are built into a store of the tests' own, and kept between runs.

`python -m tests.harness.images cpu` builds one ahead of time. A test that needs it meanwhile waits for that build.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from hvdctr.remote.common import folders
from hvdctr.remote.common.files import atomic_file, locked
from tests.harness.command import hvdctr, output
from tests.harness.needs import CACHE

DATA = Path(__file__).parents[1] / "data"
RECIPES = {
    "bare": DATA / "bare.yaml",
    "tiny": DATA / "tiny.yaml",
    "cpu": "cpu",
    "pytorch": "cpu-pytorch",
    "jax": "cpu-jax",
}
HOME = CACHE / "home"
STORE = HOME / "data/images"
# Found now, since every test has an HVDCTR_HOME of its own.
USERS_STORE, USERS_CACHE = folders.data() / "images", folders.cache()


def build(name):
    """Gives the image's path. It takes a second if the recipe has not changed."""
    if name != "bare":
        build("bare")  # all share its base, which two builds must not load into Docker at once
    with locked(CACHE / f"building-{name}"):
        if name == "bare":
            _copy_the_users_cpu_image()
        done = hvdctr("build --json", RECIPES[name], env={"HVDCTR_HOME": str(HOME)})
    return Path(json.loads(done.stdout)["path"])


def _copy_the_users_cpu_image():
    """With its base and its steps, by which `hvdctr build` then sees whether it is what the recipe makes.

    The user's files are only read.
    """
    record, image = USERS_STORE / "cpu.json", USERS_STORE / "cpu.sqsh"
    if (STORE / "cpu.json").exists() or not (record.exists() and image.exists()):
        return
    for path in (*USERS_CACHE.glob("bases/*.tar"), *USERS_CACHE.glob("steps/*.tar.zst")):
        _copy(path, HOME / "cache" / path.parent.name)
    _copy(image, STORE)
    _copy(record, STORE)


def _copy(path, folder):
    folder.mkdir(parents=True, exist_ok=True)
    with path.open("rb") as source, atomic_file(folder / path.name) as target:
        shutil.copyfileobj(source, target)


def remove_from_docker(base):
    """Removes an image and all that were built on it from this machine's Docker, where others may be building too."""
    names = [
        name for name in output("docker", "images", "--format={{.Repository}}:{{.Tag}}").split() if "<" not in name
    ]
    first_layer = _first_layer(base)
    if doomed := [name for name in names if first_layer and _first_layer(name) == first_layer]:
        subprocess.run(["docker", "rmi", *doomed], capture_output=True)


def _first_layer(name):
    argv = ["docker", "image", "inspect", "--format={{index .RootFS.Layers 0}}", name]
    return subprocess.run(argv, capture_output=True, text=True).stdout.strip()


if __name__ == "__main__":
    for each in sys.argv[1:]:
        print(f"built {build(each)}", flush=True)
