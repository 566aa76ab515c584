import json
import os
import secrets
import shutil
import signal
import ssl
import subprocess

import docker
import pytest

from hvdctr import api
from hvdctr.images import changes
from hvdctr.images.build import bootstrap
from hvdctr.images.build.buildlog import BuildLog
from hvdctr.images.store import LocalImage
from hvdctr.remote.squashfs import listing
from hvdctr.remote.squashfs.reader import Image
from tests.harness import cluster, images, needs, promises, trees
from tests.harness.command import HVDCTR, hvdctr, output, refused, warned

pytestmark = pytest.mark.slow
IN_DOCKER = pytest.mark.xdist_group("builds-in-docker")

RECIPE = """\
steps:
  - env:
      GREETING: it's "quoted" \\$5
      PATH: /opt/tool/bin:$PATH
  - copy: {from: tool, to: /opt/tool}
  - copy: {from: note.txt, to: /opt}
  - run: |
      hello > /opt/said
      rm -r /usr/share/doc /bin/dmesg
      chown 12:34 /opt/said
      ln /opt/said /opt/again
      mkdir /etc/ssh && touch /etc/ssh/ssh_host_rsa_key
"""


@pytest.fixture(scope="module")
def docker_base(tmp_path_factory, bare_image):
    """The bare image's name in Docker. All that the tests build on it is removed after them."""
    needs.runtime("docker")
    folder = tmp_path_factory.mktemp("base")
    (folder / "empty.yaml").write_text("steps: []")
    hvdctr(f"build empty.yaml -t hvdctr-test-base --base {bare_image}", cwd=folder, env={"HVDCTR_HOME": str(folder)})
    yield "hvdctr-test-base"
    images.remove_from_docker("hvdctr-test-base")


@pytest.fixture(params=[pytest.param("docker", marks=IN_DOCKER), "enroot", "bwrap"])
def builder(request):
    needs.runtime(request.param)
    if request.param == "docker":
        request.getfixturevalue("docker_base")
    return request.param


@pytest.fixture
def context(tmp_path):
    (tmp_path / "tool/bin").mkdir(parents=True)
    (tmp_path / "tool/bin/hello").write_text('#!/bin/sh\necho "$GREETING"\n')
    (tmp_path / "tool/bin/hello").chmod(0o755)
    (tmp_path / "note.txt").write_text(secrets.token_hex())  # so that no earlier run's step is found in Docker
    (tmp_path / "mine.yaml").write_text(RECIPE)
    return tmp_path


def test_steps_run_and_are_cached(builder, bare_image, context):
    line = f"build mine.yaml --builder {builder} --base {bare_image}"

    image = hvdctr(line, cwd=context).stdout.strip()

    assert trees.text(image, "/opt/again") == 'it\'s "quoted" $5\n'
    assert trees.text(image, "/opt/note.txt") == (context / "note.txt").read_text()
    assert LocalImage.at(context / image).info.config.env["PATH"].startswith("/opt/tool/bin:/usr/local/sbin:")
    assert LocalImage.at(context / image).info.config.cmd == ("bash",)
    changed = trees.contents(image).keys() ^ trees.contents(bare_image).keys()
    expected = {"opt/tool/bin/hello", "opt/note.txt", "opt/said", "opt/again", "usr/bin/dmesg"}
    assert {path for path in changed if not path.startswith("usr/share/doc/")} == expected
    assert "took" not in hvdctr(line, cwd=context).stderr
    (context / "note.txt").write_text(secrets.token_hex())
    steps = [line for line in hvdctr(line, cwd=context).stderr.splitlines() if line.startswith("step")]
    assert [line.endswith("(cached)") for line in steps[1:]] == [True, False, False]


