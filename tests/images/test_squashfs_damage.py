"""A damaged squashfs file is refused, quickly: never a crash, and never a file outside the tree."""

import io
import lzma
import os
import random
import tarfile

import pytest

from hvdctr.core.errors import HvdctrError
from hvdctr.images import etcfiles
from hvdctr.images.store import LocalImage
from hvdctr.remote.common.files import remove_tree
from hvdctr.remote.squashfs import decompress, lzo, unpack
from hvdctr.remote.squashfs import sqshformat as fmt
from hvdctr.remote.squashfs.reader import Image
from tests.harness.layers import file, folder, layer, symlink

SMALL = layer(folder("d"), *(file(f"d/{n}", xattrs={"user.n": str(n)}) for n in range(5)), symlink("s", "d/1"))
LZO = b"\x15abcd" + b"\x6c\x00" + b"\x11\x00\x00"  # four literals, a match of them, and the end marker


def test_damage_anywhere_is_an_error_and_never_a_crash(squash, tmp_path):
    path = squash(SMALL, compression="none")
    sound = path.read_bytes().rstrip(b"\0")
    chance, refusals, box = random.Random(3), 0, tmp_path / "box"
    for number in range(400):
        damaged = bytearray(sound + bytes(16))
        for _ in range(chance.randint(1, 3)):
            damaged[chance.randrange(len(sound))] = chance.choice((0, 1, 255, chance.randrange(256)))
        with path.open("r+b") as stream:  # emptying it first would wait for the disk
            stream.write(damaged)
        try:
            with Image(str(path)) as opened:
                etcfiles.recover(opened)
                names = tarfile.open(fileobj=io.BytesIO(b"".join(unpack.to_tar(opened)))).getnames()  # noqa: SIM115
                if number % 8 == 0:
                    remove_tree(box)
                    (box / "tree").mkdir(parents=True)
                    unpack.to_tree(opened, box / "tree")
                    assert os.listdir(box) == ["tree"]
        except HvdctrError:
            refusals += 1
        else:
            assert not any(name.startswith("/") or ".." in name.split("/") for name in names)
    assert refusals > 60


def link(length):
    return fmt.SYMLINK.pack(1, length) + b"d/1"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (link(3), link(0), "symbolic link has an impossible length"),
        (link(3), link(5000), "symbolic link has an impossible length"),
        (b"n" + fmt.U32.pack(1), b"n" + fmt.U32.pack(1 << 31), "impossibly large attributes"),
    ],
    ids=range(3),
)
def test_impossible_lengths(squash, old, new, words):
    path = squash(SMALL, compression="none")
    path.write_bytes(path.read_bytes().replace(old, new))

    with pytest.raises(HvdctrError, match=words), Image(str(path)) as image:
        list(unpack.to_tar(image))


def test_impossible_superblocks(squash):
    path = squash(SMALL)
    sound = path.read_bytes()
    with Image(str(path)) as image:
        block, a_link = image.superblock, image.listing(image.root)[b"s"]

    for change, words in (({"compressor": 9}, "no known compression"), ({"root_inode": a_link}, "not a directory")):
        path.write_bytes(fmt.SUPERBLOCK.pack(*block._replace(**change)) + sound[fmt.SUPERBLOCK.size :])
        with pytest.raises(HvdctrError, match=words):
            Image(str(path))


def test_directories_cannot_share_a_listing(squash):
    path = squash(layer(file("a/f"), file("b/f")), compression="none")
    with Image(str(path)) as image:
        a, b = (fmt.DIRECTORY.pack(it.start, 2, it.size, it.offset, 1) for it in map(image.find, "ab"))
    path.write_bytes(path.read_bytes().replace(b, a))

    with pytest.raises(HvdctrError, match="in two places"), Image(str(path)) as image:
        list(image.walk())


def test_a_path_that_no_system_can_hold(squash):
    deep = "/".join(["n" * 250] * 10)
    path = squash(layer(symlink("l", deep), file(f"l/{deep}")))

    with pytest.raises(HvdctrError, match="longer than 4,095 bytes"), Image(str(path)) as image:
        list(image.walk())


def test_an_odd_etc_rc(squash):
    def recovered(rc):
        with Image(str(squash(layer()))) as image:
            image.text = lambda path: rc
            return etcfiles.recover(image)

    assert recovered("\n" * 300_000).config.cmd == ()
    with pytest.raises(HvdctrError, match="is damaged"):
        recovered("# hvdctr-image: " + "[" * 300_000)


def test_lzo_ends_at_its_marker_and_within_its_limit():
    assert lzo.decompress(LZO, 8) == b"abcdabcd"
    for data, limit in ((LZO, 7), (LZO + b"x", 8)):
        with pytest.raises(ValueError, match="damaged"):
            lzo.decompress(data, limit)


def test_mangled_lzo_is_read_or_refused():
    chance, outcomes = random.Random(15), set()
    for _ in range(5000):
        data = LZO[:7] + chance.randbytes(chance.randint(1, 6)) + LZO[7:]
        try:
            outcomes.add(len(lzo.decompress(data, 64)) <= 64)
        except (ValueError, IndexError):
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_an_xz_block_must_be_whole():
    with pytest.raises(ValueError, match="does not decompress"):
        decompress.decompressor("xz")(lzma.compress(b"text", preset=0)[:-16], 100)


@pytest.mark.parametrize(
    ("content", "words"), [(b"", "not a squashfs"), (b"PK" * 99, "not a squashfs"), (None, "cut short")]
)
def test_a_file_that_is_no_whole_image(squash, tmp_path, content, words):
    (tmp_path / "x.sqsh").write_bytes(squash(SMALL).read_bytes()[:200] if content is None else content)

    with pytest.raises(HvdctrError, match=words):
        LocalImage.at(tmp_path / "x.sqsh")
