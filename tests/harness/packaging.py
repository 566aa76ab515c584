"""The working tree, committed or not, in the forms in which users get hvdctr."""

import sys
from pathlib import Path

from tests.harness import needs
from tests.harness.cluster import REPOSITORY
from tests.harness.command import output

UV = Path(sys.executable).with_name("uv")


def sources(folder):
    needs.program("git")
    needs.need((REPOSITORY / ".git").exists(), "this is no git checkout")
    git = ["git", f"--git-dir={folder}/repository", f"--work-tree={REPOSITORY}"]
    git += ["-c", "user.name=test", "-c", "user.email=test@example.test"]
    output("git", "init", "-q", "--bare", folder / "repository")
    output(*git, "add", "-A")
    output(*git, "commit", "-qm", "all")
    output(UV, "build", "--quiet", "--out-dir", folder, REPOSITORY)  # the wheel is made from the source archive
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+file://{folder}/repository"}