def test_steps_get_the_hosts_proxy_and_cas_and_the_image_keeps_neither(builder, bare_image, tmp_path):
    password, mark = secrets.token_hex(), secrets.token_hex()
    (tmp_path / "ca.pem").write_text(f"# {mark}\n" + open(ssl.get_default_verify_paths().cafile).read())  # noqa: SIM115
    (tmp_path / "net.yaml").write_text(
        f'steps:\n  - run: echo {secrets.token_hex()} $https_proxy; head -1 "$PIP_CERT"\n'
    )
    env = {
        "HTTPS_PROXY": f"http://me:{password}@127.0.0.1:9",
        "https_proxy": "",
        "SSL_CERT_FILE": str(tmp_path / "ca.pem"),
    }

    done = hvdctr(
        f"build net.yaml -v --compression none --builder {builder} --base {bare_image}", cwd=tmp_path, env=env
    )

    kept = (tmp_path / done.stdout.strip()).read_bytes()
    if builder == "docker":
        kept += subprocess.run(["docker", "save", "hvdctr/net"], capture_output=True, check=True).stdout
    for secret in (password, mark):
        assert secret in done.stderr
        assert secret.encode() not in kept
    with Image(done.stdout.strip()) as image:
        assert image.find("/.hvdctr-build") is None


def test_a_build_from_python_is_that_of_the_command(bare_image, tmp_path):
    needs.runtime("bwrap")
    (tmp_path / "set.yaml").write_text("parameters: {on: absent}\nbase: ${on}\nsteps:\n  - run: echo 7 >/count\n")
    line = f"build set.yaml --set on={bare_image} --builder rootless --json"

    image = api.build(tmp_path / "set.yaml", name="mine", parameters={"on": bare_image}, builder="rootless")
    planned, made = (json.loads(hvdctr(line + more, cwd=tmp_path).stdout) for more in (" --dry-run", ""))

    assert (image.name, trees.text(image.path, "/count"), image.digest) == ("mine", "7\n", made["digest"])
    promises.keys_kept("build --dry-run", planned)
    promises.keys_kept("build", made)


def test_a_failed_step_shows_its_output(builder, bare_image, tmp_path):
    (tmp_path / "bad.yaml").write_text(
        "steps:\n  - run: |\n      echo the reason\n      (exit 3)\n      echo not this\n"
    )

    done = hvdctr(f"build bad.yaml -o x.sqsh --builder {builder} --base {bare_image}", cwd=tmp_path, status=1)

    refused(done, "step 1/1: run echo the reason", "failed with status 3", "  | the reason\n  fix")
    assert not (tmp_path / "x.sqsh").exists()


def test_ctrl_c_ends_a_step(builder, bare_image, tmp_path, home):
    seconds = f"600.{secrets.randbelow(10**9)}"
    (tmp_path / "long.yaml").write_text(f"steps:\n  - run: setsid -f sleep {seconds}; echo going; sleep {seconds}\n")
    argv = [*HVDCTR, "build", tmp_path / "long.yaml", "-v", "--builder", builder, "--base", bare_image]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as build:
        assert "going\n" in build.stderr

        build.send_signal(signal.SIGINT)

        assert build.wait(30) == 130
    assert not [pid for pid in os.listdir("/proc") if pid.isdigit() and seconds in _command_line(pid)]
    assert {each.name for each in home.glob("cache/builds/*")} <= {"kept"}


def _command_line(pid):
    try:
        with open(f"/proc/{pid}/cmdline") as stream:
            return stream.read()
    except OSError:
        return ""


@pytest.mark.thorough
@IN_DOCKER
def test_the_rendered_dockerfile_builds_the_same_files(docker_base, context):
    (context / "Dockerfile").write_text(
        hvdctr(f"build mine.yaml --print-dockerfile --base {docker_base}", cwd=context).stdout
    )

    by_recipe = hvdctr(f"build mine.yaml --base {docker_base}", cwd=context).stdout.strip()
    by_dockerfile = json.loads(hvdctr("build -f Dockerfile -o x.sqsh -t hvdctr-test-mine --json", cwd=context).stdout)

    assert by_dockerfile["path"] == str(context / "x.sqsh")
    assert trees.contents(context / "x.sqsh") == trees.contents(by_recipe)
    assert LocalImage.at(context / "x.sqsh").info.config == LocalImage.at(context / by_recipe).info.config


