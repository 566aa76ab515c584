import base64
import email.utils
import itertools
import json
import os
import random
import time

import httpx
import pytest

from hvdctr.core.errors import HvdctrError
from hvdctr.images import credentials, proxies, reference, transfer
from hvdctr.images.importing import import_image
from hvdctr.images.store import LocalImage
from tests.harness import needs, registries, trees
from tests.harness.command import hvdctr, refused
from tests.harness.layers import INDEX, TestImage, digest, file, layer, whiteout
from tests.harness.registries import PASSWORD, USER, DockerRegistry, FakeRegistry, Server, basic

NOISE = random.Random(12).randbytes(300_000)
LAYERS = [layer(file("noise", NOISE), file("gone")), layer(whiteout("gone")), layer(file("top", b"t"))]
FILES = {"noise": NOISE, "top": b"t"}


@pytest.fixture(autouse=True)
def docker_folder(tmp_path, monkeypatch):
    """No proxy, and no Docker login, of the user's."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    (tmp_path / "docker").mkdir()
    return tmp_path / "docker"


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between tries, which are noted and not waited for."""
    noted = []
    monkeypatch.setattr(transfer, "time", type("Clock", (), {"sleep": noted.append, "time": time.time}))
    return noted


@pytest.fixture
def pull(tmp_path, pauses):
    def pull(name, plain_http=True):
        return trees.contents(import_image(reference.parse(name), tmp_path / "out.sqsh", plain_http=plain_http).path)

    return pull


@pytest.fixture
def fake():
    with FakeRegistry(TestImage(LAYERS)) as server:
        server.name = f"{server.address}/team/image:1"
        server.big = server.image.manifest["layers"][0]["digest"]
        yield server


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


def test_ngc_through_a_proxy_with_an_api_key(tmp_path):
    """The proxy leads every connection to our own registry, so the name nvcr.io is never looked up."""
    tls = registries.certificate(tmp_path, "nvcr.io")
    with FakeRegistry(TestImage(LAYERS), tls) as ngc, Server(registries.tunnel_to(ngc.server_port)) as proxy:
        ngc.token_uses, ngc.realm, ngc.login = 99, "https://nvcr.io", basic("$oauthtoken", "my-key")
        env = {"HTTPS_PROXY": proxy.url, "REQUESTS_CA_BUNDLE": str(tls[0]), "NGC_API_KEY": "my-key\n"}

        hvdctr("import ngc:23.03-tf1", cwd=tmp_path, env=env)

    assert trees.contents(tmp_path / "nvidia+tensorflow+23.03-tf1-py3.sqsh") == FILES
    assert {each["path"] for each in proxy.seen} == {"nvcr.io:443"}
    assert ngc.headers_seen("Host", "repository%3Anvidia%2Ftensorflow%3Apull") == ["nvcr.io"]


def test_the_ngc_key_goes_to_no_other_registry(fake, pull, monkeypatch):
    monkeypatch.setenv("NGC_API_KEY", "my-key")
    fake.token_uses = 99

    assert pull(fake.name) == FILES
    assert fake.headers_seen("Authorization", "/token") == [None]


@pytest.mark.parametrize(
    "text",
    [
        f"machine 127.0.0.1 login {USER} password {PASSWORD}\n",
        "\ufeff# mine\r\n\r\nmachine other login a password b\r\n"
        f"MACHINE\t127.0.0.1\tLogin {USER} password {PASSWORD}  # x\r\n",
        f"machine 127.0.0.1\n  login {USER}\n  password $FROM_A_VARIABLE",
        f"machine 127.0.0.1 login {USER} password $(echo {PASSWORD}) # rotate (monthly)",
    ],
    ids=["plain", "as saved", "variable", "command"],
)
def test_enroots_credentials(fake, pull, tmp_path, monkeypatch, text):
    monkeypatch.setenv("FROM_A_VARIABLE", PASSWORD)
    (tmp_path / "enroot").mkdir()
    (tmp_path / "enroot/.credentials").write_bytes(text.encode())
    fake.token_uses, fake.login = 99, basic()

    assert pull(fake.name) == FILES


