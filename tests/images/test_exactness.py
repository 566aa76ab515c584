"""Our tree is the one that `umoci raw unpack` gives, but for the differences that docs/images.md lists."""

import random
import stat
import struct
import subprocess
import tarfile

import pytest

from hvdctr.core.errors import HvdctrError
from hvdctr.images.layers.compress import BLOCK_SIZE
from tests.harness import needs, trees
from tests.harness.layers import (
    TestImage,
    entry,
    file,
    folder,
    hardlink,
    layer,
    opaque,
    random_layers,
    symlink,
    whiteout,
)

MADE_BY_NOW = 1_700_000_000  # umoci dates a folder that no layer describes by the clock; entries here are older
CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0).decode(errors="surrogateescape")
TREE = [folder("a"), folder("a/b"), file("a/b/deep"), file("a/one"), file("a/two"), file("ab")]
KINDS = {
    "file": lambda: [file("x")],
    "folder": lambda: [folder("x"), file("x/in")],
    "link": lambda: [symlink("x", "a")],
}

# Each case is its layers, bottom first.
CASES = {
    "no layers' worth": [[]],
    "whiteout of a file": [TREE, [whiteout("a/one")]],
    "whiteout of a folder": [TREE, [whiteout("a")]],
    "whiteout of nothing": [TREE, [whiteout("gone"), whiteout("no/parent"), whiteout("ab/under a file")]],
    "whiteout of all children": [TREE, [whiteout("a/b"), whiteout("a/one"), whiteout("a/two")]],
    "whiteout spares a longer name": [[file("foo/bar"), file("foo/barbaz")], [whiteout("foo/bar")]],
    "whiteout of a link spares its target": [[*TREE, symlink("l", "a")], [whiteout("l")]],
    "whiteout through a link": [[*TREE, symlink("l", "/a")], [whiteout("l/one")]],
    "whiteout under a dead link": [[symlink("l", "nowhere")], [whiteout("l/x")]],
    "whiteout that is a folder entry": [TREE, [folder("a/.wh.one")]],
    "whiteout of a hidden file in the root": [[file(".hidden")], [whiteout(".hidden")]],
    "whiteout before its own layer's file": [TREE, [whiteout("ab"), file("ab", b"new")]],
    "whiteout after its own layer's file": [TREE, [file("ab", b"new"), whiteout("ab")]],
    "whiteout after its own layer's folder": [TREE, [file("a/b/new"), whiteout("a")]],
    "deleted, then made again": [TREE, [whiteout("a")], [folder("a", 0o700), file("a/new")]],
    "opaque": [TREE, [folder("a"), opaque("a"), file("a/new")]],
    "opaque after its siblings": [TREE, [folder("a"), file("a/new"), file("a/b/newer"), opaque("a")]],
    "opaque root": [TREE, [file("new"), opaque(".")]],
    "opaque at two depths": [TREE, [opaque("a/b"), file("a/b/x")], [file("a/b/y"), opaque("a")]],
    "opaque in a missing folder": [TREE, [opaque("missing")]],
    "folder over folder": [[folder("d", xattrs={"user.old": "1"}), file("d/f")], [folder("d", 0o750, mtime=5)]],
    **{f"{new} over {old}": [[*TREE, *KINDS[old]()], KINDS[new]()] for old in KINDS for new in KINDS},
    "the same path twice in a layer": [[file("f", b"first"), file("f", b"second")]],
    "missing parents": [[file("p/q/r/f")]],
    "the root's own entry": [[folder("./", 0o750)], [folder("/", 0o711, mtime=7)]],
    "an empty name": [[folder("", 0o750)]],
    "prefixes": [[file("./a"), file("/b"), file("//c"), file("d//./e"), folder("f/")]],
    "dots lead no higher than the root": [[file("../../up"), file("a/../../b"), file("/../c")]],
    "long names": [[file("/".join(["n" * 200] * 5)), symlink("l" * 255, "t" * 2000)]],
    "unicode and raw bytes": [[file("überraschung/日本語"), file("raw\udcfe"), file("new\nline")]],
    "links of every kind": [
        [*TREE, symlink("rel", "a/one"), symlink("abs", "/a/one"), symlink("chain", "rel"), symlink("self", "self")],
        [symlink("dead", "/no/where"), symlink("out", "../../../etc/passwd"), symlink("dir", "a/")],
    ],
    "writing through a linked parent": [[folder("usr/lib"), symlink("lib", "usr/lib")], [file("lib/libx.so")]],
    "writing through an absolute link": [[symlink("l", "/tmp/target")], [file("l/f")]],
    "writing through a link that leads up and out": [[symlink("a/l", "../../../..")], [file("a/l/f")]],
    "a parent link that changes within the layer": [[symlink("l", "x"), file("l/1"), symlink("l", "y"), file("l/2")]],
    "hard links": [[*TREE, hardlink("h", "a/one"), hardlink("a/b/h", "/h"), hardlink("up", "../../ab")]],
    "hard link to a lower layer": [TREE, [hardlink("h", "a/one", mode=0o600, mtime=9)]],
    "hard link whose target is deleted": [[*TREE, hardlink("h", "ab")], [whiteout("ab")]],
    "hard link whose target is replaced": [[*TREE, hardlink("h", "ab")], [file("ab", b"new")]],
    "hard link to a symbolic link": [[symlink("l", "later"), hardlink("h", "l", mode=0o600), file("later")]],
    "hard link through a linked parent": [[*TREE, symlink("l", "/a")], [hardlink("h", "l/one")]],
    "modes": [[file(f"m{mode:o}", mode=mode) for mode in (0, 0o044, 0o011, 0o4755, 0o2711, 0o1777)], [folder("d", 0)]],
    "owners": [[file("f", uid=1000, gid=3_000_000), folder("d", uid=5)]],
    "times": [[file("zero", mtime=0), file("fraction", mtime=1234.25)]],
    "xattrs": [
        [
            file("f", xattrs={"user.a": "1", "user.bytes": "\0\udcff", "trusted.t": "2"}),
            folder("d", xattrs={"user.d": "3"}),
        ],
        [
            file("ping", mode=0o755, xattrs={"security.capability": CAPABILITY}),
            symlink("l", "f", xattrs={"trusted.l": "4"}),
        ],
    ],
    "xattrs of the building machine": [[folder("d", xattrs={"trusted.overlay.opaque": "y", "security.selinux": "x"})]],
    "devices and FIFOs": [
        [
            entry(tarfile.CHRTYPE, "dev/null", devmajor=1, devminor=3),
            entry(tarfile.BLKTYPE, "mnt/dev/disk", devmajor=7),
        ],
        [
            entry(tarfile.FIFOTYPE, "pipe"),
            hardlink("null2", "dev/null"),
            file("mnt/dev/kept"),
            symlink("dev/fd", "/proc"),
        ],
    ],
    "a device hides a lower file": [[file("f")], [entry(tarfile.CHRTYPE, "f", devmajor=1, devminor=3)]],
    "the same layer twice": [
        [file("f"), file("big", b"b" * 2 * BLOCK_SIZE)],
        [hardlink("f2", "f"), hardlink("big2", "big")],
    ]
    * 2
    + [[file("f"), file("big", b"b" * 2 * BLOCK_SIZE)]],
}