@IN_DOCKER
def test_a_dockerfile_that_needs_buildkit(docker_base, context):
    mounting = "RUN \\\n  --mount=type=bind,source=note.txt,target=/note cp /note /$NAME"
    (context / "Dockerfile").write_text(f"FROM {docker_base}\nARG NAME\n{mounting}\n")
    built = 0

    for program in set(map(os.path.realpath, output("sh", "-c", "which -a docker").split())):
        env = {"PATH": f"{os.path.dirname(program)}:{os.environ['PATH']}"}
        line = "build -f Dockerfile -t hvdctr-test-kit --set NAME=copy"
        done = hvdctr(line, cwd=context, env=env, status=None)
        if done.returncode:  # from version 23 on, the docker command needs a plugin for it
            refused(done, "uses --mount, which needs BuildKit", "buildx plugin is missing")
            continue
        built += 1
        with Image(done.stdout.strip()) as image:
            assert image.text("/copy") == (context / "note.txt").read_text()
    needs.need(built, "no docker command here has BuildKit")


@IN_DOCKER
def test_steps_do_not_run_under_nvidias_runtime(docker_base, context, monkeypatch):
    """The daemon is the real one, and is only said to have that runtime as its default."""
    runtimes, create = [], docker.APIClient.create_container
    monkeypatch.setattr(docker.APIClient, "info", lambda _: {"DefaultRuntime": "nvidia"})
    monkeypatch.setattr(
        docker.APIClient,
        "create_container",
        lambda *args, **more: runtimes.append(more["host_config"].get("Runtime")) or create(*args, **more),
    )
    (context / "plain.yaml").write_text("steps: [run: touch /made]")

    api.build(context / "plain.yaml", name="hvdctr-test-plain", base=docker_base, builder="docker")

    assert runtimes == ["runc"]


def test_a_dockerfile_without_docker(context):
    (context / "Dockerfile").write_text("FROM scratch\n")

    done = hvdctr("build -f Dockerfile", cwd=context, env={"DOCKER_HOST": f"unix://{context}/none"}, status=1)

    refused(done, "a Dockerfile needs Docker", "write it as a recipe")


@pytest.fixture(scope="module")
def online_host(tmp_path_factory, bare_image):
    """A host on the machine's own network, with an ordinary user and no Docker."""
    needs.need(not cluster.unavailable(), cluster.unavailable() or "")
    with cluster.Cluster(tmp_path_factory.mktemp("online"), []) as made:
        yield made.add("builder")


@pytest.mark.parametrize("runtime", ["enroot", "bwrap"])
@pytest.mark.thorough(runtime=["enroot"])
@pytest.mark.xdist_group("online")
def test_an_ordinary_user_builds_an_apt_step_without_docker(online_host, runtime):
    needs.runtime(runtime)
    needs.program("mmdebstrap")
    online_host.write("sshd.yaml", "bootstrap: bookworm\nsteps:\n  - apt: [openssh-server]\n")
    online_host.run("rm", "-rf", ".cache/hvdctr/steps")

    done = online_host.hvdctr(f"build sshd.yaml --builder {runtime} -o {runtime}.sqsh")

    files = trees.contents(online_host.path(f"{runtime}.sqsh"))
    assert "apt openssh-server\n" in done.stderr
    assert "usr/sbin/sshd" in files
    assert b"\nsshd:" in files["etc/passwd"]
    assert cluster.USER.encode() not in files["etc/passwd"]
    assert not [path for path in files if "ssh_host_" in path or "enroot" in path or path == ".lock"]
    assert files["etc/resolv.conf"] == files["etc/hostname"] == b""


@pytest.mark.thorough
def test_debootstrap_serves_where_mmdebstrap_is_missing():
    needs.root("debootstrap")
    needs.program("debootstrap")

    names = output("tar", "-tf", bootstrap.base_tar("bookworm", "debootstrap", BuildLog(False), fresh=False)).split()

    assert "./usr/bin/apt-get" in names
    assert not [name for name in names if name.endswith(".deb") or name.startswith("./proc/1")]


