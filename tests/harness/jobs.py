"""What the tests of every back end do with a job."""

import json
from pathlib import Path

from tests.harness import needs, terminal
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


WAITS = """\
import os, sys, time
if os.environ["RANK"] == "0":
    sys.exit(int(input()))
time.sleep(600)  # é
"""


def look_into(host, name, last_host, **where):
    """A job of three ranks that run WAITS, of which only the last is on `last_host`."""

    def places():
        groups = json.loads(host.hvdctr(f"stacks {name} --json", status=None, **where).stdout or "{}").get("groups", [])
        return [(each["ranks"], each["place"] and each["place"]["source"]) for each in groups]

    eventually(lambda: places() == [([0], "sys.exit(int(input()))"), ([1, 2], "time.sleep(600)  # é")], 90)
    rows = json.loads(host.hvdctr("top --json", **where).stdout)["ranks"]
    assert [(each["rank"], each["memory_bytes"] > 1e6) for each in rows] == [(rank, True) for rank in range(3)]
    assert rows[2]["host"].startswith(last_host)
    with terminal.running(host.command("hvdctr", "shell", "--host", rows[2]["host"], **where)) as user:
        user.type("test -t 0 && exit 4$RANK\r")
        assert user.process.wait(60) == 42


def end_by_input(host, name, **where):
    host.hvdctr(f"attach {name}", input="7\n", status=7, **where)
    eventually(lambda: described(host, name, **where)["exit_status"] == 7, 60)