def by_umoci(image, place):
    needs.root("umoci's exact unpacking")
    argv = [
        needs.program("umoci"),
        "raw",
        "unpack",
        "--image",
        f"{image.to_folder(place / 'oci')}:latest",
        place / "tree",
    ]
    done = subprocess.run(argv, capture_output=True, text=True, umask=0o022)
    return trees.describe(place / "tree") if done.returncode == 0 else done.stderr


def as_documented(tree):
    """umoci's tree, with our listed differences."""
    kept = {path: each for path, each in tree.items() if not (stat.S_ISCHR(each.mode) or stat.S_ISBLK(each.mode))}
    return {path: each._replace(owner=(0, 0), mode=_owners_mode(each.mode)) for path, each in kept.items()}


def _owners_mode(mode):
    return mode | (0o700 if stat.S_ISDIR(mode) else 0o500 if mode & 0o111 else 0o400)


def assert_same(squash, image, place, theirs=None):
    theirs = theirs or by_umoci(image, place)
    assert isinstance(theirs, dict), theirs
    ours = trees.describe(trees.unsquashed(squash(image), place / "ours"))
    for path in (*trees.ENROOT_FILES, *([] if "etc" in theirs else ["etc"])):
        del ours[path]
    expected = as_documented(theirs)
    for path, each in expected.items():
        if each.mtime > MADE_BY_NOW and path in ours:
            ours[path] = ours[path]._replace(mtime=each.mtime)
    assert ours == expected


