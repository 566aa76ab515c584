"""What an import promises about its output, its cache and the machine."""

import hashlib
import os
import pty
import random
import shutil
import signal
import subprocess
import tarfile
import threading

import pytest

from hvdctr.core.errors import HvdctrError
from hvdctr.images import limits
from hvdctr.images.layers.compress import BLOCK_SIZE
from hvdctr.remote.common.files import atomic_file
from hvdctr.remote.squashfs.reader import Image
from tests.harness import needs, trees
from tests.harness.cluster import eventually
from tests.harness.command import HVDCTR, hvdctr, output, refused
from tests.harness.layers import TestImage, file, folder, hardlink, layer, opaque, symlink, whiteout
from tests.harness.registries import FakeRegistry

pytestmark = pytest.mark.slow

NOISE = random.Random(13).randbytes(6 << 20)
LAYERS = [
    layer(file("noise", NOISE), *(file(f"small/{n}", NOISE[n : n + 900]) for n in range(400))),
    layer(whiteout("small/7"), file("small/300", b"new")),
]


def test_the_same_input_gives_the_same_bytes(tmp_path, home):
    TestImage(LAYERS).to_folder(tmp_path / "oci")

    def imported(**options):
        hvdctr("import oci --force", cwd=tmp_path, **options)
        return (tmp_path / "oci.sqsh").read_bytes()

    cold, cached = imported(), imported()
    next(home.glob("cache/layers/*")).unlink()
    partly_cached = imported()
    shutil.rmtree(home)
    one_processor = imported(preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]), umask=0o077)

    assert cold == cached == partly_cached == one_processor


def test_deleted_and_replaced_files_leave_no_bytes(squash):
    lower = layer(
        file("before", b"kept before"),
        file("token", b"SECRET in a shared fragment"),
        file("replaced", b"SECRET that is overwritten"),
        file("big", b"SECRET in whole blocks" * BLOCK_SIZE),
        file("twice", b"SECRET that its own layer replaces"),
        file("twice", b"second"),
        file("d/SECRET name", b"SECRET under an opaque folder", xattrs={"user.a": "SECRET"}),
        file("linked", b"kept through a link"),
        hardlink("link", "linked"),
    )
    upper = layer(whiteout("token"), file("replaced", b"new"), whiteout("big"), opaque("d"), whiteout("linked"))

    image = squash(lower, upper, compression="none")

    assert b"SECRET" not in image.read_bytes()
    kept = {"before": b"kept before", "replaced": b"new", "twice": b"second", "link": b"kept through a link"}
    assert trees.contents(image) == kept


def test_an_entry_that_points_outside_never_touches_the_host(squash, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "mine").write_text("mine")
    before = trees.describe(outside)
    up = "../" * 30 + str(outside)
    entries = [symlink("l", str(outside)), symlink("up", up), file("l/mine"), file("up/new"), file(f"{up}/newer")]

    image = squash(layer(*entries, folder(str(outside), 0o700)), layer(whiteout("l/mine")))

    assert trees.describe(outside) == before
    assert sorted(trees.contents(image)) == [f"{str(outside)[1:]}/{name}" for name in ("new", "newer")]


@pytest.mark.thorough
def test_a_file_above_4_gb_and_data_that_lies_beyond_it(tmp_path):
    """Stored without compression, so that positions in the image pass 4 GB too."""
    size = (4 << 30) + 12345
    with (tmp_path / "huge").open("wb") as stream:
        for at in range(0, size, BLOCK_SIZE):
            stream.seek(at)
            stream.write(b"%d" % at)
        stream.truncate(size)
    (tmp_path / "after").write_bytes(NOISE[: 3 * BLOCK_SIZE])
    (tmp_path / "small").write_bytes(b"in a fragment")
    made = subprocess.check_output(
        ["tar", "--create", "--sparse", "--format=gnu", "huge", "after", "small"], cwd=tmp_path
    )
    TestImage([made], packing="zstd").to_folder(tmp_path / "oci")

    hvdctr("import oci --compression none", cwd=tmp_path)

    shutil.rmtree(tmp_path / "hvdctr")
    try:
        assert (tmp_path / "oci.sqsh").stat().st_size > size
        with Image(str(tmp_path / "oci.sqsh")) as image:
            assert sum(map(len, image.content(image.find("huge")))) == size
        with trees.mounted(tmp_path / "oci.sqsh", tmp_path / "mounted", "mount", "-o", "loop,ro") as tree:
            for name in ("huge", "after", "small"):
                output("cmp", tmp_path / name, f"{tree}/{name}")
    finally:
        (tmp_path / "oci.sqsh").unlink()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_import_leaves_nothing_partial(tmp_path, home, ending):
    (tmp_path / "out").mkdir()
    with FakeRegistry(TestImage(LAYERS)) as registry:
        big, stalled = registry.image.manifest["layers"][0]["digest"], threading.Event()

        def stall(exchange):
            if big in exchange.path:
                registry.serve_plainly(exchange, cut=5 << 20)
                stalled.set()
                return exchange.rfile.read(1) == b""
            return False

        registry.trick = stall
        line = ["import", f"{registry.address}/x", "--plain-http", "-o", tmp_path / "out/x.sqsh"]
        with subprocess.Popen([*HVDCTR, *line], stderr=subprocess.PIPE, text=True) as command:
            assert stalled.wait(30)
            eventually(lambda: list(home.glob("cache/layers/sha256*")))

            command.send_signal(ending)

            assert command.wait(20) == (-ending if ending == signal.SIGKILL else 128 + ending)
            assert "Traceback" not in command.stderr.read()
        assert (len(os.listdir(tmp_path / "out")), len(os.listdir(home / "cache/layers"))) == (0, 1)
        registry.trick = lambda exchange: False
        hvdctr("", *line)
    assert trees.contents(tmp_path / "out/x.sqsh")["noise"] == NOISE


