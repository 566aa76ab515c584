"""Other programs read what we write, and we read what they write."""

import ctypes
import os
import random
import tarfile

import pytest

from hvdctr.images.layers.compress import BLOCK_SIZE
from hvdctr.images.store import LocalImage
from hvdctr.remote.squashfs import decompress, lzo, unpack
from hvdctr.remote.squashfs.reader import Image
from tests.harness import needs, trees
from tests.harness.command import output
from tests.harness.layers import entry, file, folder, hardlink, layer, symlink

UNTAR = ("tar", "--xattrs", "--delay-directory-restore", "-xpf")
CONFIG = {
    "Env": ["PATH=/opt/mpi/bin:/bin", "ODD=a 'b' \"c\" $d", "LINES=one\ntwo"],
    "Entrypoint": ["/bin/echo", "it's $HOME"],
    "Cmd": ["default word"],
    "WorkingDir": "/work space",
    "Volumes": {"/data": {}},
    "Labels": {"note": "first\nsecond"},
}


@pytest.fixture(scope="module")
def varied():
    """A layer with each shape of file, and folders long enough for several runs and an index."""
    noise = random.Random(1).randbytes
    sizes = (0, 1, BLOCK_SIZE - 1, BLOCK_SIZE, BLOCK_SIZE + 1, 3 * BLOCK_SIZE + 17)
    return layer(
        folder("."),
        *(folder(name) for name in ("etc", "empty", "many")),
        *(file(f"noise{size}", noise(size)) for size in sizes),
        *(file(f"text{size}", (b"compressible " * size)[:size]) for size in sizes),
        file("holes", bytes(BLOCK_SIZE) + b"x" + bytes(2 * BLOCK_SIZE)),
        *(file(f"many/{number:04}{'n' * 60}") for number in range(1200)),
        file("marked", xattrs={"user.a": "1", "user.b": "x" * 300}, mode=0o4755),
        hardlink("many/same", "marked"),
        symlink("link", "many/same"),
        entry(tarfile.FIFOTYPE, "pipe"),
        file("naïve \udcff name"),
    )


@pytest.fixture
def expected(varied, tmp_path):
    (tmp_path / "expected").mkdir()
    (tmp_path / "layer.tar").write_bytes(varied)
    output(*UNTAR, tmp_path / "layer.tar", "-C", tmp_path / "expected")
    return tmp_path / "expected"


def own(tree):
    return {path: each for path, each in trees.describe(tree).items() if path not in trees.ENROOT_FILES}


@pytest.mark.parametrize("compression", ["zstd", "gzip", "lz4", "none"])
def test_unsquashfs_and_our_reader_read_ours(squash, varied, expected, tmp_path, compression):
    image = squash(varied, compression=compression)
    (tmp_path / "ours").mkdir()

    with Image(str(image)) as opened:
        unpack.to_tree(opened, tmp_path / "ours")

    assert own(tmp_path / "ours") == own(expected)
    if os.getuid() == 0:  # else unsquashfs drops the set-user-id bit
        assert own(trees.unsquashed(image, tmp_path / "theirs")) == own(expected)


@pytest.mark.parametrize("compression", ["zstd", "gzip", "lz4", "none"])
@pytest.mark.parametrize("program", [("mount", "-o", "loop,ro"), ("squashfuse",)], ids=["kernel", "squashfuse"])
def test_mounting_ours(squash, varied, expected, tmp_path, compression, program):
    needs.program(program[0])
    device = "/dev/loop-control" if program[0] == "mount" else "/dev/fuse"
    needs.need(os.access(device, os.W_OK), f"there is no {device} to use")

    with trees.mounted(squash(varied, compression=compression), tmp_path / "mounted", *program) as tree:
        found, wanted = own(tree), own(expected)
        assert os.stat(f"{tree}/marked").st_nlink == 2

    if program == ("squashfuse",):  # it numbers the inodes itself, one for each name
        found, wanted = ({path: each._replace(names=()) for path, each in tree.items()} for tree in (found, wanted))
    assert found == wanted


