"""What a registry serves, and how it is checked."""

import json

import pytest

from hvdctr.core.errors import HvdctrError
from hvdctr.images.store import LocalImage
from tests.harness import needs, trees
from tests.harness.command import hvdctr, refused
from tests.harness.layers import INDEX, TestImage, digest, file, layer
from tests.harness.registries import PASSWORD, USER, DockerRegistry, FakeRegistry, basic
from tests.images.conftest import FILES, LAYERS

pytestmark = pytest.mark.usefixtures("docker_folder")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    needs.program("docker-registry")
    with DockerRegistry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.mark.slow
def test_tags_and_digests_in_a_real_registry(real, tmp_path):
    pushed = real.push(TestImage(LAYERS, packing=["gzip", "zstd", ""]), "team/image", "v1")["digest"]
    real.push(TestImage([layer(file("moved on"))]), "team/image", "v2")

    for name, version in (
        (f"{real.address}/team/image:v1", "v1"),
        (f"docker://{real.address}#team/image@{pushed}", pushed),
        (f"{real.address}/team/image:v2@{pushed} --force --plain-http", pushed),
    ):
        made = json.loads(hvdctr(f"import --json {name}", cwd=tmp_path).stdout)

        assert made["path"] == f"{tmp_path}/team+image+{version}.sqsh"
        assert trees.contents(made["path"]) == FILES
        assert made["digest"] == LocalImage.at(tmp_path / made["path"]).info.digest == pushed
    refused(hvdctr(f"import {real.address}/team/image:v3", cwd=tmp_path, status=1), "does not have", "check the name")


@pytest.mark.slow
def test_an_index_in_a_real_registry(real, tmp_path):
    images = {
        "s390x": TestImage([layer(file("other", b""))], architecture="s390x"),
        TestImage.architecture: TestImage(LAYERS),
    }
    listed = [
        real.push(each, "multi") | {"platform": {"os": "linux", "architecture": name}} for name, each in images.items()
    ]
    real.push_manifest("multi", "latest", {"schemaVersion": 2, "mediaType": INDEX, "manifests": listed})

    hvdctr(f"import {real.address}/multi", cwd=tmp_path)
    hvdctr(f"import {real.address}/multi --platform linux/s390x -o other.sqsh", cwd=tmp_path)

    assert trees.contents(tmp_path / "multi+latest.sqsh") == FILES
    assert trees.contents(tmp_path / "other.sqsh") == {"other": b""}


@pytest.mark.slow
def test_a_real_registry_with_a_private_ca_and_a_password(tmp_path, docker_folder):
    needs.program("docker-registry")
    needs.program("htpasswd")
    with DockerRegistry(tmp_path / "registry", secure=True) as registry:
        registry.push(TestImage(LAYERS), "private", "1")
        line = f"import {registry.address}/private:1 -o {tmp_path}/out.sqsh --force"

        def log_in(password):
            auths = {f"https://{registry.address}/v2/": {"auth": basic(USER, password)[6:]}}
            (docker_folder / "config.json").write_text(json.dumps({"auths": auths}))

        refused(hvdctr(line, status=1), "is not trusted", f"certs.d/{registry.address}/ca.crt")
        refused(hvdctr(line, status=1, env={"SSL_CERT_FILE": str(registry.certificate)}), "no login", "docker login")
        (docker_folder / "certs.d" / registry.address).mkdir(parents=True)
        registry.certificate.rename(docker_folder / "certs.d" / registry.address / "ca.crt")
        log_in("wrong-" + PASSWORD)
        denied = hvdctr(line, status=1)
        log_in(PASSWORD)
        hvdctr(line)

    refused(denied, f"refused private to the login from {docker_folder}/config.json")
    assert PASSWORD not in denied.stderr
    assert trees.contents(tmp_path / "out.sqsh") == FILES


def test_a_layer_that_is_kept_elsewhere(fake, pull):
    fake.token_uses = 99
    with FakeRegistry(TestImage(LAYERS)) as elsewhere:
        foreign = {"mediaType": "application/vnd.oci.image.layer.nondistributable.v1.tar+gzip"}
        fake.image.manifest["layers"][0] |= foreign | {"urls": [f"{elsewhere.url}/{fake.big}"]}
        del fake.image.blobs[fake.big]

        assert pull(fake.name) == FILES

    assert elsewhere.headers_seen("Authorization") == [None]