@pytest.mark.parametrize("key", ["credsStore", "credHelpers"])
def test_dockers_credential_helpers(fake, pull, docker_folder, monkeypatch, key):
    helper = docker_folder / "docker-credential-mine"
    answer = json.dumps({"Username": USER, "Secret": PASSWORD})
    helper.write_text(f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {fake.address}' ] && echo '{answer}'\n")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{docker_folder}:{os.environ['PATH']}")
    (docker_folder / "config.json").write_text(
        json.dumps({key: "mine" if key == "credsStore" else {fake.address: "mine"}})
    )
    fake.token_uses, fake.login = 99, basic()

    assert pull(fake.name) == FILES


def test_an_identity_token(fake, pull, docker_folder):
    (docker_folder / "config.json").write_text(json.dumps({"auths": {fake.address: {"identitytoken": "refresh"}}}))
    fake.token_uses, fake.login = 99, "refresh"

    assert pull(fake.name) == FILES


def test_docker_hubs_login_is_found_under_its_old_address(docker_folder):
    auths = {"https://index.docker.io/v1/": {"auth": base64.b64encode(b"me:pass:word").decode()}}
    (docker_folder / "config.json").write_text(json.dumps({"auths": auths}))

    login = credentials.find(reference.parse("ubuntu"))

    assert (login.user, login.secret) == ("me", "pass:word")
    assert "pass:word" not in repr(login)
    assert credentials.find(reference.parse("docker://someone@ubuntu")) is None


def test_tokens_that_expire_during_the_pull(fake, pull):
    fake.token_uses = 1

    assert pull(fake.name) == FILES
    assert len(fake.tokens) >= 5


def test_a_redirect_to_another_host_carries_no_credentials(fake, pull):
    fake.token_uses = 99
    with FakeRegistry(fake.image) as storage:

        def redirect(exchange):
            moved = "/moved" in exchange.path
            return "/blobs/" in exchange.path and exchange.reply(
                307, Location=(storage.url if moved else "/moved") + exchange.path
            )

        fake.trick = redirect

        assert pull(fake.name) == FILES

    assert storage.headers_seen("Authorization") == [None] * 4
    assert fake.headers_seen("Authorization", "/moved") == ["Bearer token0"] * 4


def test_a_registry_that_we_are_redirected_to_gets_no_login(fake, pull, docker_folder):
    (docker_folder / "config.json").write_text(json.dumps({"auths": {fake.address: {"auth": basic()[6:]}}}))
    with FakeRegistry(fake.image) as storage:
        storage.token_uses = 99
        fake.trick = lambda exchange: (
            "/blobs/" in exchange.path and exchange.reply(307, Location=storage.url + exchange.path)
        )

        assert pull(fake.name) == FILES
        assert set(storage.headers_seen("Authorization", "/token")) == {None}


def test_a_link_that_has_expired_is_asked_for_again(fake, pull):
    with FakeRegistry(fake.image) as storage:
        refusals = iter([403, 401, 401])
        storage.trick = lambda exchange: (status := next(refusals, None)) and exchange.reply(status)
        fake.trick = lambda it: fake.big in it.path and it.reply(307, Location=storage.url + it.path)

        assert pull(fake.name) == FILES

    assert len(fake.headers_seen("Host", fake.big)) == 3


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("", "r.corp.test", False),
        ("other.test, *.corp.test", "r.corp.test", True),
        (".corp.test", "corp.test", True),
        ("corp.test", "notcorp.test", False),
        ("fd00::/8,[::1],10.0.0.0/8", "10.1.2.3:5000", True),
        ("r.test:5000", "r.test:5000", True),
        ("r.test:5000", "r.test", False),
        ("*", "r.test", True),
        ("", "127.0.0.1:5000", True),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, host, direct):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", no_proxy)

    assert proxies.proxy_for(httpx.URL(f"https://{host}/v2/")) == (None if direct else "http://proxy.test:3128")


def test_enroots_credentials_where_the_site_keeps_them(fake, pull, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("ENROOT_CONFIG_PATH")
    monkeypatch.setenv("ENROOT_SYSCONF_PATH", str(tmp_path))
    (tmp_path / "enroot.conf").write_text("#ENROOT_CONFIG_PATH /no\nENROOT_CONFIG_PATH  ${ENROOT_SYSCONF_PATH}\n")
    (tmp_path / ".credentials").write_text(f"machine 127.0.0.1 login {USER} password $NOT_SET")
    fake.token_uses = 99

    assert pull(fake.name) == FILES  # a public image needs no password
    assert f"{tmp_path}/.credentials expands to nothing" in capsys.readouterr().err


def test_a_password_is_not_sent_to_a_login_server_without_tls(pull, tmp_path, monkeypatch):
    tls = registries.certificate(tmp_path)
    monkeypatch.setenv("CURL_CA_BUNDLE", str(tls[0]))
    with FakeRegistry(TestImage(LAYERS), tls) as secure, FakeRegistry(None) as plain:
        secure.token_uses, secure.realm = 99, plain.url

        with pytest.raises(HvdctrError, match="one without TLS"):
            pull(f"{secure.address}/x", plain_http=False)

    assert not plain.seen


def test_passing_failures_are_tried_again_with_longer_pauses(fake, pull, pauses):
    statuses = iter([500, 502, 503, 504])
    fake.trick = lambda exchange: (status := next(statuses, None)) and exchange.reply(status)

    assert pull(fake.name) == FILES
    assert len(pauses) == 4
    assert all(later > earlier for earlier, later in itertools.pairwise(pauses))


def test_retry_after_is_obeyed(fake, pull, pauses):
    waits = iter(["7", email.utils.formatdate(time.time() + 60, usegmt=True)])
    fake.trick = lambda exchange: (wait := next(waits, None)) and exchange.reply(429, Retry_After=wait)

    assert pull(fake.name) == FILES
    assert pauses[0] == 7
    assert 30 < pauses[1] <= 60


@pytest.mark.parametrize("ranges", [True, False], ids=["resumed", "server ignores Range"])
def test_a_broken_download_goes_on(fake, pull, ranges):
    cuts = iter([20_000] * 10 if ranges else [20_000, 90_000, 5])
    fake.trick = lambda exchange: fake.big in exchange.path and fake.serve_plainly(exchange, next(cuts, None), ranges)

    assert pull(fake.name) == FILES
    starts = range(20_000, 200_001, 20_000) if ranges else (20_000, 90_000, 90_000)
    assert fake.headers_seen("Range", fake.big) == [None, *(f"bytes={start}-" for start in starts)]


def test_a_stalled_download_goes_on(fake, pull, monkeypatch):
    monkeypatch.setattr(transfer, "TIMEOUT", httpx.Timeout(0.5))

    def stall(exchange):
        if fake.big in exchange.path and "Range" not in exchange.headers:
            fake.serve_plainly(exchange, cut=1000)
            return exchange.rfile.read(1) == b""
        return False

    fake.trick = stall

    assert pull(fake.name) == FILES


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


def test_nothing_listens(pull):
    with pytest.raises(HvdctrError, match=r"cannot reach 127\.0\.0\.1.*refused"):
        pull(f"127.0.0.1:{registries.free_port()}/x")
