import json

import pytest

from hvdctr.cluster import keys
from hvdctr.core.errors import HvdctrError
from tests.harness import needs
from tests.harness.command import hvdctr, output, refused


def test_init_makes_private_ed25519_keys_once(home):
    shown = json.loads(hvdctr("keys init --json").stdout)

    folder = home / "config/keys"
    for name, field in (("id_ed25519", "login_key"), ("ssh_host_ed25519_key", "host_key")):
        assert output(needs.program("ssh-keygen"), "-lf", folder / name).split()[1::2] == [shown[field], "(ED25519)"]
        assert (folder / name).stat().st_mode & 0o777 == 0o600
    assert json.loads(hvdctr("keys init --json").stdout) == json.loads(hvdctr("keys show --json").stdout) == shown


def test_rotate_keeps_the_old_keys(home):
    old = keys.ensure(None)

    new = keys.rotate(None)

    assert new.identity != old.identity
    assert new.host != old.host
    assert keys.find(home / "config/keys/old-1").identity == old.identity


def test_the_users_own_ssh_folder_is_never_written(tmp_path):
    for verb in ("init", "rotate"):
        refused(hvdctr(f"keys {verb} --ssh-dir {tmp_path}/.ssh/x", env={"HOME": str(tmp_path)}, status=1), "~/.ssh")
    assert not (tmp_path / ".ssh").exists()


@pytest.mark.parametrize("options", ["-t rsa", "-t rsa -m PEM", "-t ecdsa"])
def test_a_folder_of_the_users_making_is_only_read(tmp_path, options):
    (tmp_path / "theirs").mkdir()
    output(needs.program("ssh-keygen"), "-qN", "", "-f", tmp_path / "theirs/id_rsa", *options.split())

    found = keys.ensure(tmp_path / "theirs")

    assert found.authorized.split()[:2] == (tmp_path / "theirs/id_rsa.pub").read_text().split()[:2]
    assert found.host == keys.find(None).host
    assert sorted(path.name for path in (tmp_path / "theirs").iterdir()) == ["id_rsa", "id_rsa.pub"]
    with pytest.raises(HvdctrError, match="not made by hvdctr"):
        keys.rotate(tmp_path / "theirs")


def test_keys_that_cannot_be_used(tmp_path):
    output(needs.program("ssh-keygen"), "-qN", "passphrase", "-t", "ed25519", "-f", tmp_path / "key")

    with pytest.raises(HvdctrError, match="has a passphrase"):
        keys.for_login(None, tmp_path / "key")
    with pytest.raises(HvdctrError, match="not a private ssh key"):
        keys.for_login(None, tmp_path / "key.pub")


def test_a_damaged_key_folder(tmp_path):
    (tmp_path / "authorized_keys").write_text("ssh-ed25519 AAAAC3Nza")

    refused(hvdctr(f"keys show --ssh-dir {tmp_path}", status=1), "holds no whole key")
    refused(hvdctr(f"keys init --ssh-dir {tmp_path}/authorized_keys", status=1), "is not a folder")


def test_our_own_keys_are_read_without_ssh_keygen(monkeypatch):
    made = keys.ensure(None)
    monkeypatch.setenv("PATH", "/nowhere")

    assert keys.for_login(None, None) == made


def test_a_public_key_is_believed_only_beside_its_own_open_private_key(tmp_path):
    needs.program("ssh-keygen")
    output("ssh-keygen", "-qt", "ed25519", "-C", "hvdctr", "-N", "a secret", "-f", tmp_path / "key")
    with pytest.raises(HvdctrError, match="has a passphrase"):
        keys.KeyPair.read(tmp_path / "key")

    other = keys.KeyPair.generate()
    (tmp_path / "key").write_text(other.private)

    assert keys.KeyPair.read(tmp_path / "key") == other