def test_the_cpu_image_has_gloo_and_no_ssh_key(cpu_image):
    with Image(str(cpu_image)) as image:
        paths = [path for path, _ in image.walk()]
        library = next(path for path in paths if b"horovod/tensorflow/mpi_lib" in path)
        compiled = b"".join(image.content(image.find(os.fsdecode(library))))

    assert b"GlooController" in compiled
    assert b"MPIController" in compiled
    assert b"usr/sbin/sshd" in paths
    assert not [path for path in paths if path.startswith((b"etc/ssh/ssh_host_", b"root/.ssh/"))]
    assert any(b"horovod-0.28.1" in path for path in paths)


LAST_STEPS = """\
  - copy: {{from: version, to: /opt/version}}
  - run: |
      test ! -e /opt/made && test -e /etc/issue && ! grep -q more /etc/shells
      mkdir -p /opt/made/deep && cp /opt/version /opt/made/deep/é && ln /opt/made/deep/é /opt/made/{0}
      rm /etc/issue && echo more >>/etc/shells && chmod 700 /srv
      rm -r /var/log && mkdir /var/log && ln -s {0} /var/log/link
"""


@pytest.mark.thorough(builder=["enroot"])
def test_a_changed_last_step_gives_what_a_fresh_build_does(builder, bare_image, tmp_path):
    def build(word, more=""):
        (tmp_path / "version").write_text(mark + word)
        (tmp_path / "mine.yaml").write_text("steps:\n" + LAST_STEPS.format(word))
        path = hvdctr(f"build mine.yaml --builder {builder} --base {bare_image} {more}", cwd=tmp_path).stdout.strip()
        with Image(path) as image:
            entries = map(listing.entry_of, changes.listing_of(image))
            return [each._replace(mtime=0) for each in entries if each.path != b"/etc/rc"]

    mark = secrets.token_hex()
    build("first")

    changed = build("second")

    shutil.rmtree(tmp_path / "hvdctr/cache/layers")  # so that Docker's layers are read from Docker
    assert changed == build("second", "-o fresh.sqsh" + ("" if builder == "docker" else " --no-cache"))


@IN_DOCKER
def test_steps_in_which_docker_diff_sees_nothing(bare_image, tmp_path):
    needs.runtime("docker")
    first = f"run: echo {secrets.token_hex()} >/new && echo v1 >/f && touch -d @1 /f"
    # Steps are read from their containers only once the base has been packed.
    for steps in ([], [first, "env: {A: b}", "run: echo v2 >/f && touch -d @1 /f"]):
        (tmp_path / "mine.yaml").write_text("steps:" + ("".join(f"\n  - {each}" for each in steps) or " []"))
        path = hvdctr(f"build mine.yaml --builder docker --base {bare_image}", cwd=tmp_path).stdout.strip()

    with Image(path) as image:
        in_docker = output("docker", "run", "--rm", "--network=none", "hvdctr/mine", "cat", "/new", "/f")
        assert image.text("/new") + image.text("/f") == in_docker


def test_an_image_that_cannot_be_built_again_by_itself_is_said_to_be_old(bare_image, tmp_path):
    needs.runtime("bwrap")
    (tmp_path / "mine.yaml").write_text(f"base: {bare_image}\nsteps: []")
    hvdctr("build mine.yaml --builder bwrap -o mine.sqsh", cwd=tmp_path)
    before = (tmp_path / "mine.sqsh").stat().st_mtime_ns
    (tmp_path / "mine.yaml").write_text(f"base: {bare_image}\nsteps: [env: {{A: b}}]")

    warned(hvdctr("images stage mine --runtime bwrap"), f"{tmp_path}/mine.yaml has changed since mine was built")

    assert (tmp_path / "mine.sqsh").stat().st_mtime_ns == before