@pytest.mark.parametrize("name", CASES)
def test_case(squash, tmp_path, name):
    assert_same(squash, TestImage([layer(*entries) for entries in CASES[name]]), tmp_path)


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT], ids=["gnu", "ustar"])
def test_other_tar_forms(squash, tmp_path, form):
    long = "/".join(["n" * 60] * 3)
    extras = (
        [file("big ids", uid=1 << 30), hardlink("h", long), symlink("l", long)] if form == tarfile.GNU_FORMAT else []
    )

    assert_same(squash, TestImage([layer(*TREE, file(long), *extras, form=form)]), tmp_path)


@pytest.mark.parametrize("version", ["0.0", "0.1", "1.0", "gnu"])
def test_sparse_files(squash, tmp_path, version):
    with (tmp_path / "sparse").open("wb") as stream:
        for index in range(60):
            stream.seek(index * 50_000 + 8192)
            stream.write(b"data %d" % index)
        stream.truncate(4_000_000)
    (tmp_path / "after").write_text("still in step")
    options = ["--format=gnu"] if version == "gnu" else ["--format=pax", f"--sparse-version={version}"]
    made = subprocess.check_output(["tar", "--create", "--sparse", *options, "sparse", "after"], cwd=tmp_path)

    assert len(made) < 1_000_000
    assert trees.contents(squash(made)) == {name: (tmp_path / name).read_bytes() for name in ("sparse", "after")}


def test_layers_of_mixed_compression_give_the_same_tree(squash):
    layers = [layer(*TREE), layer(whiteout("a/one")), layer(file("new"))]

    mixed = squash(*layers, packing=["zstd", "", "gzip"])

    assert sorted(trees.contents(mixed)) == ["a/b/deep", "a/two", "ab", "new"]


@pytest.mark.parametrize("end", [b"", bytes(512), bytes(1024) + b"junk after the end marker"], ids=len)
def test_however_the_archive_ends(squash, end):
    assert trees.contents(squash(layer(file("f", b"x" * 512))[:1024] + end)) == {"f": b"x" * 512}


def test_a_file_gives_way_to_a_folder_that_is_only_implied(squash):
    """umoci does this from release 0.5, as overlayfs does."""
    assert list(trees.contents(squash(layer(file("a")), layer(file("a/b/c"))))) == ["a/b/c"]


def test_attributes_that_squashfs_cannot_hold_are_left_out(squash, tmp_path):
    odd = {"com.apple.quarantine": "1", "system.posix_acl_access": "2", "user.": "3", "user.kept": "4"}

    tree = trees.describe(trees.unsquashed(squash(layer(file("f", xattrs=odd))), tmp_path / "tree"))

    assert tree["f"].xattrs == {"user.kept": b"4"}


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ([file("a/.wh.")], "names no entry"),
        ([file("a/.wh...")], "names no entry"),
        ([hardlink("h", "missing")], "which is no file"),
        ([folder("d"), hardlink("h", "d")], "which is no file"),
        ([hardlink("h", "/etc/passwd")], "which is no file"),
        ([symlink("l", "")], "has no target"),
        ([symlink("l", "l"), file("l/f")], "loop of symbolic links"),
        ([symlink(".", "/")], "replaces the root folder"),
        ([file("n" * 256)], "limit of 255 bytes"),
        ([file("n/" * 3000)], "limit of 4,095 bytes"),
        ([entry(b"Z", "odd")], "unknown tar type"),
    ],
    ids=range(11),
)
def test_impossible_layers_are_refused(squash, entries, words):
    with pytest.raises(HvdctrError, match=f"layer [0-9a-f]{{12}}.*{words}"):
        squash(layer(*entries))


@pytest.mark.parametrize("seed", range(40))
def test_random_stacks(squash, tmp_path, seed):
    assert_same(squash, TestImage(random_layers(random.Random(seed))), tmp_path)