def test_a_failed_write_leaves_nothing_where_files_cannot_be_nameless(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE")  # as on NFS
    (tmp_path / "old").write_text("old")

    def fail_midway():
        with atomic_file(tmp_path / "old") as stream:
            stream.write(b"new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_midway()

    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "old"}


@pytest.mark.parametrize("small", ["output", "cache"])
@pytest.mark.parametrize("foreseen", [True, False], ids=["checked first", "full midway"])
def test_a_full_disk(tmp_path, small, foreseen):
    needs.root("mounting a small disk")
    # Text shrinks so much that its stored size gives no hint of what it needs uncompressed.
    TestImage(LAYERS if foreseen else [layer(file("text", b"text" * (2 << 20)))]).to_folder(tmp_path / "oci")
    for name in ("output", "cache"):
        (tmp_path / name).mkdir()
    script = 'mount -t tmpfs -o size=3m none "$0" && "$@"; status=$?; find output "$0" -type f -size +0; exit $status'
    argv = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        script,
        small,
        *HVDCTR,
        "import",
        "oci",
        "-o",
        "output/x",
        "--compression=none",
    ]

    done = subprocess.run(argv, cwd=tmp_path, env=os.environ | {"HVDCTR_HOME": "cache"}, capture_output=True, text=True)

    refused(done, small, "MB free" if foreseen else "No space left on device")
    assert done.stdout == ""


def test_two_imports_at_once(tmp_path, home):
    TestImage(LAYERS).to_folder(tmp_path / "oci")
    names = ["one", "two", "same", "same"]

    commands = [subprocess.Popen([*HVDCTR, "import", "oci", "--force", "-o", name], cwd=tmp_path) for name in names]

    assert [command.wait() for command in commands] == [0] * 4
    assert len({hashlib.sha256((tmp_path / name).read_bytes()).digest() for name in names}) == 1
    assert trees.contents(tmp_path / "same")["noise"] == NOISE
    assert len(os.listdir(home / "cache/layers")) == 2


@pytest.mark.parametrize(
    "place", [1000, -100, -1, -5, -16, None], ids=["data", "index", "index crc", "data crc", "size", "emptied"]
)
def test_a_damaged_cache_mends_itself(squash, home, place):
    sound = squash(*LAYERS).read_bytes()
    for path in home.glob("cache/layers/*"):
        data = bytearray(path.read_bytes() if place else b"")
        if place:
            data[place % len(data)] ^= 1
        path.write_bytes(data)

    assert squash(*LAYERS).read_bytes() == sound


def test_too_many_layers(squash):
    with pytest.raises(HvdctrError, match="257 layers, is past the limit of 256"):
        squash(*[layer()] * 257)


@pytest.mark.parametrize("layers", [1, 3])
def test_too_many_entries(squash, monkeypatch, layers):
    monkeypatch.setattr(limits, "ENTRIES", 100)

    with pytest.raises(HvdctrError, match="past the limit of 100 entries"):
        squash(*(layer(*(file(f"{n}/{m}") for m in range(120 // layers))) for n in range(layers)))


def test_implied_folders_and_attributes_count_against_the_limits(squash, monkeypatch):
    monkeypatch.setattr(limits, "ENTRIES", 100)
    monkeypatch.setattr(limits, "METADATA_BYTES", 1000)

    with pytest.raises(HvdctrError, match="100 entries"):
        squash(layer(file("a/" * 120 + "f")))
    with pytest.raises(HvdctrError, match="1,000 bytes of names and attributes"):
        squash(layer(file("f", xattrs={"user.big": "x" * 1000})))


def test_a_bomb_is_refused_by_its_header(squash):
    sparse = file("bomb", b"0\n".ljust(512, b"\0"))
    sparse[0].pax_headers = {"GNU.sparse.major": "1", "GNU.sparse.realsize": str(1 << 50)}
    plain, header = tarfile.TarInfo("bomb"), tarfile.TarInfo("header")
    plain.size, header.size, header.type = 1 << 40, 1 << 30, tarfile.XHDTYPE

    for bomb in (layer(sparse), plain.tobuf(tarfile.GNU_FORMAT), header.tobuf(tarfile.GNU_FORMAT)):
        with pytest.raises(HvdctrError, match="is past the limit"):
            squash(bomb)


def test_endless_padding_is_refused(squash, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_ALLOWANCE", 1 << 20)

    with pytest.raises(HvdctrError, match="its tar stream is past the limit"):
        squash(layer() + bytes(20 << 20), packing="zstd")


def test_a_terminal_gets_progress_bars_and_a_pipe_does_not(tmp_path):
    TestImage(LAYERS).to_folder(tmp_path / "oci")
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [*HVDCTR, "import", "oci"], cwd=tmp_path, stderr=theirs, stdout=subprocess.PIPE, env=env
    ) as command:
        os.close(theirs)
        shown = subprocess.run(["cat"], stdin=ours, capture_output=True).stdout.decode()
        os.close(ours)
        assert command.stdout.read().decode() == f"{tmp_path}/oci.sqsh\n"

    assert "layer " in shown
    assert "/6.3 MB" in shown
    assert "\x1b" not in hvdctr("import oci --force", cwd=tmp_path).stderr
