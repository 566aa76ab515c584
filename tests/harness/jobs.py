"""What the tests of every back end do with a job."""

import json
from pathlib import Path

from tests.harness import needs
from tests.harness.cluster import eventually

SCALARS = (Path(__file__).parents[1] / "data/scalars.py").read_text()
FETCH = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1], timeout=10).read().decode())"


def described(host, name, **where):
    return json.loads(host.hvdctr(f"get {name} --json", **where).stdout)


def followed(host, name, count, **where):
    """The first lines with a result that `logs -f` prints."""
    with host.started("hvdctr", "logs", "-f", name, **where) as follower:
        lines = []
        while sum("weight=" in line for line in lines) < count:
            lines.append(follower.stdout.readline())
            assert lines[-1], "".join(lines) + follower.stderr.read()
    return sorted(line.strip() for line in lines if "weight=" in line)


def served_weight(host, url):
    def ask():
        return host.run(
            "python3", "-c", FETCH, f"{url}data/plugin/scalars/scalars?run=.&tag=weight", status=None
        ).stdout

    return json.loads(eventually(ask, 90))[0][2]


def repository(host, path):
    """A git repository whose branch `tuned` has scalars.py. Gives that branch's commit."""
    needs.program("git")
    host.write(f"{path}/scalars.py", "raise SystemExit('the wrong branch')")
    commit = "git add . && git -c user.name=test -c user.email=test@example.test commit -qm"
    host.run("sh", "-c", f"git init -qb main && {commit} first && git checkout -qb tuned", cwd=path)
    host.write(f"{path}/scalars.py", SCALARS)
    return host.run(
        "sh", "-c", f"{commit} second && git checkout -q main && git rev-parse tuned", cwd=path
    ).stdout.strip()
