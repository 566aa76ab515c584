"""An image that is made from another version and the changes equals the one that is unpacked whole."""

import errno
import fcntl
import io
import os
import random
import secrets
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest

from hvdctr.images import changes, origins
from hvdctr.images.build import worktree
from hvdctr.images.source import Layer
from hvdctr.remote.common.session import Session
from hvdctr.remote.host import docker, images, stock
from hvdctr.remote.squashfs import listing, patch, unpack
from hvdctr.remote.squashfs.parcel import Parcel
from hvdctr.remote.squashfs.reader import Image
from tests.harness import needs, trees
from tests.harness.layers import digest, file, folder, layer, random_layers, symlink

ODD_NAMES = layer(file("a b\n c"), file("\udcff 1 2"), symlink(" ", "x y"), folder("\x01"), file("\x01/ "))


def versions(squash, seed):
    """Two images. They have some layers in common, and at times not their compression."""
    chance = random.Random(seed)
    common = [ODD_NAMES, *random_layers(chance)]
    compressions = ["zstd", chance.choice(("zstd", "zstd", "gzip", "none"))]
    return [squash(*common, *random_layers(chance)[: chance.randint(0, 2)], compression=each) for each in compressions]


def listed(path):
    with Image(str(path)) as image:
        return changes.listing_of(image)


def unpacked(path, tree):
    tree.mkdir()
    with Image(str(path)) as image:
        unpack.to_tree(image, tree)
    return tree


def parcel_for(path, wanted):
    with Image(str(path)) as image:
        return b"".join(changes.parcel_of(image, [(each.content, os.fsdecode(each.path)) for each in wanted]))


def patched(old, new, base, tree):
    made = patch.TreePatch(base, listed(old), listed(new))
    tree.mkdir()
    made.apply(tree, Parcel(io.BytesIO(parcel_for(new, made.wanted))).content)
    return made


@pytest.mark.parametrize("seed", range(25))
def test_a_tree_made_from_changes_equals_the_whole(squash, tmp_path, seed):
    old, new = versions(squash, seed)
    base, chance = unpacked(old, tmp_path / "base"), random.Random(seed)
    files = sorted(each for each in base.rglob("*") if each.is_file() and not each.is_symlink())
    for path in chance.sample(files, 2):  # as enroot does to /etc/passwd
        path.unlink()
        if chance.random() < 0.5:
            path.write_text("another")
    before = trees.describe(base)

    patched(old, new, base, tmp_path / "made")

    assert trees.describe(tmp_path / "made") == trees.describe(unpacked(new, tmp_path / "whole"))
    assert trees.describe(base) == before


def as_layer(old, new):
    made = patch.LayerPatch(listed(old), listed(new))
    contents = Parcel(io.BytesIO(parcel_for(new, made.wanted))).content
    with Image(str(old)) as image:
        below = b"".join(unpack.to_tar(image))
    contents = made.with_reused(tarfile.TarFile(fileobj=io.BytesIO(below)), io.BytesIO(), contents)
    return below, b"".join(made.tar(contents, None))


@pytest.mark.parametrize("seed", range(15))
def test_a_layer_made_from_changes_gives_the_whole(squash, tmp_path, seed, monkeypatch):
    monkeypatch.setattr(patch, "_WORTH_AN_EXPORT", 0)
    old, new = versions(squash, seed)

    made = squash(*as_layer(old, new))

    found, expected = (trees.describe(unpacked(each, tmp_path / each.parent.name / "tree")) for each in (made, new))
    of_the_import = dict.fromkeys((".", "etc", *trees.ENROOT_FILES))
    assert found | of_the_import == expected | of_the_import


def in_docker(name):
    """What Docker shows of an image, but for the files that it adds to each container."""
    found, first_names = {}, {}
    with docker.exported(name) as stream:
        for each in stream:
            content = stream.extractfile(each).read() if each.isreg() else each.linkname
            described = each.mode, each.uid, each.mtime, first_names[content] if each.islnk() else content
            first_names[each.name] = described[-1]
            found[each.name] = described
    return {path: each for path, each in found.items() if not path.startswith((".docker", "dev", "etc", "proc", "sys"))}


@pytest.mark.slow
@pytest.mark.thorough(seed=range(2, 12))
@pytest.mark.parametrize("seed", range(12))
def test_docker_makes_the_whole_of_that_layer(squash, seed):
    needs.runtime("docker")
    old, new = versions(squash, seed)
    names = [f"hvdctr-test-changes:{secrets.token_hex(8)}" for _ in range(3)]
    try:
        for path, name in zip((old, new), names, strict=False):
            with Image(str(path)) as image:
                docker.import_image(image, name)
        docker.add_layer(names[0], io.BytesIO(as_layer(old, new)[1]), names[2])

        assert in_docker(names[2]) == in_docker(names[1])
    finally:
        subprocess.run(["docker", "rmi", *names], capture_output=True)


