"""Importing archives, folders and the Docker daemon's images."""

import bz2
import gzip
import json
import lzma
import os
import secrets
import subprocess

import pytest
import zstandard

from hvdctr.core.errors import HvdctrError
from hvdctr.images.importing import import_image
from hvdctr.images.sources import reference
from hvdctr.images.sources.manifests import Platform
from hvdctr.images.store import LocalImage
from tests.harness import needs, trees
from tests.harness.cluster import REPOSITORY
from tests.harness.command import HVDCTR, hvdctr, output, refused
from tests.harness.layers import (
    INDEX,
    MANIFEST,
    TestImage,
    digest,
    file,
    layer,
    oci_files,
    symlink,
    whiteout,
    write_archive,
    write_folder,
)

LAYERS = [layer(file("kept", b"1"), file("gone")), layer(whiteout("gone"), file("new", b"2"))]
FILES = {"kept": b"1", "new": b"2"}
PLAIN = TestImage(LAYERS[:1], packing="")
PUBLIC = REPOSITORY.parent / "shared/data/images"


@pytest.fixture
def files_of(tmp_path):
    def files_of(text, platform=None):
        source = reference.parse(str(text), tmp_path)
        return trees.contents(
            import_image(source, tmp_path / "out.sqsh", platform=platform and Platform.parse(platform), force=True).path
        )

    return files_of


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstandard.compress, lzma.compress, bz2.compress])
@pytest.mark.parametrize("scheme", ["docker-archive", "oci"])
def test_archives(files_of, tmp_path, scheme, pack):
    image = TestImage(LAYERS)
    path = write_archive(tmp_path / "image", image.oci_files() if scheme == "oci" else image.docker_files("x:1"))
    path.write_bytes(pack(path.read_bytes()))

    assert files_of(path) == files_of(f"{scheme}:image") == FILES


def test_the_command_names_the_file_and_keeps_an_existing_one(tmp_path):
    write_archive(tmp_path / "my image.tar", TestImage(LAYERS).docker_files())

    assert hvdctr("import 'my image.tar'", cwd=tmp_path).stdout == f"{tmp_path}/my image.sqsh\n"

    (tmp_path / "my image.sqsh").write_text("mine")
    refused(hvdctr("import 'my image.tar'", cwd=tmp_path, status=1), "already exists", "--force")
    assert (tmp_path / "my image.sqsh").read_text() == "mine"
    hvdctr("import 'my image.tar' --force", cwd=tmp_path)
    assert trees.contents(tmp_path / "my image.sqsh") == FILES


