"""Changing something and running again: the code, the packages, the image; and what that leaves on the hosts."""

import random
import shutil

import pytest

from tests.cluster.conftest import need_runtime
from tests.harness import cluster as harness
from tests.harness import images, needs, wheels
from tests.harness.command import output, refused

pytestmark = pytest.mark.xdist_group("changing")
CACHE = ".cache/hvdctr"
RECIPE = """\
base: {base}
steps:
  - copy: {{from: wheels, to: /opt/wheels}}
  - pip: {{options: [--no-index, --find-links=/opt/wheels], packages: [tensorflow-cpu, old==1.0]}}
  - copy: {{from: version, to: /opt/version}}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_image):
    """On `login`, the folder `app` has a recipe of which the image `app` is built, and `work` has some wheels."""
    needs.need(not harness.unavailable(), harness.unavailable() or "")
    needs.runtime("bwrap")
    with harness.Cluster(tmp_path_factory.mktemp("changing"), ["login", "a", "b"]) as made:
        made.has_docker = needs.has_runtime("docker") and bool(harness.find("dockerd"))
        made.add("login", exposed=[images.STORE])
        login = made["login"]
        made.add("a", made.has_docker)
        made.add("b", python=needs.python36(), exposed=needs.conda_prefixes())
        for name, version in (("tensorflow-cpu", "2.0"), ("old", "1.0")):
            wheels.write(login.path("app/wheels"), name, version)
        for each in (("old", "2.0"), ("tensorflow", "3.0"), ("picky", "1.0", ["tensorflow>=3"])):
            wheels.write(login.path("work/wheels"), *each)
        wheels.write(login.path("work/wheels"), "new", "1.0", ["tensorflow", "old>=2"])
        output("chown", "-R", harness.UID, login.path("app"), login.path("work"))
        login.write("app/app.yaml", RECIPE.format(base=tiny_image))
        login.write("app/version", "first")
        login.hvdctr("build app/app.yaml --builder bwrap")
        yield made


@pytest.fixture
def launch(site):
    def launch(line, *more, hosts="a,b", runtime="bwrap", **options):
        before = site["login"].bytes_sent()
        line = f"launch --image app --runtime {runtime} -H {hosts} --sync {line}"
        done = site["login"].hvdctr(line, *more, cwd="work", **options)
        done.sent = (site["login"].bytes_sent() - before) / len(hosts.split(","))
        done.said = {line.partition(" ")[2] for line in done.stdout.splitlines()}
        return done

    return launch


@pytest.fixture(params=["bwrap", "enroot", "docker"])
def where(request, site):
    return {"runtime": need_runtime(site, request.param), "hosts": "a" if request.param == "docker" else "a,b"}


def edit_image(site):
    text = f"version-{random.random()}"
    site["login"].write("app/version", text)
    return text


def test_an_edited_image_is_built_again_and_only_the_change_is_sent(site, launch, where):
    launch("true", **where)
    text = edit_image(site)

    done = launch("cat /opt/version", **where)

    assert done.said == {text}
    assert "has changed since app was built" in done.stderr
    assert done.stderr.count("(cached)") == 2
    assert done.sent < 1e6
    assert "unpacking" not in done.stderr
    assert "loading" not in done.stderr
    assert "built" not in launch("true", **where).stderr


def test_a_running_job_keeps_its_version_under_any_limit(site, launch):
    login, before = site["login"], edit_image(site)
    waits = "until [ -e /shared/go ]; do sleep 0.1; done; cat /opt/version"
    launch("--name old --detach --mount /home/shared:/shared sh -c", waits)
    after = edit_image(site)

    assert launch("--cache-limit 1MB cat /opt/version").said == {after}

    (site.shared / "go").touch()
    assert before in login.hvdctr("logs -f old").stdout
    login.hvdctr("delete old")


def test_sync_sends_only_changed_files(site, launch):
    login = site["login"]
    login.path("work/data").write_bytes(random.Random(1).randbytes(5 << 20))
    login.write("work/gone", "soon")
    login.write("work/train.py", "print(1)")
    assert launch("sh -c", "printf spoilt >>data; rm data").sent > 5e6
    login.write("work/train.py", "import os; print(2, os.path.getsize('data'), os.path.exists('gone'))")
    login.run("rm", "work/gone")

    done = launch("python train.py")

    assert done.said == {f"2 {5 << 20} False"}
    assert done.sent < 1e6
    for path in site["a"].path(f"{CACHE}/copies").glob("*/*"):
        path.write_bytes(bytes(path.stat().st_size))
    assert launch("python train.py").said == done.said
    login.run("rm", "work/data")


@pytest.mark.thorough(where=["enroot"])
def test_the_next_job_sees_what_was_downloaded(launch, where):
    name = where["runtime"]
    launch("sh -c", f"mkdir ~/.keras/{name} && echo data >~/.keras/{name}/set && echo model >~/.cache/{name}", **where)

    assert launch("sh -c", f"cat ~/.keras/{name}/set ~/.cache/{name}", **where).said == {"data", "model"}


@pytest.mark.thorough(where=["enroot"])
def test_packages_are_laid_over_the_image(site, launch, where):
    site["login"].write("work/requirements.txt", "\ufeff# mine\r\n--no-index\r\n-f wheels\r\n\r\nnew  # the latest\r\n")
    script = "import importlib.util as u, new, old; print(new.version, old.version, u.find_spec('tensorflow'))"
    line = "--requirements requirements.txt -x PYTHONPATH=/elsewhere sh -c"

    assert launch(line, f'python -c "{script}"; new', **where).said == {"1.0 2.0 None", "1.0"}

    assert "pip" not in launch(line, "true", **where).stderr
    assert launch("python -c", "import old; print(old.version)", **where).said == {"1.0"}


def test_the_images_framework_is_replaced_only_if_that_is_asked_for(site, launch):
    site["login"].write("work/picky.txt", "--no-index\n--find-links wheels\npicky\n")

    done = launch("--requirements picky.txt true", status=1)

    refused(done, "need another tensorflow than the image's 2.0", "--pip tensorflow")
    script = "import tensorflow; print(tensorflow.version)"
    assert launch("--requirements picky.txt --pip tensorflow python -c", script).said == {"3.0"}


def test_a_local_wheel_that_has_changed_is_installed_again(site, launch, tmp_path):
    for text in ("one", "two"):
        wheel = wheels.write(tmp_path, "mine", "1.0", files={"mine/text.py": f"print({text!r})"})
        shutil.copy(wheel, site["login"].path("."))

        assert launch(f"--pip ../{wheel.name} python -m mine.text", hosts="b").said == {text}


def test_an_image_without_pip(site, bare_image):
    done = site["login"].hvdctr(f"launch --image {bare_image} --runtime bwrap -H b --pip x true", status=1)

    refused(done, "has no python3")


def test_rerun(site, launch):
    login = site["login"]
    login.write("work/say.py", "import os, sys; print(1, os.environ['WORD'], *sys.argv[1:])")
    launch("--name say -x WORD=one python say.py 'a b'")
    login.write("work/say.py", "import os, sys; print(2, os.environ['WORD'], *sys.argv[1:])")

    assert sorted(login.hvdctr("rerun say").stdout.splitlines()) == ["[0] 2 one a b", "[1] 2 one a b"]
    assert login.hvdctr("rerun -H b -x WORD=two", cwd="work").stdout == "[0] 2 two a b\n"
    assert login.hvdctr("rerun -- python say.py other", cwd="work").stdout == "[0] 2 two other\n"

    assert "1 one" in login.hvdctr("logs say").stdout
    login.hvdctr("delete say say-2 say-3 say-4")
    refused(login.hvdctr("rerun say", status=1), "there is no job named say")
    refused(login.hvdctr("rerun", cwd="app", status=1), "no job has been started from this folder")
