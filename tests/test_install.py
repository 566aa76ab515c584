"""Installing hvdctr as users do, away from the checkout, and running the demo from there."""

import os

import pytest

from tests.harness import images, needs
from tests.harness.cluster import REPOSITORY
from tests.harness.command import output
from tests.harness.packaging import UV

pytestmark = pytest.mark.xdist_group("demo")
OLDEST, NEWEST = "3.10", "3.15"


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.thorough(source=["git"])
@pytest.mark.thorough(installer=["uv"])
@pytest.mark.thorough(version=[NEWEST])
def test_the_demo_runs_from_an_installation(tmp_path, sources, cpu_image, source, installer, version):
    output(needs.conda(f"python{version}") / "bin/python3", "-m", "venv", tmp_path / "venv")
    python, hvdctr = (tmp_path / "venv/bin" / name for name in ("python", "hvdctr"))
    if installer == "pip":
        output(python, "-m", "pip", "install", "--quiet", sources[source], cwd=tmp_path)
    else:  # on the oldest Python, also with the oldest libraries that we claim to work with
        resolution = "lowest-direct" if version == OLDEST else "highest"
        lowest = ["-r", REPOSITORY / "pyproject.toml"] * (version == OLDEST)
        output(UV, "pip", "install", "-q", "-p", python, f"--resolution={resolution}", *lowest, sources[source])

    said = output(hvdctr, "demo", cwd=tmp_path, env=os.environ | {"HVDCTR_HOME": str(images.HOME)})

    assert "both ended with the same weights" in said
    assert "horovod==" in output(hvdctr, "build", "--print-dockerfile", cwd=tmp_path)
    assert "kind: Job" in output(hvdctr, "submit", "k8s", "--dry-run", "--image=a/b", "true", cwd=tmp_path)
