"""Where a login is found, how it becomes a token, and who gets to see it."""

import base64
import json
import os

import pytest

from hvdctr.core.errors import HvdctrError
from hvdctr.images.sources import credentials, reference
from tests.harness import registries, trees
from tests.harness.command import hvdctr
from tests.harness.layers import TestImage
from tests.harness.registries import PASSWORD, USER, FakeRegistry, Server, basic
from tests.images.conftest import FILES, LAYERS

pytestmark = pytest.mark.usefixtures("docker_folder")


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


@pytest.mark.parametrize("challenge", ['Bearer realm="{}/elsewhere",error="invalid_token"', ""], ids=["ngc", "none"])
def test_the_answer_to_an_expired_token_is_not_relied_on(fake, pull, challenge):
    def answer(exchange):
        token = exchange.headers.get("Authorization", "").removeprefix("Bearer ")
        if fake.tokens.get(token) == 0:
            return exchange.reply(401, WWW_Authenticate=challenge.format(fake.url))
        return fake.serve(exchange)

    fake.token_uses, fake.answer = 1, answer

    assert pull(fake.name) == FILES
    assert not fake.headers_seen("Host", "/elsewhere")


@pytest.fixture
def found_in(tmp_path):
    def found_in(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return credentials.find(reference.parse("ngc:23.03-tf1"))

    return found_in


@pytest.mark.parametrize("rest", ["login me", "login me password", "login me password=key", "user me password key"])
def test_an_entry_that_cannot_be_read_is_named(found_in, capsys, rest):
    text = "\n" * 100_000 + f"machine nvcr.io {rest}\nmachine other login a password b\n"

    assert found_in("enroot/.credentials", text) is None
    assert "the entry for nvcr.io in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("enroot/.credentials", r"machine nvcr.io login me password $(printf '\377')", "not text"),
        ("docker/config.json", "[" * 300_000, "is malformed|is not JSON"),
        ("docker/config.json", '{\n"auths": {},\n}', "line [23]: this is not JSON"),
    ],
    ids=range(3),
)
def test_broken_files_of_logins(found_in, name, text, words):
    with pytest.raises(HvdctrError, match=words):
        found_in(name, text)