def test_only_new_content_is_wanted(squash, tmp_path):
    large = random.Random(1).randbytes(1 << 20)
    old = squash(layer(file("large", large), file("same"), file("edited", b"1")))
    new = squash(layer(file("moved", large, mtime=7), file("same"), file("edited", b"2"), file("twin", b"2")))
    base = unpacked(old, tmp_path / "base")

    made = patched(old, new, base, tmp_path / "made")

    assert [each.path for each in made.wanted if not each.path.startswith(b"/etc")] == [b"/edited"]
    assert (tmp_path / "made/same").samefile(base / "same")


def test_a_file_that_is_not_the_one_asked_for_is_refused(squash):
    image = squash(layer(file("noise", random.Random(1).randbytes(1 << 20))), compression="none")
    (entry,) = (each for each in map(listing.entry_of, listed(image)) if each.path == b"/noise")
    parcel = bytearray(parcel_for(image, [entry]))
    parcel[5000] ^= 1

    with pytest.raises(ValueError, match="not the one that was asked for"):
        list(Parcel(io.BytesIO(parcel)).content(entry.content))


def test_an_unrelated_image_is_no_base(squash):
    first, second = (squash(layer(file("noise", random.Random(seed).randbytes(1 << 20)))) for seed in (1, 2))

    assert changes.between(listed(first), listed(second)) is None


@pytest.mark.parametrize("seed", range(12))
def test_a_builds_tree_goes_back_to_an_earlier_step(tmp_path, seed):
    chance = random.Random(seed)
    layers = [Layer(digest(each), len(each), lambda each=each: iter([each])) for each in random_layers(chance)]
    (tmp_path / "kept").mkdir()
    tree = worktree.Worktree(tmp_path / "kept", layers, fresh=False).root
    before = trees.describe(tree)
    for path in chance.sample(sorted(tree.rglob("*")), 5):
        line = chance.choice(("rm -rf $0", "rm -rf $0; mkdir $0; touch $0/new", "chmod 0 $0", "mv $0 $0.moved"))
        if not any(each.is_symlink() for each in (path, *path.parents)):
            line = chance.choice((line, "echo more >>$0", "ln $0 $0.linked"))
            subprocess.run(["sh", "-c", line, path], capture_output=True)
    inodes = {path: path.lstat().st_ino for path in tree.rglob("*")}

    worktree.Worktree(tmp_path / "kept", layers, fresh=False)

    assert {**trees.describe(tree), ".": None} == {**before, ".": None}
    assert any(path.exists() and path.lstat().st_ino == inode for path, inode in inodes.items())


def test_a_socket_that_a_step_has_left_is_no_part_of_the_tree(tmp_path, monkeypatch):
    layers = [Layer(digest(ODD_NAMES), len(ODD_NAMES), lambda: iter([ODD_NAMES]))]
    tree = worktree.Worktree(tmp_path, layers, fresh=False)
    monkeypatch.chdir(tree.root)
    with socket.socket(socket.AF_UNIX) as agent:
        agent.bind("S.agent")
    tree.write_changes(io.BytesIO())
    tree.remember(layers)
    Path("S.agent").unlink(missing_ok=True)

    assert not (worktree.Worktree(tmp_path, layers, fresh=False).root / "S.agent").exists()


def test_a_link_that_leads_to_another_folder_is_a_change(tmp_path):
    for name in ("src", "v1", "v22"):
        (tmp_path / name).mkdir()
    (recipe := tmp_path / "recipe").touch()
    states = set()
    for name in ("v1", "v22"):
        subprocess.run(["ln", "-sfn", f"../{name}", tmp_path / "src/current"], check=True)
        states.add(origins.state_of(recipe, (str(tmp_path / "src"),)))

    assert len(states) == 2


def test_a_host_unpacks_the_file_that_it_has_seen_though_it_is_built_again(squash):
    first, second = (str(squash(layer(file("version", text)))) for text in (b"first", b"second"))
    session, wanted = Session(-1, os.open(os.devnull, os.O_WRONLY)), images.digest_of(first)
    with session.cleanup:
        seen = images.sees(session, first, os.path.getsize(first), wanted)
        os.replace(second, first)

        tree = images.install(session, images.Form("tree"), wanted, seen)

    assert Path(tree, "version").read_bytes() == b"first"


@pytest.mark.parametrize("user", ["another host", "this one, which has no locks"])
def test_what_may_be_in_use_without_a_lock_is_not_evicted(monkeypatch, user):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    name, session = "a" * 64, Session(-1, -1)
    (images.tree_of(name) / "bin").mkdir(parents=True)
    with monkeypatch.context() as elsewhere, session.cleanup:
        if user == "another host":
            elsewhere.setattr(socket, "gethostname", lambda: user)
        else:
            monkeypatch.setattr(fcntl, "flock", refuse)
        images.hold(session, name)

    assert stock.make_room(session, 1, limit=0) == []

    os.utime(*images.use_marks(name).iterdir(), (0, 0))
    assert len(stock.make_room(session, 1, limit=0)) == 1
