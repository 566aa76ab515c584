"""A rank sees what `docker run IMAGE` would give it."""

import pytest

from hvdctr import api
from hvdctr.images.store import LocalImage
from hvdctr.remote.squashfs import unpack
from hvdctr.remote.squashfs.reader import Image
from tests.cluster.conftest import need_runtime
from tests.harness.cluster import UID
from tests.harness.command import refused
from tests.harness.layers import TestImage, file, folder, layer, symlink

pytestmark = pytest.mark.xdist_group("odd-images")

ENTRYPOINT = b"""\
#!/bin/bash
echo a banner
[ -z "$BREAK" ] || { echo cannot go on; exit 3; }
source /opt/venv/bin/activate
exec "$@"
"""
LOOK = """\
import os, sys, in_venv, in_home
print(sys.executable, os.environ["VIRTUAL_ENV"], os.popen("tool").read().strip(), open("given").read())
print(open(os.path.expanduser("~/.keras/model")).read())
open(os.path.expanduser("~/.keras/new"), "w").close()
open(os.path.expanduser("~/out/log"), "a").close()
assert os.path.getsize(os.path.expanduser("~/.keras/large"))
open("sub/result", "w").write("made")
"""


@pytest.fixture(scope="module")
def odd_image(tmp_path_factory, tiny_image, shared):
    """An entrypoint that activates a virtual environment, a user with packages, a tool under /root, and a WORKDIR."""
    with Image(str(tiny_image)) as image:
        base, accounts = b"".join(unpack.to_tar(image)), image.text("/etc/passwd")
        python = next(name.decode() for name in image.listing(image.find("/usr/lib")) if name.startswith(b"python3."))
    top = layer(
        file("entry.sh", ENTRYPOINT, mode=0o755),
        file("etc/passwd", f"{accounts}app:x:1000:1000::/home/app:/bin/sh\n".encode()),
        file("opt/venv/pyvenv.cfg", b"home = /usr/bin\ninclude-system-site-packages = true\n"),
        file("opt/venv/bin/activate", b"export VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH\n"),
        symlink("opt/venv/bin/python", "/usr/bin/python3"),
        file(f"opt/venv/lib/{python}/site-packages/in_venv.py", b""),
        folder("home/app", 0o750),
        file(f"home/app/.local/lib/{python}/site-packages/in_home.py", b""),
        file("home/app/.keras/model", b"weights"),
        file("home/app/.keras/large", bytes(2 << 20)),
        file("home/app/out/log", b"first"),
        folder("root", 0o700),
        file("root/miniconda/bin/tool", b"#!/bin/sh\necho conda\n", mode=0o755),
        file("workspace/given", b"given"),
        folder("workspace/sub"),
    )
    config = {"Entrypoint": ["/entry.sh"], "User": "app", "WorkingDir": "/workspace"}
    config["Env"] = ["PATH=/root/miniconda/bin:/usr/sbin:/usr/bin"]
    made = tmp_path_factory.mktemp("odd")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HVDCTR_HOME", str(made / "home"))
        api.import_image(TestImage([base, top], config, packing="").to_folder(made / "oci"), made / "odd.sqsh")
    assert LocalImage.at(made / "odd.sqsh").info.config.user == "app"
    return shared(made / "odd.sqsh")


@pytest.fixture
def launch(login, odd_image, runtime):
    """From a folder that the nodes lack."""
    login.run("mkdir", "-p", "work/only-here")

    def launch(line, *more, **options):
        line = f"launch --image {odd_image} --runtime {runtime} -H a {line}"
        return login.hvdctr(line, *more, cwd="work/only-here", **options)

    return launch


def test_entrypoint_home_and_working_folder(cluster, login, launch):
    done = launch("--collect ~/workdir python -c", LOOK)

    assert done.stdout == "[0] /opt/venv/bin/python /opt/venv conda given\n[0] weights\n"
    assert "ranks run as you and not as app" in done.stderr
    assert "banner" not in done.stderr
    assert login.run("find", "-type", "f", cwd="work/only-here").stdout == "./container-home/workdir/sub/result\n"
    assert cluster.leftovers() == []


def test_a_writable_root_is_thrown_away(cluster, launch):
    line = (
        "sh -c 'echo more >>/etc/issue.net && mkdir /opt/venv/new && rm /opt/venv/pyvenv.cfg && tail -1 /etc/issue.net'"
    )

    assert launch(f"--writable {line}").stdout == "[0] more\n"
    assert launch(f"--rw {line}").stdout == "[0] more\n"
    refused(launch(line, status=None), "Read-only file system", "--writable")
    assert cluster.leftovers() == []


@pytest.mark.parametrize("runtime", ["bwrap"], indirect=True)
def test_a_writable_root_where_no_overlay_can_be_mounted(cluster, launch):
    run_folder = f"/tmp/hvdctr-{UID}"
    on_an_overlay = f"cd /tmp && mkdir -p l u w {run_folder} && chown {UID} u && chmod 700 u && "
    on_an_overlay += f"mount -t overlay -o lowerdir=l,upperdir=u,workdir=w overlay {run_folder}"

    with cluster["a"].changed(on_an_overlay, f"umount --lazy {run_folder}; cd /tmp; rm -rf l u w"):
        done = launch("--writable sh -c", "touch /opt/new && grep -c ' / overlay.*=lower,' /proc/mounts; :")

    assert done.stdout.splitlines()[-1] == "[0] 0"
    assert "/opt/new" not in done.stderr


def test_a_long_lived_worker_keeps_only_what_a_job_wrote(cluster, login, odd_image):
    need_runtime(cluster, "bwrap")
    start = f"start-worker --image {odd_image} --runtime bwrap -H a --workdir /workspace"

    login.hvdctr(f"{start} --env BREAK=1")
    done = login.hvdctr("launch -H a --workdir /workspace cat given")
    assert "entrypoint failed with status 3 before it ran its command" in done.stderr
    assert "cannot go on" in done.stderr
    assert login.hvdctr("stop-worker -H a").stderr == ""

    login.hvdctr(start)
    login.hvdctr("launch -H a --workdir /workspace python -c", LOOK)
    assert "~/workdir/sub/result" in login.hvdctr("stop-worker -H a").stderr


@pytest.mark.tensorflow
@pytest.mark.thorough
def test_pip_installs_in_a_job_on_the_cpu_image(cluster, login, image):
    login.write("work/thing/setup.py", "import setuptools; setuptools.setup(name='thing', py_modules=['thing'])")
    login.write("work/thing/thing.py", "print(__file__)")
    line = "pip install -q --no-index --no-build-isolation ./thing && cd / && python -c 'import thing'"

    for flags, place in (("", "/run/hvdctr/home/.local/lib"), ("--writable", "/usr/local/lib")):
        done = login.hvdctr(f"launch --image {image} --runtime bwrap -H a --sync {flags} sh -c", line, cwd="work")

        assert done.stdout.startswith(f"[0] {place}")
