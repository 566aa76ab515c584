"""docs/tutorial.md, as printed, with an hvdctr that is installed away from the checkout."""

import contextlib
import re
import shutil
import sys

import pytest

from tests.harness import manual, needs, picture, promises, slurm
from tests.harness.cluster import PATH, REPOSITORY, UID, eventually, find, remove_folder
from tests.harness.command import has_crashed, output

pytestmark = pytest.mark.framework
PAGE = (REPOSITORY / "docs/tutorial.md").read_text()
SECTIONS = {"cpu": "TensorFlow and Horovod", "pytorch": "PyTorch"}
SITES = {"one machine": {}, "three hosts": {"127.0.0.1": "a", "127.0.0.2": "b", "127.0.0.3": "c"}}
READER = "/home/shared/reader"  # a home that Slurm's nodes share
NO_DOCKER = f'#!/bin/sh\n[ "$1" = ps ] && exec {find("docker")} "$@"\n'  # but for the search for leftovers


def steps(framework, hosts):
    """Each script of the page, with the lines that it is said to print."""
    (other,) = (heading for name, heading in SECTIONS.items() if name != framework)
    page = re.sub(rf"(?ms)^### {other}\n.*?(?=^##)", "", PAGE)
    page = re.sub(r"hvdctr build (\S+)", r"hvdctr images inspect \1", page)  # the tests have built it
    for theirs, ours in hosts.items():
        page = page.replace(theirs, ours)
    found = re.findall(r"(?ms)^```sh\n(.*?)^```\n(?:\n```\n(.*?)^```\n)?", page)
    assert [script for script, _ in found] == manual.blocks(page)
    return [(script, shown.splitlines()) for script, shown in found]


def is_in(shown, said):
    pattern = ".*".join(map(re.escape, re.split(" ?… ?", shown)))
    return re.search(f"(?m)^{pattern}$", said)


@pytest.fixture
def reader(cluster, login, built, sources, framework, source):
    """Runs a script in the reader's folder. The reader has hvdctr, the image, Slurm, and an index with tabulate."""
    home, image = cluster.shared / "reader", built(framework)
    store = home / ".local/share/hvdctr/images"
    store.mkdir(parents=True)
    for path in (image, image.with_suffix(".json")):
        shutil.copy(path, store)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    output(*pip, "download", "--dest", home / "index/tabulate", "tabulate")
    output("chown", "-R", UID, home)
    login.run(needs.conda("python3.10") / "bin/python3", "-m", "venv", "--without-pip", f"{READER}/venv")
    output(*pip, "--python", home / "venv", "install", sources[source], cwd=home)
    script = home / "venv/bin/hvdctr"  # the hosts see the folder at another path
    script.write_text(script.read_text().replace(str(home), READER))
    env = {"HOME": READER, "PATH": f"{READER}/venv/bin:{PATH}", "PIP_INDEX_URL": "http://127.0.0.1:8642"}
    with contextlib.ExitStack() as undo:
        undo.callback(remove_folder, home)
        undo.enter_context(login.daemon(f"{sys.executable} -m http.server -b 127.0.0.1 8642", f"{READER}/index"))
        for name in "abc":  # loading a framework's image into Docker takes a minute
            undo.enter_context(cluster[name].having("docker", NO_DOCKER))
        undo.enter_context(slurm.running(cluster))
        yield lambda script, folder: login.run("sh", "-ec", f"exec 2>&1\n{script}", cwd=folder, env=env, status=None)


@pytest.mark.parametrize(
    ("framework", "source", "site"),
    [
        ("cpu", "wheel", "one machine"),
        pytest.param("pytorch", "git", "one machine", marks=pytest.mark.thorough),
        pytest.param("cpu", "git", "three hosts", marks=pytest.mark.thorough),
        pytest.param("pytorch", "wheel", "three hosts", marks=pytest.mark.thorough),
    ],
)
def test_the_tutorial(cluster, login, reader, framework, site):
    shared, session, missing, surprises = f"{READER}/week", [], [], []
    folder = "work/week" if SITES[site] else shared
    login.run("mkdir", "-p", folder)
    for script, shown in steps(framework, SITES[site]):
        if "submit slurm" in script and folder != shared:  # as the page asks
            login.run("cp", "-rT", folder, shared)
            folder = shared

        done = reader(script, folder)

        print(script, done.stdout, sep="")
        assert not has_crashed(done.stdout)
        assert bool(done.returncode) == any(line.startswith("error: ") for line in shown)
        missing += [line for line in shown if not is_in(line, done.stdout)]
        warnings = re.findall(r"(?m)^warning: .*", done.stdout)
        surprises += [each for each in warnings if not any(is_in(line, each) for line in shown)]
        session.append((script, done.stdout))
    assert (missing, surprises) == ([], [])
    eventually(lambda: not cluster.leftovers(), 15)
    assert not list(cluster.shared.glob("reader/.local/share/hvdctr/results/*"))
    if promises.RECORDING and (framework, site) == ("cpu", "three hosts"):
        chosen = [each for each in session if re.search("RATE = 0.1|hvdctr stacks", each[0])]
        picture.write(REPOSITORY / "docs/terminal.svg", chosen)
