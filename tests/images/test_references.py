import random

import pytest

from hvdctr.core.errors import HvdctrError
from hvdctr.images.sources import reference

SUM = "sha256:" + "ab" * 32
NGC = "nvcr.io/nvidia/tensorflow:23.03-tf1-py3"
NGC_FILE = "nvidia+tensorflow+23.03-tf1-py3.sqsh"


@pytest.mark.parametrize(
    ("text", "meaning", "file_name"),
    [
        (NGC, NGC, NGC_FILE),
        (f"docker://{NGC}", NGC, NGC_FILE),
        ("docker://$oauthtoken@nvcr.io#nvidia/tensorflow:23.03-tf1-py3", NGC, NGC_FILE),
        ("ngc:23.03-tf1", NGC, NGC_FILE),
        ("ngc:24.10-pytorch", "nvcr.io/nvidia/pytorch:24.10-py3", "nvidia+pytorch+24.10-py3.sqsh"),
        ("ngc:24.10-JAX", "nvcr.io/nvidia/jax:24.10-py3", "nvidia+jax+24.10-py3.sqsh"),
        (" NGC:23.03-TF1-py3\n", NGC, NGC_FILE),
        ("ubuntu", "docker.io/library/ubuntu:latest", "ubuntu+latest.sqsh"),
        ("docker:dind", "docker.io/library/docker:dind", "docker+dind.sqsh"),
        ("docker://index.docker.io/horovod/horovod:v1", "docker.io/horovod/horovod:v1", "horovod+horovod+v1.sqsh"),
        ("docker://myhost#x", "myhost/x:latest", "x+latest.sqsh"),
        ("localhost/x", "localhost/x:latest", "x+latest.sqsh"),
        ("[::1]:5000/a/b:1", "[::1]:5000/a/b:1", "a+b+1.sqsh"),
        (f"r.example:5000/x@{SUM}", f"r.example:5000/x@{SUM}", f"x+{SUM}.sqsh"),
        (f"docker://me@r.example#x:1@{SUM}", f"r.example/x:1@{SUM}", f"x+{SUM}.sqsh"),
        (f"docker://r.example#x:{SUM}", f"r.example/x@{SUM}", f"x+{SUM}.sqsh"),
        ("dockerd://r.example:5000/a/b:1", "dockerd://r.example:5000/a/b:1", "r.example+5000+a+b+1.sqsh"),
    ],
)
def test_names(text, meaning, file_name):
    found = reference.parse(text)

    assert (str(found), found.file_name) == (meaning, file_name)


def test_paths(tmp_path):
    (tmp_path / "a:b.tar.gz").touch()

    for text, name in (
        ("a:b.tar.gz", None),
        ("docker-archive:a:b.tar.gz:x/y:1", "x/y:1"),
        ("oci:./a:b.tar.gz:v1", "v1"),
    ):
        assert reference.parse(text, tmp_path) == reference.FileImage(tmp_path / "a:b.tar.gz", name)
    assert reference.parse("a:b.tar.gz", tmp_path).file_name == "a+b.sqsh"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Ubuntu", "lower-case"),
        ("x:a/b c", "not"),
        ("x:", "a tag is made of"),
        ("x@sha256:abc", "64 hexadecimal digits"),
        ("r.example/a/../b", "lower-case"),
        ("r.example:99999/x", "not a registry's address"),
        ("https://r.example/x", "https:// is not a kind of image source"),
        ("gone.tar", "there is no image at"),
        ("", "empty"),
        ("a" * 5000, "far too long"),
        ("~\ud800", "half a character"),
        ("a\0b", "holds a NUL"),
    ],
    ids=range(12),
)
def test_refusals(text, words):
    with pytest.raises(HvdctrError, match=words):
        reference.parse(text)


def test_a_password_in_a_name_is_not_repeated():
    with pytest.raises(HvdctrError) as raised:
        reference.parse("docker://me:s3cret@r.example/x")

    assert "s3cret" not in raised.value.fact + raised.value.fix


def test_any_text_is_refused_or_means_the_same_when_written_out():
    chance, read = random.Random(8), 0
    pieces = ["docker://", "r.io", ":50", "/", "#", "a", "b_c", ":", "@", SUM, ".", "-", "library/", "?", "%2f", "A"]
    for _ in range(20_000):
        try:
            found = reference.parse("docker://" + "".join(chance.choices(pieces, k=chance.randint(1, 6))))
        except HvdctrError:
            continue
        read += 1
        again = reference.parse("docker://" + str(found).replace("/", "#", 1))
        assert (again.registry, again.repository, again.version) == (found.registry, found.repository, found.version)
        assert "/" not in found.file_name
        assert not set(str(found)) & set("?#% ")
    assert read > 500
