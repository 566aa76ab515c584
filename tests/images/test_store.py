import json

import pytest

from hvdctr.images import resolve, store
from hvdctr.images.importing import caches_in_use, import_image
from hvdctr.images.sources import reference
from tests.harness import trees
from tests.harness.command import hvdctr, refused
from tests.harness.layers import TestImage, digest, file, folder, layer, symlink, write_archive

HEADER = b"#define OMPI_MAJOR_VERSION 4\n#define OMPI_MINOR_VERSION 1\n#define OMPI_RELEASE_VERSION 5\n"
SITE = "usr/local/lib/python3.8/dist-packages"
NGC_LIKE = TestImage(
    [
        layer(
            folder(f"{SITE}/tensorflow_estimator-1.15.1.dist-info"),
            folder(f"{SITE}/tensorflow-1.15.5+nv23.3.dist-info"),
            folder(f"{SITE}/horovod-0.27.0-py3.8.egg-info"),
            file("opt/hpcx/ompi/include/mpi.h", HEADER),
            symlink("usr/local/mpi", "/opt/hpcx/ompi"),
            file("usr/local/cuda/version.json", b'{"cuda": {"name": "CUDA SDK", "version": "12.1.0"}}'),
            file("usr/bin/ssh", mode=0o755),
        )
    ],
    config={"Env": ["PATH=/usr/local/mpi/bin:/usr/bin", "TENSORFLOW_VERSION=1.15.4", "ODD=\x1b[2J"]},
)


@pytest.fixture
def imported(tmp_path):
    NGC_LIKE.to_folder(tmp_path / "ngc")
    return import_image(reference.parse(str(tmp_path / "ngc")), tmp_path / "ngc.sqsh")


def listed():
    return {each["name"]: each for each in json.loads(hvdctr("images list --json").stdout)["images"]}


def test_an_import_is_listed_with_its_source_and_digest(imported):
    entry = listed()["ngc"]

    assert (entry["source"], entry["path"]) == ("ngc", str(imported.path))
    assert entry["digest"] == digest(json.dumps(NGC_LIKE.manifest).encode())
    assert hvdctr("images list").stdout.splitlines()[1].split()[::5] == ["ngc", entry["digest"][7:19]]
    assert resolve.resolve("ngc").path == imported.path


def test_inspect_finds_the_software(imported):
    found = json.loads(hvdctr("images inspect --json", imported.path).stdout)

    versions = [found[name] for name in ("tensorflow", "horovod", "cuda", "open_mpi", "sshd", "ssh")]
    assert versions == ["1.15.5+nv23.3", "0.27.0", "12.1.0", "4.1.5", False, True]
    assert found["config"]["env"]["TENSORFLOW_VERSION"] == "1.15.4"
    text = hvdctr("images inspect ngc").stdout
    assert "sshd:" in text
    assert "\x1b" not in text


def test_remove_deletes_the_stores_files_and_not_the_users(imported, tmp_path):
    kept_by_store = resolve.resolve(str(TestImage([layer()]).to_folder(tmp_path / "other"))).path

    refused(hvdctr("images remove ngc nothing", status=1), "no stored image 'nothing'", "ngc, other")
    done = hvdctr("images remove ngc other")

    assert f"its file stays at {imported.path}" in done.stdout
    assert (imported.path.exists(), kept_by_store.exists(), listed()) == (True, False, {})


def test_a_file_of_the_same_name_does_not_displace_a_stored_image(tmp_path):
    stored = resolve.resolve(str(TestImage([layer(file("stored", b""))]).to_folder(tmp_path / "name")))

    import_image(reference.parse(str(NGC_LIKE.to_folder(tmp_path / "ngc"))), tmp_path / "name.sqsh")

    resolve.resolve(str(write_archive(tmp_path / "name.tar", NGC_LIKE.oci_files())))

    assert resolve.resolve("name") == stored
    assert len(listed()) == 3


def test_prune_empties_the_cache_and_keeps_the_images(imported, home, tmp_path):
    gone = import_image(reference.parse(str(tmp_path / "ngc")), tmp_path / "gone.sqsh")
    gone.path.unlink()
    env = {"DOCKER_HOST": f"unix://{tmp_path}/none"}  # the machine's own daemon is not ours to prune

    assert "would remove the layer and build caches" in hvdctr("images prune --dry-run", env=env).stdout
    with caches_in_use():
        assert "kept the layer and build caches, in use" in hvdctr("images prune", env=env).stdout
    assert list(home.glob("cache/layers/*"))
    assert json.loads(hvdctr("images prune --json", env=env).stdout)["hosts"][0]["bytes"] > 0

    assert not list(home.glob("cache/layers/*"))
    assert list(listed()) == ["ngc"]
    assert "usr/bin/ssh" in trees.contents(imported.path)


def test_a_damaged_or_later_record_spoils_no_other(imported):
    (store.folder() / "damaged.json").write_text("{")
    (store.folder() / "later.json").write_text('{"format": 2}')

    done = hvdctr("images list")

    assert "ngc" in done.stdout
    assert "damaged.json is damaged" in done.stderr
    refused(hvdctr("images inspect later", status=1), "newer hvdctr")
    assert import_image(reference.parse(str(imported.path)), imported.path.with_name("damaged.sqsh")).name in listed()