def test_cached_layers_are_not_fetched_again(fake, pull):
    pull(fake.name)
    fake.image, fake.seen = TestImage([*LAYERS, layer(file("more", b""))]), []

    assert pull(fake.name) == FILES | {"more": b""}
    assert len(fake.headers_seen("Host", "/blobs/")) == 2  # the configuration and the new layer


def other_time(blob):
    """The same content, in bytes with another digest."""
    return blob[:4] + b"\1" + blob[5:]


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("layers", other_time, "its bytes have the digest"),
        ("layers", lambda blob: blob[:9000] + b"?" + blob[9001:], "cannot be used"),
        ("layers", lambda blob: blob + bytes(9), "more than the"),
        ("layers", lambda blob: blob[:-9], "sent only"),
        ("config", lambda blob: blob.replace(b"linux", b"Linux"), "configuration of .* has the digest"),
    ],
    ids=["another digest", "a flipped byte", "too long", "too short", "config"],
)
def test_every_blob_is_verified(fake, pull, tmp_path, part, change, words):
    name = fake.big if part == "layers" else fake.image.manifest["config"]["digest"]
    sound = fake.image.blobs[name]
    fake.image.blobs[name] = change(sound)

    with pytest.raises(HvdctrError, match=words):
        pull(fake.name)

    assert not (tmp_path / "out.sqsh").exists()
    fake.image.blobs[name] = sound
    assert pull(fake.name) == FILES


def test_manifests_are_verified(fake, pull):
    with pytest.raises(HvdctrError, match=r"manifest of .* has the digest"):
        pull(f"{fake.name}@{digest(b'another')}")
    listed = {"digest": digest(b"another"), "size": 7}
    index = json.dumps({"schemaVersion": 2, "manifests": [listed]}).encode()
    fake.trick = lambda exchange: exchange.path.endswith("/manifests/1") and exchange.reply(200, index)
    with pytest.raises(HvdctrError, match=r"manifest of .* has the digest"):
        pull(fake.name)


@pytest.mark.parametrize(
    ("trick", "words"),
    [
        (lambda it: it.reply(503), r"answered 503 .*\(6 tries\)"),
        (lambda it: it.reply(429, Retry_After=21600), "asks for a pause of 21600 s"),
        (lambda it: it.reply(302, Location=it.path), "redirects without end"),
        (lambda it: it.reply(302, Location="file:///etc/passwd"), "cannot reach"),
        (lambda it: it.reply(200, b"<html>a login page</html>"), "is malformed"),
        (lambda it: it.reply(200, b" " * (17 << 20)), "past the limit"),
        (lambda it: it.reply(200, b'{"schemaVersion": 1}'), "schema 1"),
        (lambda it: it.reply(200, b'{"schemaVersion": 2}'), "not a plain container image"),
        (lambda it: it.reply(418, b"\x1b[2Jshort and stout"), "answered 418"),
        (lambda it: it.reply(401, WWW_Authenticate="Bearer realm="), "names no login server"),
        (lambda it: it.reply(401), "no login for it was found"),
        (lambda it: it.wfile.write(b"not HTTP\r\n\r\n"), "cannot reach"),
    ],
    ids=range(12),
)
def test_a_registry_that_will_not_serve(fake, pull, trick, words):
    fake.trick = trick

    with pytest.raises(HvdctrError, match=words):
        pull(fake.name)


@pytest.mark.parametrize("status", [403, 412])
def test_a_registrys_own_reason_is_shown(fake, pull, status):
    said = json.dumps({"errors": [{"code": "DENIED", "message": "accept the licence\x1b first"}]}).encode()
    fake.trick = lambda exchange: exchange.reply(status, said)

    with pytest.raises(HvdctrError) as raised:
        pull(fake.name)

    assert raised.value.detail == "accept the licence  first"
    assert "address" not in raised.value.fix


def test_an_artifact_is_not_taken_for_an_image(fake, pull):
    fake.image.manifest["config"]["mediaType"] = "application/vnd.cncf.helm.config.v1+json"

    with pytest.raises(HvdctrError, match=r"not a plain container image: it holds application/vnd\.cncf\.helm"):
        pull(fake.name)

    assert not fake.headers_seen("Host", "/blobs/")


def test_an_unknown_kind_of_root_is_refused(fake, pull):
    image = fake.image
    image.manifest["config"] |= image.add(image.configuration.replace(b'"layers"', b'"other"'), "")

    with pytest.raises(HvdctrError, match=r"malformed: rootfs\.type"):
        pull(fake.name)