def test_of_two_imports_to_one_file_the_later_is_refused(tmp_path):
    write_archive(tmp_path / "image.tar", TestImage(LAYERS).docker_files())
    os.mkfifo(tmp_path / "slow")
    argv = [*HVDCTR, "import", "docker-archive:slow", "-o", "out.sqsh"]
    with subprocess.Popen(argv, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as later:
        with (tmp_path / "slow").open("wb") as stream:  # which opens once that import is past its first check
            hvdctr("import image.tar -o out.sqsh", cwd=tmp_path)
            first = (tmp_path / "out.sqsh").stat()
            stream.write((tmp_path / "image.tar").read_bytes())

        assert "out.sqsh already exists" in later.stderr.read()
    assert (later.returncode, (tmp_path / "out.sqsh").stat().st_ino) == (1, first.st_ino)


def test_an_archive_from_a_pipe(tmp_path):
    archive = write_archive(tmp_path / "image.tar", TestImage(LAYERS).docker_files()).read_bytes()

    subprocess.run([*HVDCTR, "import", "/dev/stdin", "-o", tmp_path / "out.sqsh"], input=archive, check=True)

    assert trees.contents(tmp_path / "out.sqsh") == FILES


def test_a_squashfs_file_can_be_compressed_anew(squash, files_of):
    assert files_of(squash(*LAYERS, compression="lz4")) == FILES


def test_one_of_several_images(files_of, tmp_path):
    one, other = (
        TestImage(LAYERS).docker_files("one:1"),
        TestImage([layer(file("other", b""))]).docker_files("team/other:latest"),
    )
    both = json.dumps(json.loads(one["manifest.json"]) + json.loads(other["manifest.json"])).encode()
    write_archive(tmp_path / "both.tar", one | other | {"manifest.json": both})

    assert files_of("both.tar:docker.io/library/one:1") == FILES
    assert files_of("docker-archive:both.tar:team/other") == files_of("both.tar:@1") == {"other": b""}
    for text in ("both.tar", "both.tar:third"):
        with pytest.raises(HvdctrError) as raised:
            files_of(text)
        assert "one:1, team/other:latest" in raised.value.fix


def test_a_layout_with_an_index_of_platforms(files_of, tmp_path):
    images = {name: TestImage([layer(file(name, b""))], architecture=name) for name in ("arm64", "s390x")}
    listed = [image.descriptor(platform={"os": "linux", "architecture": name}) for name, image in images.items()]
    index = images["arm64"].add(json.dumps({"schemaVersion": 2, "manifests": listed}).encode(), INDEX)
    blobs = images["arm64"].blobs | images["s390x"].blobs
    write_folder(tmp_path / "nested", oci_files([index], blobs))
    write_folder(tmp_path / "flat", oci_files(listed, blobs))

    for layout in ("nested", "flat"):
        assert files_of(layout, "linux/arm64/v8") == files_of(layout, "aarch64") == {"arm64": b""}
        with pytest.raises(HvdctrError, match="no image for linux/riscv64") as raised:
            files_of(layout, "riscv64")
        assert "linux/arm64, linux/s390x" in raised.value.fix


def test_an_image_for_another_processor(files_of, tmp_path, capsys):
    TestImage(LAYERS, architecture="s390x").to_folder(tmp_path / "oci")

    assert files_of("oci") == FILES
    assert "warning: oci is for linux/s390x" in capsys.readouterr().err
    with pytest.raises(HvdctrError, match="is for linux/s390x, not linux/amd64"):
        files_of("oci", "amd64")


def test_a_layer_stored_as_a_link(files_of, tmp_path):
    files = TestImage(LAYERS).docker_files()
    name = f"{digest(LAYERS[0])[7:]}/layer.tar"
    moved = files | {"real.tar": files[name]}
    del moved[name]

    assert files_of(write_archive(tmp_path / "a.tar", moved, symlink(name, "../real.tar"))) == FILES
    with pytest.raises(HvdctrError, match="lacks the file"):
        files_of(write_archive(tmp_path / "b.tar", moved, symlink(name, "../loop"), symlink("loop", name)))


def test_a_manifest_cannot_name_a_file_outside_its_folder(files_of, tmp_path):
    files = TestImage(LAYERS[:1]).docker_files()
    (tmp_path / "outside.tar").write_bytes(LAYERS[0])
    manifest = json.loads(files["manifest.json"])
    manifest[0]["Layers"] = ["../outside.tar"]

    with pytest.raises(HvdctrError, match="lacks the file"):
        files_of(write_folder(tmp_path / "saved", files | {"manifest.json": json.dumps(manifest).encode()}))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"etc/passwd": b""}, "no manifest.json and no index.json"),
        ({"manifest.json": b"null"}, "holds no image"),
        ({"manifest.json": b"[{"}, "manifest of image.tar is malformed"),
        ({"manifest.json": b'[{"Config": "gone.json"}]'}, "lacks the file 'gone.json'"),
        ({"index.json": b'{"manifests": [{"digest": "sha256:../../x", "size": 1}]}'}, "not a SHA-256"),
        (TestImage(LAYERS, diff_ids=[]).docker_files(), "has 2 layers, but its configuration lists 0"),
        (TestImage(LAYERS, diff_ids=[digest(b"")] * 3).oci_files(), "has 2 layers, but its configuration lists 3"),
        (TestImage(LAYERS[:1], diff_ids=[digest(b"")]).docker_files(), "unpacked, it has the digest"),
        (PLAIN.oci_files() | {f"blobs/sha256/{digest(LAYERS[0])[7:]}": LAYERS[1]}, "its bytes have the digest"),
        (TestImage([b"not a tar archive" * 99]).oci_files(), "not tar data"),
        (TestImage(LAYERS, config={"Env": 5}).oci_files(), "configuration of image.tar is malformed"),
        (TestImage(LAYERS, config={"WorkingDir": "/a\0b"}).oci_files(), "configuration of image.tar is malformed"),
    ],
    ids=range(12),
)
def test_broken_archives(files_of, tmp_path, files, words):
    with pytest.raises(HvdctrError, match=words):
        files_of(write_archive(tmp_path / "image.tar", files))

    assert not (tmp_path / "out.sqsh").exists()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_archive(files_of, tmp_path, pack):
    whole = pack(write_archive(tmp_path / "image.tar", TestImage(LAYERS).docker_files()).read_bytes())
    (tmp_path / "image.tar").write_bytes(whole[: len(whole) // 3])

    with pytest.raises(HvdctrError, match=r"cut short|not a whole tar"):
        files_of("image.tar")


def test_archives_made_by_go_containerregistry(files_of):
    if not PUBLIC.is_dir():
        pytest.skip("the public test data in ../shared is absent")

    assert sorted(files_of(PUBLIC / "test_image_1.tar")) == ["bar", "foo"]
    assert sorted(files_of(PUBLIC / "whiteout_image.tar")) == ["bar.txt"]
    with pytest.raises(HvdctrError, match="no manifest"):
        files_of(PUBLIC / "no_manifest.tar")
    with pytest.raises(HvdctrError, match="holds 2 images") as raised:
        files_of(PUBLIC / "test_bundle.tar")
    assert sorted(files_of(f"{PUBLIC}/test_bundle.tar:{raised.value.fix.split()[-1]}"))


def test_the_docker_daemon(tmp_path):
    needs.runtime("docker")
    name = f"hvdctr-test:{secrets.token_hex(4)}"
    image = TestImage(LAYERS, config={"Env": [f"NAME={name}"], "Cmd": ["run"]})
    output("docker", "load", "-i", write_archive(tmp_path / "image.tar", image.docker_files(name)))
    try:
        made = hvdctr(f"import dockerd://{name}", cwd=tmp_path).stdout.strip()
        identity = output("docker", "inspect", "--format={{.Id}}", name).strip()
    finally:
        output("docker", "rmi", name)

    info = LocalImage.at(tmp_path / made).info
    assert made == f"{tmp_path}/{name.replace(':', '+')}.sqsh"
    assert trees.contents(made) == FILES
    assert (info.source, info.digest, info.config.env) == (f"dockerd://{name}", identity, {"NAME": name})
    refused(hvdctr(f"import dockerd://{name} -o x.sqsh", cwd=tmp_path, status=1), "Docker has no image")


def test_one_image_under_two_tags_needs_no_choice(files_of, tmp_path):
    image = TestImage(LAYERS)
    listed = [image.descriptor(annotations={"io.containerd.image.name": name}) for name in ("x:1", "x:2")]
    write_folder(tmp_path / "oci", oci_files(listed, image.blobs))

    assert files_of("oci") == files_of("oci:oci:x:2") == FILES


def test_a_squashfs_file_keeps_its_own_start_up_files(tmp_path):
    write_folder(tmp_path / "tree", {"etc/rc": b"exec /opt/mine\n", "etc/fstab": b"/data /data\n"})
    output(needs.program("mksquashfs"), tmp_path / "tree", tmp_path / "old.sqsh", "-quiet", "-no-progress")

    hvdctr("import old.sqsh -o new.sqsh", cwd=tmp_path)

    assert trees.text(tmp_path / "new.sqsh", "/etc/rc") == "exec /opt/mine\n"
    assert trees.text(tmp_path / "new.sqsh", "/etc/fstab") == "/data /data\n"


def test_what_else_an_index_lists_is_passed_over(files_of, tmp_path):
    image = TestImage(LAYERS)
    others = [
        {"mediaType": "application/xml", "digest": "blake3:" + "0" * 64, "size": 1},
        {"mediaType": MANIFEST, "artifactType": "application/spdx+json", "digest": digest(b"gone"), "size": 4},
    ]
    listed = [*others, image.descriptor()]
    index = image.add(json.dumps({"schemaVersion": 2, "manifests": listed}).encode(), INDEX)
    write_folder(tmp_path / "flat", oci_files(listed, image.blobs))
    write_folder(tmp_path / "nested", oci_files([index], image.blobs))

    assert files_of("flat") == files_of("nested") == FILES