def test_enroot_creates_ours(squash, varied, expected, tmp_path):
    env = os.environ | {f"ENROOT_{name}_PATH": str(tmp_path / name) for name in ("DATA", "CACHE", "RUNTIME")}

    output(needs.program("enroot"), "create", "--name", "made", squash(varied), env=env)

    made = own(tmp_path / "DATA/made")
    assert {path: each.content for path, each in made.items()} == {p: e.content for p, e in own(expected).items()}


@pytest.mark.parametrize(
    "options", ["-comp lzo -noD", "-comp gzip -b 4096", "-comp xz -always-use-fragments", "-comp lz4"]
)
def test_we_read_what_mksquashfs_wrote(expected, tmp_path, options):
    output(needs.program("mksquashfs"), expected, tmp_path / "made.sqsh", "-quiet", "-no-progress", *options.split())
    (tmp_path / "tree").mkdir()
    (tmp_path / "untarred").mkdir()

    with Image(str(tmp_path / "made.sqsh")) as opened:
        unpack.to_tree(opened, tmp_path / "tree")
        (tmp_path / "back.tar").write_bytes(b"".join(unpack.to_tar(opened)))

    output(*UNTAR, tmp_path / "back.tar", "-C", tmp_path / "untarred")
    assert own(tmp_path / "tree") == own(expected)
    assert own(tmp_path / "untarred") | {".": None} == own(expected) | {".": None}


def test_lzo_is_read_without_its_library(expected, tmp_path, monkeypatch):
    chance = random.Random(2)
    words = [chance.randbytes(chance.randint(1, 40)) for _ in range(3000)]
    (expected / "far matches").write_bytes(b"".join(chance.choices(words, k=30000)) + b"a" * 5000)
    output(needs.program("mksquashfs"), expected, tmp_path / "made.sqsh", "-quiet", "-no-progress", "-comp", "lzo")
    with_library = trees.contents(tmp_path / "made.sqsh")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: open("/nowhere"))  # noqa: SIM115

    assert decompress.decompressor("lzo") is lzo.decompress
    assert trees.contents(tmp_path / "made.sqsh") == with_library
    assert with_library["far matches"] == (expected / "far matches").read_bytes()


def test_the_config_comes_back_whole(squash):
    config = LocalImage.at(squash(layer(file("a")), config=CONFIG)).info.config

    assert config.env == {"PATH": "/opt/mpi/bin:/bin", "ODD": "a 'b' \"c\" $d", "LINES": "one\ntwo"}
    assert (config.entrypoint, config.cmd) == (("/bin/echo", "it's $HOME"), ("default word",))
    assert (config.workdir, config.volumes, config.labels) == ("/work space", ("/data",), CONFIG["Labels"])


def test_the_etc_files_replace_the_images_own(squash):
    image = squash(layer(symlink("etc/rc", "/elsewhere"), file("etc/environment", b"OLD=1")), config=CONFIG)

    assert trees.text(image, "/etc/environment") == "PATH=/opt/mpi/bin:/bin\nODD=a 'b' \"c\" $d\n"
    assert trees.text(image, "/etc/fstab") == "${ENROOT_ROOTFS}/data /data none x-create=dir,bind,rw,nosuid,nodev\n"
    assert trees.contents(image) == {}


def test_etc_rc_runs_the_entrypoint_unless_rc_local_takes_over(squash, tmp_path):
    image = squash(layer(), config=CONFIG | {"WorkingDir": str(tmp_path / "work $x")})
    rc, local = tmp_path / "rc", tmp_path / "rc.local"
    rc.write_text(trees.text(image, "/etc/rc").replace("/etc/rc.local", str(local)))
    local.write_text(trees.text(image, "/etc/rc.local"))

    assert output("sh", rc) == "it's $HOME default word\n"
    assert output("sh", rc, "given", "*") == "it's $HOME given *\n"
    local.write_text('exec "$@"\n')  # as pyxis does
    assert output("sh", rc, "pwd") == f"{tmp_path}/work $x\n"
