"""SIF files and Apptainer's scripts, without Apptainer. tests/cluster/test_apptainer.py has the real one."""

import json
import random
import subprocess

import pytest

from hvdctr.core.errors import HvdctrError
from hvdctr.images import apptainer
from hvdctr.images.config import ImageConfig, ImageInfo
from hvdctr.images.source import Source, layer_of
from hvdctr.images.squashfs.convert import convert
from hvdctr.images.store import LocalImage
from hvdctr.remote.squashfs import sif
from hvdctr.remote.squashfs.reader import Image
from tests.harness.command import hvdctr

ENV = ".singularity.d/env"
FROM_DOCKER = '#!/bin/sh\nexport PATH="/opt/bin:/bin"\nexport ODD="${ODD:-"a \\"b\\" \\$c \\`d\\`"}"\n'
PIECES = [
    *("A=", "B=", "export A=", "export B=", "export A", "\n", "\n", ";", " ", "# no\n", "'", '"', '"', "\\", "x", "y:"),
    *("$A", "${B}", "${A:-", "${C:-", "${B:+", "}", "}", "$", "$(echo)", "~", "*", "\\\n"),
]


def written(path, files, info=None, as_is=True):
    convert(Source(info or ImageInfo(), (layer_of(files),), as_is), path)
    return path


def test_a_sif_holds_its_files_and_settings_and_is_the_same_each_time(tmp_path):
    info = ImageInfo(source="s", config=ImageConfig(architecture="arm64", env={"PATH": "/bin", "A": "$b 'c'\nd"}))

    first, second = (written(tmp_path / name, {"file": "text"}, info, as_is=False) for name in ("a.sif", "b.SIF"))

    assert first.read_bytes() == second.read_bytes()
    assert LocalImage.at(first).info == info
    with Image(str(first)) as image:
        assert (image.text("/file"), image.architecture) == ("text", "arm64")


def test_variables_are_read_up_to_the_first_script_that_needs_a_shell(tmp_path):
    scripts = {"10-docker2singularity.sh": FROM_DOCKER, "90-environment.sh": "export PATH=$PATH:/mine # more\n"}
    scripts |= {"91-environment.sh": ". /opt/conda/etc/conda.sh\n", "92.sh": "export LATER=1", "99-base.sh": "if"}
    theirs = written(tmp_path / "theirs.sqsh", {f"{ENV}/{name}": text for name, text in scripts.items()})

    hvdctr("import", theirs, "-o", tmp_path / "again.sif")
    hvdctr("import", tmp_path / "again.sif", "-o", tmp_path / "ours.sqsh")

    for name in ("theirs.sqsh", "again.sif", "ours.sqsh"):
        config = json.loads(hvdctr("images inspect --json", tmp_path / name).stdout)["config"]
        assert config["env"] == {"PATH": "/opt/bin:/bin:/mine", "ODD": 'a "b" $c `d`'}
        assert config["entrypoint"] == ["/bin/sh", "-c", f'. /{ENV}/91-environment.sh; . /{ENV}/92.sh; exec "$@"', "sh"]


def test_a_variable_of_the_run_is_left_to_a_shell():
    assert apptainer.assigned('export A="${HOME:-/tmp}/x"', {}) is None
    assert apptainer.assigned('export HOME="${HOME:-"/root"}"', {}) == {"HOME": "/root"}


def test_what_is_read_of_a_script_is_what_a_shell_makes_of_it():
    seeded, compared = random.Random(21), 0
    for _ in range(6000):
        script = seeded.choice(PIECES[:4]) + "".join(seeded.choices(PIECES, k=seeded.randrange(8)))
        if (found := apptainer.assigned(script, {"B": "given"})) is not None and compared < 300:
            done = subprocess.run(["/bin/sh", "-c", f"{script}\n\nenv -0"], env={"B": "given"}, capture_output=True)
            made = dict(each.split("=", 1) for each in done.stdout.decode().split("\0") if each[:2] in ("A=", "B="))
            assert {name: found[name] for name in found if name in ("A", "B")} == made or b'";' in done.stderr, script
            compared += 1
    assert compared == 300


@pytest.mark.parametrize(
    ("change", "words"),
    [({"file_system": 5}, "is encrypted"), ({"role": 4}, "writable overlay"), ({"kind": 0x400A}, "OCI-SIF")],
)
def test_kinds_that_cannot_be_read_are_named(tmp_path, change, words):
    with written(tmp_path / "a.sif", {"file": ""}).open("r+b") as stream:
        root = sif.root_partition(stream.fileno(), "")
        stream.seek(4096)
        stream.write(sif.DESCRIPTOR.pack(*root._replace(**change)))

    with pytest.raises(HvdctrError, match=words):
        LocalImage.at(tmp_path / "a.sif")


def test_a_damaged_sif_is_read_or_refused(tmp_path):
    whole, seeded, refusals = written(tmp_path / "a.sif", {"file": "text"}).read_bytes(), random.Random(21), 0
    for _ in range(300):
        damaged = bytearray(whole[: seeded.randrange(len(whole))] if seeded.random() < 0.2 else whole)
        for at in seeded.sample([*range(32, 128), *range(4096, 4096 + 212)], 8):
            damaged[at : at + 1] = seeded.randbytes(1)
        (tmp_path / "a.sif").write_bytes(damaged)
        try:
            with Image(str(tmp_path / "a.sif")) as image:
                assert image.text("/file") == "text"
        except HvdctrError:
            refusals += 1
    assert 50 < refusals < 300
